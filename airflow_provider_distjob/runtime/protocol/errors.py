"""Formats an exception or a stack for the task: without our own frames, with secrets masked, and at a bounded size."""

import os
import re
import traceback
from collections.abc import Iterable

from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

_MAX_SUMMARY = 1000
_MAX_DETAIL = 6000
_INTERNAL_FILES = re.compile(f"^{re.escape(os.path.dirname(os.path.dirname(__file__)))}|runpy|/ray/util/tracing/")


def describe_exception(error: BaseException) -> dict[str, str]:
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = user_frames(described.stack)
    summary = "".join(described.format_exception_only()).strip()
    return {"summary": _shorten(summary, _MAX_SUMMARY), "detail": _shorten("".join(described.format()), _MAX_DETAIL)}


def describe_stack(frames: Iterable[traceback.FrameSummary]) -> str:
    return _shorten("".join(traceback.format_list(user_frames(frames))), _MAX_DETAIL)


def user_frames(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not _INTERNAL_FILES.search(frame.filename)]


def _shorten(text: str, limit: int) -> str:
    # Mask before shortening, since half of a secret would not be recognised.
    text = str(job_redactor()(text)).rstrip()
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
