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
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tests.chaos import moves
from tests.support.api_proxy import ApiProxy
from tests.support.azure.service import Fault as AzureFault
from tests.support.cluster import evict
from tests.support.sites import SITES, LocalSite
from tests.support.waiting import eventually

_OUTAGE_SECONDS = 6
_API_SERVER_AWAY_SECONDS = 32
_QUICK_CLEARS = 4
_TWO_SWEEPS_SECONDS = 20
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
    spare_tries: int = 0
    """How many more Airflow itself may cost."""
    moments: tuple = ("running",)
    finishes: bool = True
    """Whether the last of them must be left to finish."""
    dag_id: str = "chaos"
    follows_first: bool = True
    """Whether it waits until the task follows its job."""
    deferrable: bool | None = None
    backends: tuple = tuple(SITES)
    hits_all: bool = False
    """Whether it strikes a service of Airflow, and so every task."""
    bears_others: bool = False
    """Whether it must come out the same while such faults strike."""
    is_alone: bool = False
    """Whether no other case may run beside it."""
    databases: tuple = ("postgresql", "sqlite")
    next_place: str | None = None
    """The backend that its task lists after the case's own."""
    needs_store: bool = False

    @property
    def fixtures(self):
        return [f"{self.next_place}_site"] * bool(self.next_place) + ["s3"] * self.needs_store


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

    def log():
        return case.task.log(case.task.details()["try_number"])

    def handovers():
        return sum(line.startswith("trigger ") and line.endswith(" starting") for line in log())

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
        # Airflow empties a triggerer's log file as it takes a try back. If another case killed it just then, lines
        # would be lost before the provider has run at all.
        later = f"line {max(int(entry.number) for entry in case.ledger()) + 2}"
        case.until(lambda: any(line.endswith(later) for line in log()), "the first triggerer follows the job")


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


def _clear_with_reused_trigger_ids(case):
    """SQLite gives the next trigger the id of a deleted one by itself, as long as no other task defers."""
    for jobs in range(2, 2 + _QUICK_CLEARS):
        # A trigger fires no sooner than this after its start.
        time.sleep(5)
        old_id = case.task.details()["trigger_id"]
        case.task.clear()
        if case.airflow.database == "postgresql":
            eventually(lambda: not case.airflow.sql("SELECT id FROM trigger"), "the trigger is deleted", 60, 0.05)
            case.airflow.sql("SELECT setval('trigger_id_seq', :id, false)", id=old_id)
        case.until_followed(jobs)


def _strangers_event(case, state="succeeded"):
    """The verdict of another run's job."""
    ref = case.task.xcom("job_ref") or {"backend": "local", "nonce": "00"}
    job = {**ref, "name": "stranger-0123456789"}
    return {"version": 1, "job": job, "state": state, "message": "stranger", "result_at": {}, "summary": {"name": "x"}}


def _scheduler_has_heard_of_the_deferral(case):
    """Only its log tells. An event before then is the fault "an event as it defers".

    The line "TaskInstance Finished" may never follow, since the scheduler skips a row that the triggerer has locked.
    """
    details = case.task.details()
    lines = [line for line in case.airflow.said("scheduler").splitlines() if case.task.run_id in line]
    last = [line for line in lines if "Trying to enqueue" in line or _is_workers_exit(line, details["try_number"])][-1]
    return details["state"] == "deferred" and "Trying to enqueue" not in last


def _is_workers_exit(line, try_number):
    return "Received executor event with state success" in line and f"try_number={try_number}," in line


def _misdeliver(payload_of, case):
    case.until(lambda: _scheduler_has_heard_of_the_deferral(case), "the deferral has settled")
    case.until(lambda: case.task.send_event(payload_of(case)), "the task is deferred")
    case.until(lambda: case.task.details()["state"] != "scheduled", "the task resumes")


