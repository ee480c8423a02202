"""What is done to a case, and what must come of it."""

import contextlib
import math
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support.api_proxy import ApiProxy
from tests.support.azure.service import Fault as AzureFault
from tests.support.cluster import evict
from tests.support.sites import SITES, LocalSite

_OUTAGE_SECONDS = 6
_ONE_SERVICE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable
    prepare: Callable = lambda case: None
    state: str = "success"
    """In which the task must end."""
    jobs: int = 1
    """How many may ever start."""
    tries: int = 1
    moments: tuple = ("running",)
    finishes: bool = True
    """Whether the last of them must be left to finish."""
    may_orphan: bool = False
    is_last_try: bool = False
    deferrable: bool | None = None
    backends: tuple = tuple(SITES)
    hits_all: bool = False
    """Whether it strikes a service of Airflow, and so every task."""
    bears_others: bool = False
    """Whether it must come out the same while such faults strike."""


def _nothing(case):
    pass


def _die_at(step, case):
    case.conf["die_at"] = step


def _restart(service, case, meanwhile=_nothing):
    with _ONE_SERVICE_AT_A_TIME:
        case.airflow.stop(service)
        meanwhile(case)
        time.sleep(2)
        case.airflow.start(service)
        case.airflow.until_healthy(service)


def _add_triggerer(case, *, freeze_the_first):
    airflow = case.airflow

    def handovers():
        log = case.task.log(case.task.details()["try_number"])
        return sum(line.startswith("trigger ") and line.endswith(" starting") for line in log)

    with _ONE_SERVICE_AT_A_TIME:
        case.until_followed()
        first, before = airflow.services["triggerer"], handovers()
        airflow.start("triggerer 2")
        try:
            if freeze_the_first:
                first.send_signal(signal.SIGSTOP)
                case.until(lambda: handovers() > before, "the second triggerer takes over")
                first.send_signal(signal.SIGCONT)
            else:
                case.until(lambda: "Starting the triggerer" in airflow.said("triggerer 2"), "the second one starts")
            time.sleep(_OUTAGE_SECONDS)
        finally:
            first.send_signal(signal.SIGCONT)
            airflow.stop("triggerer 2", signal.SIGTERM)


class _Outage:
    """Of one case's backend. It strikes the requests that fit a pattern."""

    def __init__(self, case, answer):
        self._answer, self._pattern, self._has_struck = answer, None, False
        if case.backend == "azure":
            self._proxy, self._faults = None, case.site.service.faults
        else:
            self._proxy = case.leftovers.enter_context(contextlib.closing(ApiProxy(case.site)))
            self._proxy.answer = self._answer_to
            case.connection = case.site.connection_through(self._proxy.url)

    def begin(self, pattern="/subscriptions|/history|/logs|/api"):
        self._pattern = pattern
        if self._proxy:
            self._proxy.cut_streams()
        else:
            self._faults.append(AzureFault(pattern, "drop" if self._answer == "cut" else self._answer, math.inf))

    def has_struck(self):
        return self._has_struck if self._proxy else any(fault.struck for fault in self._faults)

    def end(self):
        self._pattern = None
        if not self._proxy:
            self._faults.clear()

    def _answer_to(self, request):
        if self._pattern and re.search(self._pattern, f"{request.method} {request.path}"):
            self._has_struck = True
            return self._answer
        return None


def _prepare_outage(answer, case):
    case.outage = _Outage(case, answer)
    if case.moment == "submit":
        case.outage.begin("^(POST|PUT) .*/jobs")


def _outage(case, meanwhile=_nothing):
    if case.moment != "submit":
        case.outage.begin()
    case.until(case.outage.has_struck, "a request meets the outage")
    case.outage.begin()
    if case.moment == "end":
        case.finish()
    meanwhile(case)
    time.sleep(_OUTAGE_SECONDS)
    case.outage.end()


