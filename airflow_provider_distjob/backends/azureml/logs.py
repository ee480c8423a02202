"""Reads a job's log files from Azure's storage with range requests."""

import zlib
from collections.abc import Mapping

from airflow_provider_distjob.backends.api import LogStoreError
from airflow_provider_distjob.backends.azureml.client import AzureSession
from airflow_provider_distjob.backends.log_chunks import TAIL_BYTES, LogChunk, batches, whole_lines

_OVERLAP = 64
_RESTARTED_NOTICE = b"[distjob] Azure has started this log anew, as it does when it runs a job again.\n"


async def read_next(
    session: AzureSession, urls: Mapping[int, str], cursor: str | None, *, has_ended: bool
) -> tuple[list[LogChunk], bool]:
    """Returns the next lines, and whether more are available. ``urls`` has a file for each of Azure's attempts.

    A cursor holds an attempt, an offset, and a checksum of the bytes before that offset, which reveals a replaced file.
    """
    attempt, offset, checksum = map(int, cursor.split(":")) if cursor else (min(urls), 0, 0)
    later = min((one for one in urls if one > attempt), default=None)
    known = min(offset, _OVERLAP)
    data, size = (
        await session.read_range(urls[attempt], offset - known, known + TAIL_BYTES) if attempt in urls else (b"", None)
    )
    if size is not None and offset and zlib.crc32(data[:known]) != checksum:
        return [LogChunk([_RESTARTED_NOTICE], f"{attempt}:0:0")], True
    more_follows, chunks, end = offset - known + len(data) < (size or 0), [], known
    lines = whole_lines(data[known:], more_follows=more_follows, has_ended=has_ended or later is not None)
    for batch in batches(lines):
        end += sum(map(len, batch))
        checksum = zlib.crc32(data[max(0, end - _OVERLAP) : end])
        chunks.append(LogChunk(batch, f"{attempt}:{offset - known + end}:{checksum}"))
    if later is not None and not more_follows:
        return [*chunks, LogChunk([_RESTARTED_NOTICE], f"{later}:0:0")], True
    if size is None and has_ended:
        raise LogStoreError("Azure lists the log, but its storage does not have it.")
    return chunks, more_follows and bool(chunks)


async def read_tail(session: AzureSession, url: str) -> list[bytes]:
    data, size = await session.read_range(url, 0, TAIL_BYTES)
    if size and size > TAIL_BYTES:
        return (await session.read_range(url, size - TAIL_BYTES, TAIL_BYTES))[0].splitlines(keepends=True)[1:]
    return data.splitlines(keepends=True)
