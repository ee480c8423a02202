"""Finds the launchers that a command runs, also in its shell scripts. Those can be read only on the node."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator

from airflow_provider_distjob.frameworks.commands import Command, commands_in_script
from airflow_provider_distjob.frameworks.torch_launchers import TorchLauncher

_MAX_SCRIPT_BYTES = 128 * 1024
_MAX_DEPTH = 4
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|da|a|z|k)?sh\b")


def launchers_in(commands: Iterable[Command], folder: str = ".", depth: int = 0) -> Iterator[TorchLauncher]:
    """A launcher that is missed here still takes over the node when it starts."""
    for command in commands:
        if launcher := TorchLauncher.of(command):
            yield launcher
        elif command.program == "cd" and command.always_runs:
            folder = os.path.join(folder, *command.words[1:2])
        elif depth < _MAX_DEPTH:
            yield from launchers_in(_script_of(command, folder), folder, depth + 1)


def _script_of(command: Command, folder: str) -> Iterator[Command]:
    operand, program = command.shell_operand, command.words[0]
    path = os.path.join(folder, operand[1] if operand else program if "/" in program else shutil.which(program) or "")
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return
    with open(path, "rb") as file:
        script = file.read(_MAX_SCRIPT_BYTES)
    for inner in commands_in_script(os.fsdecode(script)) if operand or _SHELL_SCRIPT.match(script) else ():
        yield inner._replace(always_runs=inner.always_runs and command.always_runs)
