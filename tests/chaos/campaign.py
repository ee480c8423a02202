"""Draws cases from a seed, and runs several at a time under one Airflow."""

import contextlib
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.chaos.cases import Case
from tests.chaos.checker import violations
from tests.chaos.faults import FAULTS
from tests.support.azure.service import AzureService
from tests.support.azure.site import AzureSite

AT_ONCE = 6


def draw(seed, count, backends):
    """Each kind of fault once; with a count, on each of its backends, and then more at random.

    Those that stop a service are not drawn again, since they strike every other case too.
    """
    chance = random.Random(seed)

    def somewhere(fault):
        return fault, chance.choice([one for one in backends if one in fault.backends])

    pairs = [(fault, one) for fault in FAULTS for one in fault.backends] if count else list(map(somewhere, FAULTS))
    chance.shuffle(pairs)
    pairs += map(somewhere, chance.choices([one for one in FAULTS if not one.hits_all], k=max(0, count - len(pairs))))
    pairs = pairs[: count or None]
    chance.shuffle(pairs)
    for number, (fault, backend) in enumerate(pairs):
        deferrable = chance.random() < 0.6 if fault.deferrable is None else fault.deferrable
        yield Case(f"case{number}", fault, backend, deferrable, chance.choice(fault.moments))


def run_all(cases, airflow, site_of, folder):
    """The violations. What relies on Airflow's services runs before the faults that stop them."""
    found = []
    for bears_others in (False, True):
        chosen = [case for case in cases if case.fault.bears_others == bears_others]
        for case in chosen:
            case.airflow, case.site = airflow, None if case.backend == "azure" else site_of(case.backend)
        with ThreadPoolExecutor(AT_ONCE) as pool:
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
            if fault.name != "timeout" and case.moment != "submit":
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