def _event_as_it_defers(case):
    """The scheduler may fail the try for that, and the next one too, whose worker it takes for this one's."""
    payload = _strangers_event(case, "cancelled")
    eventually(lambda: case.task.send_event(payload), "the task defers", longest_pause=0.05)


def _fail_as_it_defers(case):
    """What the scheduler does to a last try after such an event, before any trigger has started."""
    change = "UPDATE task_instance SET state='failed', trigger_id=NULL WHERE run_id=:run AND state='deferred'"
    eventually(lambda: case.airflow.sql(change, run=case.task.run_id), "the task defers", longest_pause=0.05)
    case.until(case.live, "the backend has its job")


def _prepare_to_linger(case):
    case.conf["linger_file"] = str(case.airflow.home / f"{case.name}.lingers")


def _clear_as_it_resumes(case):
    case.finish()
    case.until(Path(case.conf["linger_file"]).exists, "a worker resumes the task")
    (case.board / "finish").unlink()
    case.task.clear()


def _clear_unheard(case):
    """The scheduler dies with its worker, before either has heard of the clear."""
    with _ONE_SERVICE_AT_A_TIME:
        case.until_followed()
        case.airflow.freeze("scheduler")
        try:
            case.task.clear()
        finally:
            case.airflow.stop("scheduler")
            case.airflow.start("scheduler")
        case.airflow.until_healthy("scheduler")


def _end_with_no_api_server(case):
    case.airflow.stop("api-server")
    case.finish()
    time.sleep(_API_SERVER_AWAY_SECONDS)
    case.airflow.start("api-server")
    case.airflow.until_api_answers()


def _fail_run_between_tries(case):
    case.task.signal_worker(signal.SIGKILL)
    case.until(lambda: case.task.details()["state"] == "up_for_retry", "the task waits for its retry")
    case.task.fail_its_run()


def _delete_run_with_no_triggerer(case):
    def delete(case):
        case.task.fail_its_run()
        case.task.delete_its_run()

    # Deleting a run deletes the proof that the job is this Airflow's, so a sweep must have seen it before.
    time.sleep(_TWO_SWEEPS_SECONDS)
    _restart("triggerer", case, meanwhile=delete)


def _one_after_the_other(first, second, case):
    first.inject(case)
    case.until_followed(first.jobs)
    second.inject(case)


def pair(first, second):
    """The second strikes as soon as the task has got over the first. None if they do not go together."""
    faults = (first, second)
    backends = tuple(one for one in first.backends if one in second.backends)
    modes = {fault.deferrable for fault in faults} - {None}
    prepared = [fault for fault in faults if fault.prepare is not Fault.prepare]
    if not first.finishes or second.inject is _nothing or not backends or len(modes) > 1 or len(prepared) > 1:
        return None
    if any(
        one.dag_id != "chaos" or one.hits_all or one.is_alone or not one.follows_first or one.next_place
        for one in faults
    ):
        return None
    if any(fault.prepare in (_on_a_small_disk, _prepare_to_linger) for fault in faults):
        return None
    return replace(
        second,
        name=f"{first.name}, then {second.name}",
        inject=partial(_one_after_the_other, first, second),
        prepare=(prepared or faults)[0].prepare,
        jobs=first.jobs + second.jobs - 1,
        tries=first.tries + second.tries - 1,
        moments=("running",),
        deferrable=next(iter(modes), None),
        backends=backends,
        bears_others=first.bears_others and second.bears_others,
    )


