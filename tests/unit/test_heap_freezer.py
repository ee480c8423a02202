"""The heap freezer against Python's real collector, with a clock that decides which collections are slow."""

import asyncio
import contextlib
import gc
import itertools
import types
import weakref

import pytest

from airflow_provider_distjob._airflow import heap_freezer
from airflow_provider_distjob._airflow.heap_freezer import MIN_TRIGGERS, STARTS_PER_COLLECTION, HeapFreezer
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.triggers import JobTrigger
from airflow_provider_distjob.triggers import job as job_module


class Cycle:
    def __init__(self):
        self.itself = self


def is_frozen(thing):
    return not any(one is thing for one in gc.get_objects())


@pytest.fixture(autouse=True)
def collections_take(monkeypatch):
    """Collections happen only on request, and are slow unless a test says otherwise."""

    def take(seconds):
        monkeypatch.setattr(
            heap_freezer, "time", types.SimpleNamespace(thread_time=itertools.count(0, seconds).__next__)
        )

    take(1)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield take
    gc.set_threshold(*thresholds)
    gc.unfreeze()


@contextlib.contextmanager
def triggers(count, freezer=None):
    freezer = freezer or HeapFreezer()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(freezer)
        yield freezer


def test_the_collector_is_left_alone_until_there_are_many_triggers_and_again_afterwards():
    thing, usual = Cycle(), (list(gc.callbacks), gc.get_threshold())
    with triggers(MIN_TRIGGERS - 1) as freezer:
        gc.collect()
        assert (is_frozen(thing), gc.callbacks, gc.get_threshold()) == (False, *usual)
        with freezer:
            assert is_frozen(thing)
            assert gc.get_threshold() == (*usual[1][:2], 2)
        assert (is_frozen(thing), gc.callbacks, gc.get_threshold()) == (False, *usual)


@pytest.mark.parametrize(("seconds", "generation", "freezes"), [(1, 2, True), (0.001, 2, False), (1, 1, False)])
def test_only_a_slow_full_collection_freezes_its_survivors(collections_take, seconds, generation, freezes):
    collections_take(seconds)
    with triggers(MIN_TRIGGERS):
        thing = Cycle()
        gc.collect(generation)
        assert is_frozen(thing) == freezes


@pytest.mark.parametrize("is_enabled", [True, False])
def test_starting_triggers_causes_collections_unless_the_collector_is_off(monkeypatch, is_enabled):
    monkeypatch.setattr(gc, "isenabled", lambda: is_enabled)
    with triggers(MIN_TRIGGERS) as freezer:
        garbage = weakref.ref(Cycle())
        for _ in range(STARTS_PER_COLLECTION):
            assert garbage()
            with freezer:
                pass
        assert (garbage() is None) == is_enabled


def test_garbage_that_was_alive_at_every_freeze_stays_bounded_and_freezing_goes_on():
    uncollected, counts = weakref.WeakSet(), []
    with triggers(MIN_TRIGGERS):
        for _ in range(14):
            uncollected.add(alive := Cycle())
            gc.collect()
            counts.append(len(uncollected))
        del alive
    assert counts == [1, 2, 3, 4, 1, 2, 3, 4, 5, 6, 1, 2, 3, 4]


def test_a_crowd_starts_without_a_collection_of_the_whole_heap():
    old = Cycle()
    with triggers(MIN_TRIGGERS) as freezer:
        garbage = weakref.ref(old)
        del old
        with triggers(10_000, freezer):
            assert garbage()


def test_a_count_that_hovers_at_the_threshold_cannot_keep_garbage_frozen():
    garbage = weakref.ref(Cycle())
    with triggers(MIN_TRIGGERS - 1) as freezer:
        for _ in range(10):
            with freezer:
                gc.collect()
        assert garbage() is None


def test_job_triggers_are_counted_until_they_are_cancelled(monkeypatch):
    monkeypatch.setattr(job_module, "follow", lambda *arguments: asyncio.Event().wait())
    thing, job = Cycle(), JobRef(name="job", backend="local", nonce="00").to_dict()

    async def main():
        running = [asyncio.ensure_future(anext(JobTrigger(job).run())) for _ in range(MIN_TRIGGERS)]
        await asyncio.sleep(0)
        assert is_frozen(thing)
        running[0].cancel()
        await asyncio.wait(running[:1])
        assert not is_frozen(thing)

    asyncio.run(main())
