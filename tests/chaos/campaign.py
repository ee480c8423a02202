"""Draws cases from a seed, and runs several at a time under one Airflow."""

import contextlib
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.chaos.cases import Case
from tests.chaos.checker import violations
from tests.chaos.faults import FAULTS, PAIRS
from tests.support.azure.service import AzureService
from tests.support.azure.site import AzureSite

AT_ONCE = {"postgresql": 4, "sqlite": 3}
"""With more, a job on Ray takes minutes to start on two cores, and Airflow's services queue for SQLite's one lock."""


def draw(seed, count, backends, database):
    """Each kind of fault once, and three pairs; a count adds other backends, and makes a quarter of all pairs.

    A fault that needs Airflow to itself is drawn only once, since nothing else runs meanwhile.
    """
    chance = random.Random(f"{seed} {database}")
    faults = [fault for fault in FAULTS if database in fault.databases]

    def somewhere(fault):
        return fault, chance.choice([one for one in backends if one in fault.backends])

    def can_run(fault):
        return not set(fault.backends).isdisjoint(backends) and fault.next_place in (None, *backends)

    drawn = [somewhere(fault) for fault in faults if can_run(fault)]
    if count:
        repeatable = [fault for fault in faults if not fault.is_alone]
        others = [(fault, one) for fault in repeatable for one in fault.backends if (fault, one) not in drawn]
        drawn += chance.sample(others, len(others))
    pairs = max(3, count // 4)
    drawn = drawn[: count - pairs if count else None]
    drawn += map(somewhere, chance.choices([*filter(can_run, PAIRS)], k=max(pairs, count - len(drawn))))
    chance.shuffle(drawn)
    for number, (fault, backend) in enumerate(drawn):
        deferrable = chance.random() < 0.6 if fault.deferrable is None else fault.deferrable
        yield Case(f"{database[:3]}{number}", fault, backend, deferrable, chance.choice(fault.moments))


def run_all(cases, airflow, fixture, folder):
    """The violations. What relies on Airflow's services runs before the faults that stop them."""
    for case in cases:
        case.airflow, case.site = airflow, None if case.backend == "azure" else fixture(f"{case.backend}_site")
        # Fixtures can be set up only in this thread.
        case.fixture = {name: fixture(name) for name in case.fault.fixtures}.get
    together = [case for case in cases if not case.fault.is_alone]
    rounds = [
        ([case for case in together if not case.fault.bears_others], AT_ONCE[airflow.database]),
        ([case for case in cases if case.fault.is_alone], 1),
        ([case for case in together if case.fault.bears_others], AT_ONCE[airflow.database]),
    ]
    found = []
    for chosen, at_once in rounds:
        with ThreadPoolExecutor(at_once) as pool:
            found += [line for lines in pool.map(lambda case: run(case, folder), chosen) for line in lines]
    return found


def run(case, folder):
    fault, began = case.fault, time.monotonic()
    with case.leftovers:
        try:
            if case.site is None:
                service = AzureService(Path(tempfile.mkdtemp(dir=folder)))
                case.site = AzureSite(case.leftovers.enter_context(contextlib.closing(service)))
            fault.prepare(case)
            case.start()
            case.leftovers.callback(case.finish)
            if fault.follows_first and case.moment != "submit":
                case.until_followed()
            fault.inject(case)
            if fault.finishes and case.moment != "end":
                case.until_followed(fault.jobs)
                case.live()
                case.finish()
            found = list(violations(case))
        except Exception as error:
            found = [f"{type(error).__name__}: {error}"]
        if found and case.task:
            found[-1] += f"\n{case.task.story()}"
    print(f"{case} ({time.monotonic() - began:.0f} s): {'; '.join(found) or 'ok'}", flush=True)
    return [f"{case} [{case.task and case.task.run_id}]: {line}" for line in found]
