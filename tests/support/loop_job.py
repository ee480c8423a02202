"""A job that trains in an ElasticLoop until it is told to finish, and the same training in plain PyTorch."""

import contextlib
import json
import os
import time
from pathlib import Path

import pytest

from tests.support.resizing import Elastic
from tests.support.waiting import eventually

SCRIPT = Path(__file__).with_name("loop_training.py")
DEVICE = os.environ.get("DISTJOB_TEST_DEVICE", "cpu")
NODE_TIMEOUT = 8
IMPATIENT = {"DISTJOB_NODE_TIMEOUT": str(NODE_TIMEOUT)}


class LoopJob(Elastic):
    def __init__(self, site, workers=3, envs=(), **options):
        super().__init__(site, workers, **{"command": ["python", "-c", SCRIPT.read_text()], **options})
        self.options["envs"].update(envs, DEVICE=DEVICE)

    def ledger(self):
        """What each process noted after each of its calls to step(), oldest first."""
        entries = []
        for path in self.board.glob("ledger-*"):
            for line in path.read_text().splitlines():
                with contextlib.suppress(ValueError):
                    entries.append(json.loads(line))
        return sorted(entries, key=lambda entry: entry["time"])

    def trains_on(self, world_size, without=()):
        """Wait for a step from now on at that size. Returns each rank's entry for it."""
        since = time.time()

        def whole_step():
            steps = {}
            for entry in self.ledger():
                if entry["time"] > since and entry["updated"] and entry["process"] not in without:
                    steps.setdefault((entry["step"], entry["world_size"]), {})[entry["rank"]] = entry
            whole = (ranks for (_, size), ranks in steps.items() if size == world_size == len(ranks))
            return next(([ranks[rank] for rank in range(world_size)] for ranks in whole), None)

        return eventually(whole_step, f"a step on {world_size} ranks", timeout=150)

    def order(self, entry, action):
        """Have a rank do something to itself or its node at its next batch."""
        (self.board / "order").write_text(action)
        (self.board / "order").rename(self.board / f"order-{entry['process']}")

    def hold_after_a_short_step(self, entry):
        """Stop a rank for good just after an epoch's last step, of which a third rank has no share."""
        (self.board / f"hold-{entry['process']}").touch()
        eventually((self.board / "holding").exists, "the end of an epoch")

    def has_read_a_checkpoint(self):
        return (self.board / "read-a-checkpoint").exists()


def assert_undisturbed(result):
    from tests.support.loop_training import plainly

    assert result["steps"] > 0
    assert result["weights"] == pytest.approx(plainly(result["steps"]), abs=1e-9, rel=0)
