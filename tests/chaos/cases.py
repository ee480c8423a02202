"""One task under a whole Airflow, whose job keeps a ledger of what it really did."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.waiting import eventually

PATIENCE = 200
ENDED = ("success", "failed", "skipped", "deleted")
_COUNT_SECONDS = 5
_JOB = """
note() { echo "$DISTJOB_JOB_ID $RANK $1 $2" >>"$BOARD/ledger"; }
number=0
if [ -n "$SAVES" ]; then
  step=$DISTJOB_CHECKPOINT_DIR/step-$RANK
  [ ! -e "$step" ] || note resumed "$(cat "$step")"
  trap 'echo $number >"$step"; note saved $number; exit 0' TERM
fi
until [ -e "$BOARD/finish" ] && [ $number -gt 0 ]; do
  if rm "$BOARD/kill-$RANK" 2>/dev/null; then note killed 0; kill -KILL $$; fi
  echo "$DISTJOB_JOB_ID line $number"
  [ -z "$PADDING" ] || printf "%${PADDING}s\\n" .
  note line $number
  number=$((number + 1))
  sleep 0.5
done
note done $number
"""


class Entry(NamedTuple):
    job: str
    rank: str
    event: str
    number: str


@dataclass
class Case:
    name: str
    fault: object
    backend: str
    deferrable: bool
    moment: str = "running"
    """When an outage begins: at the "submit", while the job is "running", or at its "end"."""
    site: object = None
    fixture: object = None
    """Gives the value of a fixture, by its name."""
    airflow: object = None
    task: object = None
    connection: dict | None = None
    """In place of the site's own."""
    conf: dict = field(default_factory=dict)
    leftovers: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    counted_at: float = 0
    most_live: set = field(default_factory=set)

    def __str__(self):
        moment, mode = (
            f" at its {self.moment}" * (self.moment != "running"),
            "deferred" if self.deferrable else "waiting",
        )
        return f"{self.name}: {self.fault.name}{moment}, on {self.backend}, {mode}"

    def scheduler_kills(self):
        """Since it started."""
        return self.airflow.stops["scheduler"] - self._earlier_kills

    def start(self):
        self._earlier_kills = self.airflow.stops["scheduler"]
        self.board, inside = self.site.shared_folder()
        job = self.site.described(
            name=self.name,
            command=_JOB,
            worker_count=2,
            envs={"BOARD": inside, "PADDING": self.conf.pop("padding", ""), "SAVES": "1" * self.conf.pop("saves", 0)},
        )
        self.task = self.airflow.trigger(
            self.fault.dag_id, self.site, self.connection, job=job, deferrable=self.deferrable, **self.conf
        )

    def ledger(self):
        path = self.board / "ledger"
        return [Entry(*line.split()) for line in path.read_text().splitlines()] if path.exists() else []

    def jobs(self):
        return list(dict.fromkeys(entry.job for entry in self.ledger()))

    def live(self):
        """As the backend has it."""
        live = {job for job in self.site.live_jobs() if job.startswith(f"{self.name}-")}
        self.counted_at = time.monotonic()
        self.most_live = max(self.most_live, live, key=len)
        return live

    def until(self, look, what, seconds=PATIENCE):
        def look_and_count():
            if time.monotonic() > self.counted_at + _COUNT_SECONDS:
                self.live()
            return look()

        return eventually(look_and_count, what, seconds, longest_pause=1.5)

    def until_followed(self, jobs=1):
        """Until the task's log shows both ranks of its newest job."""

        def look():
            started, details = self.jobs(), self.task.details()
            if len(started) < jobs or details["state"] != ("deferred" if self.deferrable else "running"):
                return False
            log = self.task.log(details["try_number"])
            return all(f"[rank {rank}] {started[-1]} line 0" in log for rank in (0, 1))

        self.until(look, f"the task follows job number {jobs}")
        return self.jobs()[-1]

    def finish(self):
        (self.board / "finish").touch()

    def until_ended(self):
        return self.until(lambda: (now := self.task.details())["state"] in ENDED and now, "the task ends")
