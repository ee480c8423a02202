"""Variants of our errors that fail a task without a retry."""

import contextlib
from collections.abc import Iterator

from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_distjob.exceptions import InvalidJobError, ScaleError


def _non_retryable(public: type[Exception], *other_bases: type[Exception]) -> type[Exception]:
    """Subclass a public error under the same name, which is the one that users should see in logs."""
    return type(public.__name__, (public, *other_bases, AirflowFailException), {"__module__": public.__module__})


NonRetryableInvalidJobError = _non_retryable(InvalidJobError)
NonRetryableScaleError = _non_retryable(ScaleError, InvalidJobError)


@contextlib.contextmanager
def no_retry_if_invalid(error_type: type[Exception] = NonRetryableInvalidJobError) -> Iterator[None]:
    try:
        yield
    except InvalidJobError as error:
        raise error_type(str(error)) from None
