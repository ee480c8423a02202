"""Cuts a stream of bytes into lines, in bounded memory."""

from airflow_provider_distjob.runtime.protocol.messages import MAX_FRAME_BYTES

MAX_LINE_BYTES = 16 * 1024


class PartOfLine(bytes):
    """A line that was cut before its end. Its last byte is an ending that the splitter added."""


class LineSplitter:
    """Each line keeps its ending: a newline, or a lone carriage return where a progress bar redraws itself."""

    def __init__(self) -> None:
        self._rest = b""
        self._redrawing = False

    @property
    def held_bytes(self) -> int:
        return len(self._rest)

    def feed(self, data: bytes) -> list[bytes]:
        lines = (self._rest + data).splitlines(keepends=True)
        # A last carriage return may be the first half of CRLF.
        self._rest = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if lines:
            self._redrawing = lines[-1].endswith(b"\r")
        # The remainder is kept long enough to hold any message frame that has begun, so that none is cut in two.
        while len(self._rest) > MAX_LINE_BYTES + MAX_FRAME_BYTES:
            lines.append(self._take(character_start(self._rest, MAX_LINE_BYTES)))
        return lines

    def flush(self) -> list[bytes]:
        """Give up waiting for the end of the current line."""
        return [self._take(len(self._rest))] if self._rest else []

    def _take(self, count: int) -> bytes:
        line, self._rest = self._rest[:count], self._rest[count:]
        if line.endswith(b"\r"):
            return line
        return PartOfLine(line + (b"\r" if self._redrawing and len(line) < MAX_FRAME_BYTES else b"\n"))


def character_start(data: bytes, position: int) -> int:
    """The nearest place at or before ``position`` that is not inside a UTF-8 character."""
    for start in range(position, max(position - 4, 0), -1):
        if data[start] & 0xC0 != 0x80:
            return start
    return position
