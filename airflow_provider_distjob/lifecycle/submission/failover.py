"""How far a job with several places has got in finding one. This is part of its task's record, and does no I/O."""

from collections.abc import Sequence
from typing import Any, Self

import pendulum

from airflow_provider_distjob.spec.base import Timestamp, Value

_MAX_VISITS = 40
_MAX_REASON = 400


def place_name(conn_id: str | None) -> str:
    return conn_id or "this machine"


def entry_name(number: int, conn_id: str | None) -> str:
    return f"conn_id[{number}] ({place_name(conn_id)})"


class PlaceRecord(Value):
    conn_id: str | None
    resumes_from: str | None
    """Places with the same value can go on with each other's work. None if what a job saves here stays here."""


class Visit(Value):
    """One turn at one place."""

    entry: int
    conn_id: str | None
    job: str | None = None
    """None if the place never had the job."""
    since: Timestamp
    waited_seconds: float | None = None
    reason: str = ""
    """Why the turn ended. Empty for the present one."""


class Departure(Value):
    reason: str
    destination: int
    was_refused: bool = False
    is_final: bool = False
    """True if the job can never start at the place that it leaves."""


class Failover(Value):
    """A place is known by its number in the list, since one connection can be listed twice."""

    places: tuple[PlaceRecord, ...]
    place: int = 0
    """Where the job is, or else the place to try next."""
    ran_at: int | None = None
    """The last place at which the job may have saved a checkpoint."""
    waiting_since: Timestamp
    """When the job last began to look for room. ``queue_timeout`` counts from here."""
    arrived_at: Timestamp
    stays_until: Timestamp | None = None
    """Set when the job's time here was up, and no other place could take it."""
    refusals: int = 0
    """How many places in a row have not taken the job."""
    ruled_out: tuple[int, ...] = ()
    """The places at which the job has turned out never to start."""
    departure: Departure | None = None
    """Set while the job is being withdrawn."""
    visits: tuple[Visit, ...] = ()

    @property
    def conn_ids(self) -> tuple[str | None, ...]:
        return tuple(one.conn_id for one in self.places)

    @property
    def conn_id(self) -> str | None:
        return self.places[self.place].conn_id

    @property
    def other_places(self) -> list[int]:
        """The places to which the job may go from here, in the order in which it tries them."""
        numbers = [*range(self.place + 1, len(self.places)), *range(self.place)]
        return [number for number in numbers if self.can_resume_at(number) and number not in self.ruled_out]

    @property
    def next_place(self) -> int:
        return next(iter(self.other_places), self.place)

    @property
    def has_tried_all(self) -> bool:
        return self.refusals > len(self.other_places)

    def name_of(self, number: int) -> str:
        conn_id = self.conn_ids[number]
        return entry_name(number, conn_id) if self.conn_ids.count(conn_id) > 1 else place_name(conn_id)

    @property
    def here(self) -> str:
        return self.name_of(self.place)

    def can_resume_at(self, number: int) -> bool:
        if self.ran_at is None or self.ran_at == number:
            return True
        source = self.places[self.ran_at].resumes_from
        return source is not None and source == self.places[number].resumes_from

    def with_changes(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_places(self, places: Sequence[PlaceRecord]) -> Self:
        """Take the list that the task gives now, which an edit of the DAG may have changed."""
        conn_ids = tuple(one.conn_id for one in places)

        def renumbered(number: int | None) -> int | None:
            if number is None or conn_ids == self.conn_ids:
                return number
            return conn_ids.index(self.conn_ids[number]) if self.conn_ids[number] in conn_ids else None

        ran_at, place = renumbered(self.ran_at), renumbered(self.place)
        changed = self.with_changes(places=tuple(places), ran_at=ran_at, place=place or 0, ruled_out=())
        return changed if changed.can_resume_at(changed.place) else changed.with_changes(place=ran_at)

    def with_visit(self, visit: Visit) -> Self:
        """A place that turns the job away again and again, with no submit in between, is listed once."""
        visit = visit.model_copy(update={"reason": visit.reason.partition("\n")[0][:_MAX_REASON]})
        visits = list(self.visits)
        for number in reversed(range(len(visits))):
            if visit.job or visits[number].job:
                break
            if (first := visits[number]).entry == visit.entry:
                waited = round((visit.since - first.since).total_seconds() + (visit.waited_seconds or 0), 3)
                visits[number] = first.model_copy(update={"reason": visit.reason, "waited_seconds": waited})
                return self.with_changes(visits=tuple(visits))
        if len(visits) == _MAX_VISITS:
            del visits[_MAX_VISITS // 4]
        return self.with_changes(visits=(*visits, visit))

    def _present_visit(self, job: str | None, waited: float | None, reason: str = "") -> Visit:
        return Visit(
            entry=self.place, conn_id=self.conn_id, job=job, since=self.arrived_at, waited_seconds=waited, reason=reason
        )

    def after_turn(self, departure: Departure, submission: str | None, now: pendulum.DateTime) -> Self:
        job = None if departure.was_refused else submission
        waited = round((now - self.arrived_at).total_seconds(), 3)
        return self.with_visit(self._present_visit(job, waited, departure.reason)).with_changes(
            place=departure.destination,
            arrived_at=now,
            stays_until=None,
            refusals=self.refusals + 1 if departure.was_refused else 0,
            ruled_out=(*self.ruled_out, self.place) if departure.is_final else self.ruled_out,
            departure=None,
        )

    def after_preemption(self, submission: str, waited: float | None, reason: str, since: pendulum.DateTime) -> Self:
        """The job has run here, and waits for room again."""
        ran = self.with_changes(ran_at=self.place, waiting_since=since, arrived_at=since, stays_until=None, refusals=0)
        stays = "" if ran.other_places else "It stays, since it could resume nowhere else. "
        return ran.with_visit(self._present_visit(submission, waited, stays + reason))

    def history(self, submission: str | None, waited_seconds: float | None = None) -> list[dict[str, Any]]:
        """Every turn as plain data, with the present one if ``submission`` is at a place."""
        visits = [*self.visits, self._present_visit(submission, waited_seconds)] if submission else self.visits
        return [visit.to_dict() for visit in sorted(visits, key=lambda visit: visit.since)]
