"""Reads one of a job's log files by ranges."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from airflow_provider_distjob.backends.api import LogStoreError
from airflow_provider_distjob.backends.azureml.client import AzureSession
from airflow_provider_distjob.backends.log_chunks import TAIL_BYTES, LogChunk, batches, whole_lines

_OVERLAP = 64
_STARTED_ANEW = b"[distjob] Azure has started this log anew, as it does when it runs a job again.\n"


async def read_on(
    access: AzureSession, urls: Mapping[int, str], cursor: str | None, *, over: bool
) -> tuple[list[LogChunk], bool]:
    """The next lines, and whether more are there already. ``urls`` has a file for each of Azure's attempts.

    A cursor is an attempt, an offset, and a checksum of what comes just before it, which shows a replaced file.
    """
    attempt, offset, checksum = map(int, cursor.split(":")) if cursor else (min(urls), 0, 0)
    later = min((one for one in urls if one > attempt), default=None)
    known = min(offset, _OVERLAP)
    data, size = (
        await access.read_range(urls[attempt], offset - known, known + TAIL_BYTES) if attempt in urls else (b"", None)
    )
    if size is not None and offset and zlib.crc32(data[:known]) != checksum:
        return [LogChunk([_STARTED_ANEW], f"{attempt}:0:0")], True
    more_follows, chunks, end = offset - known + len(data) < (size or 0), [], known
    for batch in batches(whole_lines(data[known:], more_follows=more_follows, over=over or later is not None)):
        end += sum(map(len, batch))
        checksum = zlib.crc32(data[max(0, end - _OVERLAP) : end])
        chunks.append(LogChunk(batch, f"{attempt}:{offset - known + end}:{checksum}"))
    if later is not None and not more_follows:
        return [*chunks, LogChunk([_STARTED_ANEW], f"{later}:0:0")], True
    if size is None and over:
        raise LogStoreError("Azure lists the log, but its storage does not have it.")
    return chunks, more_follows and bool(chunks)


async def read_tail(access: AzureSession, url: str) -> list[bytes]:
    data, size = await access.read_range(url, 0, TAIL_BYTES)
    if size and size > TAIL_BYTES:
        return (await access.read_range(url, size - TAIL_BYTES, TAIL_BYTES))[0].splitlines(keepends=True)[1:]
    return data.splitlines(keepends=True)
