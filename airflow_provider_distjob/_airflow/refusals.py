"""Our refusals, in the form that Airflow does not retry."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_distjob import exceptions


class InvalidJobError(exceptions.InvalidJobError, AirflowFailException):
    __module__ = exceptions.__name__


class ScaleError(exceptions.ScaleError, exceptions.InvalidJobError, AirflowFailException):
    __module__ = exceptions.__name__


@contextlib.contextmanager
def invalid_is_final(as_type: type[Exception] = InvalidJobError) -> Iterator[None]:
    try:
        yield
    except exceptions.InvalidJobError as error:
        raise as_type(str(error)) from None
