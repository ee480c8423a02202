"""Shows the ``log.info`` of a shipped function or actor, as an ordinary task does."""

from __future__ import annotations

import logging


def default_to_info(module: str) -> None:
    """Make INFO the level of the module's logger, until the user's code sets the level of the root logger.

    No handler is added, so ``logging.basicConfig`` still works. The root keeps its level, so libraries stay quiet.
    """
    root, default = logging.getLogger(), logging.Logger(module, logging.INFO)
    default.parent, logging.getLogger(module).parent = root, default
    set_root_level = root.setLevel

    def set_level(level: int | str) -> None:
        default.level = logging.NOTSET
        set_root_level(level)

    root.setLevel = set_level  # type: ignore[method-assign]
    if logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)
