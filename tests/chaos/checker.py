"""The promises, checked against the backend and the job's own ledger. Nothing here asks the provider, but for `gc`."""

import itertools
import json
import re

_SUMMARY_STATES = {"timeout": "timed_out", "rank killed": "failed"}


def violations(case):
    details = case.until_ended()
    yield from _leftovers(case)
    yield from _duplicates(case)
    yield from _verdict(case, details)
    if case.fault.finishes:
        yield from _lost_lines(case, details["try_number"])


def _leftovers(case):
    if case.fault.may_orphan and (live := case.live()):
        here = ("-c", case.task.conn_id)
        listed = {row["job"] for row in json.loads(case.airflow.command("distjob", "gc", *here, "-o", "json"))}
        if not live <= listed and case.live():
            yield f"gc does not find the orphan {live}"
        # Not gc --delete, which would also clear away what another case has left behind.
        case.airflow.command("distjob", "cancel", *here, *live)
    try:
        case.until(lambda: not case.live(), "no job is left")
    except AssertionError:
        yield f"a job is left after its task has ended: {case.live()}"


def _duplicates(case):
    turns = [job for job, _ in itertools.groupby(entry.job for entry in case.ledger())]
    if len(case.most_live) > 1 or len(turns) > len(set(turns)):
        yield f"two live jobs: {sorted({*case.most_live, *turns})}"
    elif len(turns) > case.fault.jobs:
        yield f"a healthy job was killed, or run twice: {turns}"


def _verdict(case, details):
    fault, summary, last = case.fault, case.task.xcom("job_summary") or {}, case.jobs()[-1]
    done = {entry.rank for entry in case.ledger() if (entry.job, entry.event) == (last, "done")}
    if details["state"] != fault.state:
        yield f"the task ended as {details['state']}, not {fault.state}"
    if fault.finishes and done != {"0", "1"}:
        yield f"a healthy job was killed: {last}"
    expected = "succeeded" if fault.finishes else _SUMMARY_STATES.get(fault.name)
    if expected and not (summary.get("state") == expected and last.startswith(summary["name"])):
        yield f"the verdict is {summary.get('message')!r}, but {last} has {expected}"
    if fault.name.startswith("worker killed") and details["try_number"] < 2:
        yield "the fault never struck"
    if fault.name == "rank killed" and "rank 1 (" not in summary.get("message", ""):
        yield f"the wrong rank is blamed: {summary.get('message')}"


def _lost_lines(case, try_number):
    log, last = case.task.log(try_number), case.jobs()[-1]
    for rank in "01":
        own = (e.number for e in case.ledger() if (e.job, e.rank, e.event) == (last, rank, "line"))
        is_noted = any(re.search(rf"log of .*worker-{rank}.* is missing", line) for line in log)
        if (lost := {f"[rank {rank}] {last} line {number}" for number in own} - set(log)) and not is_noted:
            yield f"{len(lost)} line(s) are lost without a note, such as {min(lost)!r}"
