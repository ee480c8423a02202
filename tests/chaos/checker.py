"""The promises, checked against the backend and the job's own ledger. Nothing here asks the provider."""

import collections
import itertools
import re

from tests.chaos import moves

ORPHAN_SECONDS = 120
_SUMMARY_STATES = {"timeout": "timed_out", "rank killed": "failed"}
_NOTE = r"log of .*worker-{0}.* (is missing|breaks off)|^\[rank {0}\] \[distjob\] .*(may be missing|no longer on Ray)"


def violations(case):
    details = case.until_ended()
    logs = [case.task.log(number) for number in range(1, details["try_number"] + 1)]
    yield from _leftovers(case)
    yield from _duplicates(case)
    yield from _verdict(case, details)
    yield from _tries(case, logs)
    if case.fault.next_place:
        yield from moves.violations(case)
    # A task that a person has ended logs no more.
    if case.fault.finishes or case.fault.name in _SUMMARY_STATES:
        yield from _lost_lines(case, list(itertools.chain(*logs)))


def _leftovers(case):
    try:
        case.until(lambda: not case.live(), "no job is left", ORPHAN_SECONDS)
    except AssertionError:
        yield f"a job is left after its task has ended: {case.live()}"


def _started(case):
    """The sweeper can stop a job before its ranks have written a line. Then only the backend has shown it."""
    return case.jobs() or sorted(case.most_live)


def _duplicates(case):
    ledger = case.ledger()
    turns = [job for job, _ in itertools.groupby(entry.job for entry in ledger)]
    if len(case.most_live) > 1 or len(turns) > len(set(turns)):
        yield f"two live jobs: {sorted({*case.most_live, *turns})}"
    elif len(turns) > case.fault.jobs:
        yield f"a healthy job was killed, or run twice: {turns}"
    elif len(_started(case)) < case.fault.jobs:
        yield f"no new job was started: {turns}"
    if repeated := [entry for entry, times in collections.Counter(ledger).items() if times > 1]:
        yield f"a job has run twice under one name: {repeated[0]}"


def _verdict(case, details):
    fault, summary, last = case.fault, case.task.xcom("job_summary") or {}, _started(case)[-1]
    done = {entry.rank for entry in case.ledger() if (entry.job, entry.event) == (last, "done")}
    if details["state"] != fault.state:
        yield f"the task ended as {details['state']}, not {fault.state}"
    if fault.finishes and done != {"0", "1"}:
        yield f"a healthy job was killed: {last}"
    expected = "succeeded" if fault.finishes else _SUMMARY_STATES.get(fault.name)
    if expected and not (summary.get("state") == expected and last.startswith(summary["name"])):
        yield f"the verdict is {summary.get('message')!r}, but {last} has {expected}"
    if fault.name == "rank killed" and "rank 1 (" not in summary.get("message", ""):
        yield f"the wrong rank is blamed: {summary.get('message')}"


def _tries(case, logs):
    """Retries would hide a task that fails although its job is healthy."""
    fault, is_alone = case.fault, not case.scheduler_kills()
    # A killed scheduler takes its workers with it. A login that is refused at the submit fails a try, as it should.
    is_bounded = is_alone and (fault.name, case.moment) not in (("API 401", "submit"), ("API 401", "end"))
    if len(logs) < fault.tries and fault.state != "deleted":
        yield "the fault never struck"
    elif is_bounded and len(logs) > fault.tries + fault.spare_tries:
        yield f"it took {len(logs)} tries, where {fault.tries} should do: {logs[fault.tries - 1][-4:]}"
    if is_alone and fault.name == "job deleted" and not any("outside Airflow" in line for line in logs[0]):
        yield "the first try does not say that its job was ended outside Airflow"


def _lost_lines(case, log):
    last, shown = case.jobs()[-1], set(log)
    for rank in "01":
        own = [e.number for e in case.ledger() if (e.job, e.rank, e.event) == (last, rank, "line")]
        runs = itertools.groupby(own, lambda number: f"[rank {rank}] {last} line {number}" in shown)  # noqa: B023
        gaps = [list(numbers) for is_shown, numbers in runs if not is_shown]
        notes = sum(bool(re.search(_NOTE.format(rank), line)) for line in log)
        if len(gaps) > notes:
            yield f"rank {rank} has {len(gaps)} gap(s) and {notes} note(s), so lines are lost without a note: {gaps}"