_cancels = partial(Fault, state="failed", finishes=False)
_passes = partial(Fault, bears_others=True)
_moves = partial(Fault, backends=("kubernetes",), next_place="local")
_CLUSTERS = ("kubernetes", "ray", "azure")
_POSTGRESQL = ("postgresql",)
_MOMENTS = ("submit", "running", "end")
FAULTS = [
    *(
        _passes(
            f"worker killed {step}", _nothing, partial(_die_at, step), deferrable="deferring" in step or None, tries=2
        )
        for step in ("before the name is saved", "after the name is saved", "after the create", "before deferring")
    ),
    _passes("triggerer killed", partial(_restart, "triggerer"), deferrable=True, hits_all=True),
    _passes(
        "triggerer frozen",
        partial(_add_triggerer, freeze_the_first=True),
        deferrable=True,
        hits_all=True,
        databases=_POSTGRESQL,
    ),
    _passes(
        "two triggerers",
        partial(_add_triggerer, freeze_the_first=False),
        deferrable=True,
        hits_all=True,
        databases=_POSTGRESQL,
    ),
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
        hits_all=True,
        bears_others=True,
    ),
    _moves("no room on the cluster", _nothing, moves.prepare_no_room, next_place="ray"),
    *(
        _moves(f"worker killed {step}", _nothing, partial(moves.prepare_no_room, die_at=step), tries=2)
        for step in ("before the withdrawal", "after the withdrawal")
    ),
    _moves("evicted with no room again", moves.evict_for_good, moves.prepare_eviction, jobs=2, needs_store=True),
    _moves(
        "last try killed after a move",
        lambda case: case.task.signal_worker(signal.SIGKILL),
        moves.prepare_no_room,
        state="failed",
        finishes=False,
        deferrable=False,
        dag_id="last_try",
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
        )
        for answer, deferrable in (("cut", False), ("cut", True), ("slow", True))
    ),
    _cancels("marked success", partial(_mark, "success"), state="success"),
    _cancels("run marked failed", lambda case: case.task.fail_its_run()),
    _cancels(
        "timeout", _nothing, lambda case: case.conf.update(run_timeout=10), follows_first=False, dag_id="last_try"
    ),
    _cancels("rank killed", lambda case: (case.board / "kill-1").touch(), dag_id="last_try"),
    _cancels(
        "marked failed on a full disk",
        lambda case: (_fill_the_disk(case), _mark("failed", case)),
        _on_a_small_disk,
        backends=("local",),
    ),
    Fault(
        "cleared with reused trigger ids",
        _clear_with_reused_trigger_ids,
        jobs=1 + _QUICK_CLEARS,
        tries=1 + _QUICK_CLEARS,
        deferrable=True,
        backends=("local",),
        is_alone=True,
    ),
    Fault("another run's verdict", partial(_misdeliver, _strangers_event), deferrable=True),
    Fault("another kind of trigger's event", partial(_misdeliver, lambda _: "2030-01-01"), deferrable=True),
    Fault("an event as it defers", _event_as_it_defers, spare_tries=2, deferrable=True, follows_first=False),
    _cancels("failed as it defers", _fail_as_it_defers, deferrable=True, dag_id="last_try", follows_first=False),
    Fault("cleared as it resumes", _clear_as_it_resumes, _prepare_to_linger, jobs=2, tries=2, deferrable=True),
    Fault(
        "cleared as the scheduler dies",
        _clear_unheard,
        jobs=2,
        tries=2,
        deferrable=False,
        is_alone=True,
        databases=_POSTGRESQL,
    ),
    Fault(
        "no API server", _end_with_no_api_server, moments=("end",), deferrable=True, dag_id="last_try", is_alone=True
    ),
    _cancels(
        "run marked failed between tries",
        _fail_run_between_tries,
        state="skipped",
        deferrable=False,
        dag_id="retried_late",
    ),
    _cancels(
        "run deleted with no triggerer",
        _delete_run_with_no_triggerer,
        state="deleted",
        deferrable=True,
        is_alone=True,
    ),
    _cancels(
        "last try killed",
        lambda case: case.task.signal_worker(signal.SIGKILL),
        deferrable=False,
        dag_id="last_try",
    ),
]
BY_NAME = {fault.name: fault for fault in FAULTS}
PAIRS = [both for first in FAULTS for second in FAULTS if (both := pair(first, second))]
