"""The part of a logger that the lifecycle uses. Each task and trigger passes its own."""

from typing import Any, Protocol


class Logger(Protocol):
    def info(self, message: str, /, *args: Any) -> Any: ...

    def warning(self, message: str, /, *args: Any) -> Any: ...

    def exception(self, message: str, /, *args: Any) -> Any: ...


class SilentLogger:
    """For a trial of a step that is logged when it is taken."""

    def info(self, message: str, /, *args: Any) -> None:
        pass

    warning = exception = info