def _on_a_small_disk(case):
    disk = Path(case.leftovers.enter_context(tempfile.TemporaryDirectory(dir=case.site.root.parent)))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    case.leftovers.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    case.site = LocalSite(disk)
    case.leftovers.callback(case.site.clear_away)
    # Long lines, so that the last page of each log does not hide the full disk.
    case.conf["padding"] = 1500


def _fill_the_disk(case):
    filling = subprocess.run(["cp", "/dev/zero", case.site.root / "filler"], capture_output=True, text=True)
    assert "No space left" in filling.stderr
    time.sleep(_OUTAGE_SECONDS)


def _fill_and_free(case):
    _fill_the_disk(case)
    (case.site.root / "filler").unlink()
    time.sleep(2)


def _mark(state, case):
    case.task.mark(state)


_cancels = partial(Fault, state="failed", finishes=False)
_passes = partial(Fault, bears_others=True)
_CLUSTERS = ("kubernetes", "ray", "azure")
_MOMENTS = ("submit", "running", "end")
FAULTS = [
    *(
        _passes(
            f"worker killed {step}", _nothing, partial(_die_at, step), deferrable="deferring" in step or None, tries=2
        )
        for step in ("before the name is saved", "after the name is saved", "after the create", "before deferring")
    ),
    _passes("triggerer killed", partial(_restart, "triggerer"), deferrable=True, hits_all=True),
    _passes("triggerer frozen", partial(_add_triggerer, freeze_the_first=True), deferrable=True, hits_all=True),
    _passes("two triggerers", partial(_add_triggerer, freeze_the_first=False), deferrable=True, hits_all=True),
    _passes("scheduler killed", partial(_restart, "scheduler"), hits_all=True),
    *(
        _passes(f"API {answer}", _outage, partial(_prepare_outage, answer), backends=_CLUSTERS, moments=_MOMENTS)
        for answer in ("cut", "slow", 401, 429, 500)
    ),
    _passes("full disk", _fill_and_free, _on_a_small_disk, backends=("local",)),
    _passes("job deleted", lambda case: case.site.delete_from_outside(case.jobs()[-1]), jobs=2, tries=2),
    _passes("pod evicted", lambda case: evict(case.site, case.jobs()[-1]), jobs=2, backends=("kubernetes",)),
    _cancels(
        "marked failed with no triggerer",
        partial(_restart, "triggerer", meanwhile=partial(_mark, "failed")),
        deferrable=True,
        may_orphan=True,
        hits_all=True,
        bears_others=True,
    ),
    Fault("cleared", lambda case: case.task.clear(), jobs=2, tries=2),
    _cancels("marked failed", partial(_mark, "failed")),
    *(
        _cancels(
            f"marked failed with the API {answer} and a {'trigger' if deferrable else 'worker'} waiting",
            partial(_outage, meanwhile=partial(_mark, "failed")),
            partial(_prepare_outage, answer),
            backends=_CLUSTERS,
            deferrable=deferrable,
            may_orphan=not deferrable,
        )
        for answer, deferrable in (("cut", False), ("cut", True), ("slow", True))
    ),
    _cancels("marked success", partial(_mark, "success"), state="success"),
    _cancels("run marked failed", lambda case: case.task.fail_its_run()),
    _cancels("timeout", _nothing, lambda case: case.conf.update(run_timeout=10), is_last_try=True),
    _cancels("rank killed", lambda case: (case.board / "kill-1").touch(), is_last_try=True),
    _cancels(
        "marked failed on a full disk",
        lambda case: (_fill_the_disk(case), _mark("failed", case)),
        _on_a_small_disk,
        backends=("local",),
    ),
    _cancels(
        "last try killed",
        lambda case: case.task.signal_worker(signal.SIGKILL),
        deferrable=False,
        may_orphan=True,
        is_last_try=True,
    ),
]
BY_NAME = {fault.name: fault for fault in FAULTS}
