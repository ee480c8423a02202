"""Runs the commands and prints their output. Only a command's result goes to standard output."""

import asyncio
import contextlib
import functools
import json
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TextIO

import yaml
from airflow.cli.simple_table import AirflowConsole
from airflow.utils.cli import suppress_logs_and_warning

from airflow_provider_distjob._airflow.orphans import use_metadata_database
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob._airflow.settings import conn_id_or_default
from airflow_provider_distjob.backends import retry
from airflow_provider_distjob.exceptions import DistJobError

_EXIT_INTERRUPTED = 130


class ConsoleLogger:
    """Prints bare messages, with no timestamp or level."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream

    def info(self, message: str, /, *args: Any) -> None:
        print(message % args, file=self._stream or sys.stderr, flush=True)

    def warning(self, message: str, /, *args: Any) -> None:
        print(message % args, file=sys.stderr, flush=True)

    def exception(self, message: str, /, *args: Any) -> None:
        self.warning("%s\n%s", message % args, traceback.format_exc())


def console_services(stream: TextIO | None = None) -> AirflowServices:
    return AirflowServices(ConsoleLogger(stream))


def command(action: Callable[[Namespace], Coroutine[Any, Any, None]]) -> Callable[[Namespace], None]:
    @suppress_logs_and_warning  # Airflow logs to standard output.
    @functools.wraps(action)
    def run(args: Namespace) -> None:
        use_metadata_database()
        try:
            args.is_conn_id_given, args.conn_id = args.conn_id is not None, conn_id_or_default(args.conn_id)
            with retry.retry_limit(retry.BRIEF_RETRY_SECONDS), contextlib.suppress(BrokenPipeError):
                asyncio.run(action(args))
        except DistJobError as error:
            sys.exit(f"{type(error).__name__}: {error}")
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)

    return run


def show(rows: Sequence[Mapping[str, Any]], output: str) -> None:
    """Print rows. Airflow's own JSON and YAML turn numbers into text, and its table reads brackets as markup."""
    if output == "json":
        print(json.dumps(rows))
    elif output == "yaml":
        print(yaml.safe_dump(list(rows), sort_keys=False, allow_unicode=True), end="")
    else:
        plain = [{name: "" if value is None else str(value) for name, value in row.items()} for row in rows]
        AirflowConsole(markup=False, emoji=False).print_as(plain, output)
