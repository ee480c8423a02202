"""Reads one of a job's log files by ranges."""

from __future__ import annotations

import zlib

from airflow_provider_distjob.backends.azureml.api import Access
from airflow_provider_distjob.backends.base import TAIL_BYTES, LogChunk, batches, whole_lines

_OVERLAP = 64
_STARTED_ANEW = b"[distjob] Azure has started this log anew, as it does when it runs a job again.\n"


async def read_on(access: Access, url: str, cursor: str | None, *, over: bool) -> tuple[list[LogChunk], bool]:
    """The next lines, and whether more are there already.

    A cursor is an offset and a checksum of what comes just before it, which shows when the file has been replaced.
    """
    position, _, checksum = (cursor or "0").partition(":")
    offset = int(position)
    known = min(offset, _OVERLAP)
    data, size = await access.read_range(url, offset - known, known + TAIL_BYTES)
    if size is None:
        return [], False
    if offset and str(zlib.crc32(data[:known])) != checksum:
        return [LogChunk([_STARTED_ANEW], "0")], True
    more_follows, chunks, end = offset - known + len(data) < size, [], known
    for batch in batches(whole_lines(data[known:], more_follows=more_follows, over=over)):
        end += sum(map(len, batch))
        chunks.append(LogChunk(batch, f"{offset - known + end}:{zlib.crc32(data[max(0, end - _OVERLAP) : end])}"))
    return chunks, more_follows and bool(chunks)


async def read_tail(access: Access, url: str) -> list[bytes]:
    data, size = await access.read_range(url, 0, TAIL_BYTES)
    if size and size > TAIL_BYTES:
        return (await access.read_range(url, size - TAIL_BYTES, TAIL_BYTES))[0].splitlines(keepends=True)[1:]
    return data.splitlines(keepends=True)
