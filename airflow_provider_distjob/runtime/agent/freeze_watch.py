"""Notices a node whose processes have been suspended, as by SIGSTOP. It holds up its peers and keeps its GPUs."""

from __future__ import annotations

import time

from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree

_LOOKS = 10


class FreezeWatch:
    def __init__(self, tree: ProcessTree, seconds: float, *, is_supervisor: bool = False) -> None:
        """A supervisor waits a little longer, since an agent that is not frozen itself only restarts its ranks."""
        self._limit = _LOOKS + 2 * is_supervisor
        self._tree = tree
        self._interval = seconds / _LOOKS
        self._looked_at = time.monotonic()
        self._looks: dict[tuple[int, bytes], int] = {}

    def kill_if_frozen(self) -> bool:
        """Call this often. It counts looks and not seconds, so a job that is suspended as a whole can be resumed."""
        if time.monotonic() - self._looked_at < self._interval:
            return False
        self._looked_at = time.monotonic()
        self._looks = {one: self._looks.get(one, 0) + 1 for one in self._tree.suspended()}
        if max(self._looks.values(), default=0) <= self._limit:
            return False
        # The rest of the node then ends as after any kill. Not so the checkpoint uploader, which other nodes may share.
        for process in self._looks:
            self._tree.kill_member(process)
        return True
