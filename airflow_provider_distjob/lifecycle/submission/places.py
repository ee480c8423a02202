"""The places at which a task's job may run, and the checks of whether one can take it. Nothing here starts a job."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_provider_distjob.backends import retry
from airflow_provider_distjob.backends.api import Backend, HasQuota, Submission
from airflow_provider_distjob.backends.logger import Logger, SilentLogger
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.lifecycle import actions, stores
from airflow_provider_distjob.lifecycle.connections import OpenBackends
from airflow_provider_distjob.lifecycle.resize.initial_size import with_fewest_workers, with_initial_size
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.submission.failover import PlaceRecord, entry_name
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec, Limits
from airflow_provider_distjob.spec.ref import JobRef

_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Place:
    """One entry of a task's ``conn_id``."""

    conn_id: str | None
    make_spec: Callable[[], Awaitable[JobSpec]]
    """Called only when there is something to submit, so that a running job is adopted even if the DAG has changed."""
    limits: Limits = Limits.model_construct()  # noqa: RUF009
    failover_after: float | None = None
    """None if it is the only place."""


class CheckedJob(NamedTuple):
    """A job that is ready to be sent to one place."""

    backend: Backend
    spec: JobSpec
    ref: JobRef
    address: str | None


class PlaceUnavailableError(Exception):
    """The place cannot take the job now. The text completes "... is passed over: "."""


@contextlib.contextmanager
def naming_entry(number: int, conn_id: str | None, *, is_one_of_several: bool = True) -> Iterator[None]:
    try:
        yield
    except InvalidJobError as error:
        if not is_one_of_several:
            raise
        raise InvalidJobError(f"{entry_name(number, conn_id)}: {error}") from None


def resumes_from(spec: JobSpec) -> str | None:
    """Where a job finds its earlier work, if other places can reach that too. The connection to it may differ."""
    if spec.pool and "output_path" not in spec.pool:
        return ""  # Such a pool saves nothing, and starts again wherever it runs.
    url = spec.data_stores.get("output_path") if spec.pool else spec.checkpoint_store
    return url.for_client if url else None


class PlaceChecker:
    def __init__(self, places: Sequence[Place], backends: OpenBackends, services: Services) -> None:
        self._places = places
        self._backends = backends
        self._services = services
        self._specs: dict[int, JobSpec] = {}
        self._found_unavailable: dict[int, PlaceUnavailableError] = {}

    async def check(self, number: int, seed: str, log: Logger, **ref_fields: Any) -> CheckedJob:
        place = self._places[number]
        spec = await self._spec(number)
        backend = await self._backends.open(place.conn_id)
        spec = await with_initial_size(backend, spec, log)
        ref = await actions.check_and_make_ref(backend, spec, seed, log, conn_id=place.conn_id, **ref_fields)
        return CheckedJob(backend, spec, ref, await actions.address_of(backend, log))

    async def check_all(self, seed: str, **ref_fields: Any) -> list[CheckedJob]:
        """Refuse the job if any place could never run it. One that does not answer is checked as in a dry run."""
        checked, problems = [], []
        for number, place in enumerate(self._places):
            try:
                with naming_entry(number, place.conn_id):
                    checked.append(await self._check_thoroughly(number, seed, ref_fields))
            except InvalidJobError as error:
                problems.append(str(error).replace("\n", "\n  "))
        if len(problems) == 1:
            raise InvalidJobError(problems[0])
        refuse("The task", problems)
        return checked

    async def records(self) -> list[PlaceRecord]:
        records = []
        for number, place in enumerate(self._places):
            with naming_entry(number, place.conn_id):
                records.append(PlaceRecord(conn_id=place.conn_id, resumes_from=resumes_from(await self._spec(number))))
        return records

    async def probe(self, number: int, ref: JobRef, log: Logger, *, counts_quota: bool = True) -> CheckedJob:
        """Make the job of ``ref`` ready for a place, or raise ``PlaceUnavailableError``."""
        if error := self._found_unavailable.pop(number, None):
            raise error
        conn_id, kept = self._places[number].conn_id, {name: getattr(ref, name) for name in ref.SAME_EVERYWHERE}
        with naming_entry(number, conn_id):
            backend = await self._backends.open(conn_id, existed=True)
            async with self._answering_soon(number):
                job = await self.check(number, ref.name, log, **kept)
                await self._check_stores(job)
                if counts_quota and isinstance(backend, HasQuota) and (lack := await backend.lacking_quota(job.spec)):
                    raise PlaceUnavailableError(f"it has no quota for the job. {lack}")
        self._found_unavailable.clear()  # By the time that the job leaves this place, that is old news.
        return job

    async def _spec(self, number: int) -> JobSpec:
        if number not in self._specs:
            self._specs[number] = await self._places[number].make_spec()
        return self._specs[number]

    async def _check_thoroughly(self, number: int, seed: str, ref_fields: dict[str, Any]) -> CheckedJob:
        spec, conn_id, log = await self._spec(number), self._places[number].conn_id, SilentLogger()
        backend = await self._backends.open(conn_id)
        await self._services.resolve_secrets(spec.options.secret_envs)
        try:
            async with self._answering_soon(number):
                job = await self.check(number, seed, log, **ref_fields)
                await self._check_stores(job)
        except PlaceUnavailableError as error:
            self._found_unavailable[number] = error
            spec = with_fewest_workers(backend, spec, log)
            ref = await actions.check_and_make_ref(
                backend, spec, seed, log, offline=True, conn_id=conn_id, **ref_fields
            )
            job = CheckedJob(backend, spec, ref, None)
        await actions.render_dry_run(backend, job.ref, job.spec, self._services)
        return job

    async def _check_stores(self, job: CheckedJob) -> None:
        # A place's own object store may be down with it, and after the submit has begun it is too late to pass it over.
        await stores.with_stores(Submission(job.ref, job.spec, job.ref.name), job.backend, self._services)

    @contextlib.asynccontextmanager
    async def _answering_soon(self, number: int) -> AsyncIterator[None]:
        try:
            with retry.retry_limit(min(retry.BRIEF_RETRY_SECONDS, self._places[number].failover_after or math.inf)):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    yield
        except TimeoutError:
            raise PlaceUnavailableError(f"it did not answer within {_ANSWER_SECONDS} s.") from None
        except BackendError as error:
            raise PlaceUnavailableError(f"it cannot be reached or used. {error}") from None
