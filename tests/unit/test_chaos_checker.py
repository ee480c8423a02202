"""Each of the campaign's checks can fail."""

from types import SimpleNamespace

import pytest

from tests.chaos.campaign import draw
from tests.chaos.cases import Case, Entry
from tests.chaos.checker import violations
from tests.chaos.faults import BY_NAME, PAIRS
from tests.support.sites import SITES

GOOD = [("a", rank, event, "0") for event in ("line", "done") for rank in "01"]
THREE_LINES = [("a", "0", "line", number) for number in "012"]
SHOWN = [f"[rank {rank}] a line 0" for rank in "01"]


def found(fault="API 500", ledger=GOOD, log=SHOWN, state="success", verdict="succeeded", live=(), tries=1):
    case = Case("case", BY_NAME[fault], "local", deferrable=True)
    case.ledger, case.live = (lambda: [Entry(*one) for one in ledger]), (lambda: set(live))
    case.until_ended = lambda: {"state": state, "try_number": tries}
    case.scheduler_kills = lambda: 0
    case.task = SimpleNamespace(xcom=lambda _: {"name": "a", "state": verdict}, log=lambda _: log)

    def at_once(look, what, seconds):
        assert look()

    case.until = at_once
    return " ".join(violations(case))


def test_a_good_case_has_no_violation():
    assert found() == ""


@pytest.mark.parametrize(
    ("changes", "violation"),
    [
        ({"live": ["a"]}, "a job is left"),
        ({"ledger": [GOOD[0], ("b", "0", "line", "0"), *GOOD[1:]]}, "two live jobs"),
        ({"ledger": [("b", "0", "line", "0"), *GOOD]}, "killed, or run twice"),
        ({"ledger": GOOD[:-1]}, "a healthy job was killed"),
        ({"state": "failed"}, "ended as failed"),
        ({"verdict": "failed"}, "but a has succeeded"),
        ({"log": [SHOWN[0], "Part of the log of worker-0 is missing here"]}, "lost without a note"),
        ({"ledger": [*GOOD, *GOOD]}, "twice under one name"),
        ({"tries": 2}, "it took 2 tries"),
        ({"fault": "job deleted", "tries": 2}, "ended outside Airflow"),
        ({"fault": "timeout", "log": []}, "lost without a note"),
        (
            {"ledger": THREE_LINES, "log": ["[rank 0] a line 1", "The log of worker-0 breaks off"]},
            "2 gap(s) and 1 note",
        ),
        ({"fault": "cleared", "tries": 2}, "no new job was started"),
        ({"fault": "worker killed after the create"}, "the fault never struck"),
    ],
)
def test_a_broken_promise_is_found(changes, violation):
    assert violation in found(**changes)


def test_the_whole_campaign_has_every_fault_on_each_of_its_backends_and_many_pairs():
    cases = list(draw(1, 170, SITES, "postgresql"))
    drawn, singles = {(case.fault.name, case.backend) for case in cases}, BY_NAME.values()
    assert {(fault.name, one) for fault in singles for one in fault.backends if not fault.is_alone} <= drawn
    assert set(BY_NAME) <= {name for name, _ in drawn}
    assert (len(cases), sum(case.fault in PAIRS for case in cases) > 40) == (170, True)
