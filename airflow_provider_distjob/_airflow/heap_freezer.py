"""Keeps Python's garbage collections short in a triggerer that runs many job triggers.

A full collection blocks the event loop while it visits every object in the process. That takes 0.2 s for Airflow's
imports, and a second more for 10,000 waiting triggers. ``gc.freeze`` hides the objects that exist now from later
collections. A frozen object is still freed when its last reference goes, but not if it is part of a reference cycle.
So only a limited number of freezes is allowed, and then everything is unfrozen and collected once.
"""

import gc
import time

MIN_TRIGGERS = 100
"""With fewer, our triggers add little to a collection, and the collector is left alone."""
SLOW_SECONDS = 0.04
STARTS_PER_COLLECTION = 500
_BASE_FREEZES = 5
_TRIGGERS_PER_FREEZE = 250
_FULL_COLLECTION = 2
_FULL_COLLECTION_THRESHOLD = 2
"""Python's own, 10, lets more than 100,000 new objects gather between two full collections."""


class HeapFreezer:
    """A context manager that each trigger holds while it waits. One instance is shared by a process."""

    def __init__(self) -> None:
        self._triggers = 0
        self._starts = 0
        self._is_frozen = False
        self._freezes = 0
        """Since the last collection of the whole heap. Each can have hidden objects that are now cyclic garbage."""
        self._collection_began = 0.0
        self._usual_thresholds = gc.get_threshold()

    def __enter__(self) -> None:
        self._triggers += 1
        if self._triggers == MIN_TRIGGERS:
            self._activate()
        elif self._triggers > MIN_TRIGGERS:
            self._starts += 1
            # Python schedules collections by allocations minus deallocations. While new triggers replace frozen ones,
            # it would therefore put off the next collection until that had become a long one.
            if self._starts % STARTS_PER_COLLECTION == 0 and gc.isenabled():
                gc.collect()

    def __exit__(self, *error: object) -> None:
        self._triggers -= 1
        if self._triggers == MIN_TRIGGERS - 1:
            self._deactivate()

    def _activate(self) -> None:
        self._usual_thresholds = gc.get_threshold()
        gc.set_threshold(*self._usual_thresholds[:2], _FULL_COLLECTION_THRESHOLD)
        gc.callbacks.append(self._on_collection)
        # Collecting first would cause the very stall that this is to prevent.
        self._freeze_if_allowed()
        if self._is_frozen:
            # This finds nothing. But Python waits for the heap to grow by a quarter of what it last counted, and it
            # has now counted none.
            gc.collect()

    def _deactivate(self) -> None:
        gc.callbacks.remove(self._on_collection)
        gc.set_threshold(*self._usual_thresholds)
        self._unfreeze()

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        """Python calls this before and after each collection, in the thread that collects."""
        if details["generation"] != _FULL_COLLECTION:
            return
        # The thread's CPU time measures the size of the heap, however busy the machine is.
        if phase == "start":
            self._collection_began = time.thread_time()
            return
        if not self._is_frozen:
            self._freezes = 0
        if time.thread_time() - self._collection_began > SLOW_SECONDS:
            self._freeze_if_allowed()

    def _freeze_if_allowed(self) -> None:
        """The allowance is about twice the number of freezes that it takes to start the current triggers."""
        if self._freezes < _BASE_FREEZES + self._triggers // _TRIGGERS_PER_FREEZE:
            self._freezes += 1
            self._is_frozen = True
            gc.freeze()
        else:
            self._unfreeze()

    def _unfreeze(self) -> None:
        self._is_frozen = False
        gc.unfreeze()


HEAP_FREEZER = HeapFreezer()
