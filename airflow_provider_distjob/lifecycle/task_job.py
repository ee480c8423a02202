"""One task instance's job, across deferrals, retries and clears."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import pendulum
from airflow.sdk import NEVER_EXPIRE  # type: ignore[attr-defined]

from airflow_provider_distjob.backends.base import Backend, OutOfReachError, Submission
from airflow_provider_distjob.exceptions import BackendError, JobFailedError, JobTimeoutError
from airflow_provider_distjob.lifecycle import actions, airflow_side, metrics
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.connections import despite_an_outage, open_backend, open_backend_of
from airflow_provider_distjob.lifecycle.follow import fetch_result, follow, take_over
from airflow_provider_distjob.lifecycle.journal import start_journal
from airflow_provider_distjob.lifecycle.judge import BY_AIRFLOW
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.patience import patiently
from airflow_provider_distjob.lifecycle.secrets import resolve_secrets
from airflow_provider_distjob.lifecycle.sizing import sized, sized_as_before
from airflow_provider_distjob.lifecycle.verdict import SUMMARY_VERSION, Assignment, Verdict
from airflow_provider_distjob.spec.base import Moment, Stored
from airflow_provider_distjob.spec.job import JobSpec, Limits
from airflow_provider_distjob.spec.ref import JobRef, Owner
from airflow_provider_distjob.spec.size import Size
from airflow_provider_distjob.spec.status import JobState

STATE_KEY = "distjob"
_MOST_KEPT_BYTES = 32 * 1024


class Record(Stored):
    """Kept in the task state store, which outlasts retries and clears. It is saved before each submit."""

    described_as: ClassVar[str] = "task state"

    ref: JobRef
    try_id: str
    max_tries: int
    """Only a clear changes this, to the tries so far plus the task's retries."""
    address: str | None = None
    """Where its connection pointed when it was submitted."""
    jobs_named: int = 1
    checkpoint_key: str
    checkpoint_dir: str | None = None
    """Known once the submit has been answered."""
    deadline: Moment | None = None
    workers: int | None = None
    size: Size | None = None
    """With what this generation was submitted."""
    outcome: JobState | None = None
    success: dict[str, Any] | None = None
    """A small result and its summary, for a retry that comes after the backend has let go of the job."""


@dataclass(frozen=True)
class Request:
    """What a task asks for."""

    task: TaskKey
    try_id: str
    max_tries: int
    started_at: pendulum.DateTime
    store: Any
    make_spec: Callable[[], JobSpec]
    """Called only when there is something to submit: a running job is adopted whatever the DAG says by now."""
    conn_id: str | None = None
    limits: Limits = Limits.model_construct()  # noqa: RUF009
    log_ranks: tuple[int, ...] | None = None
    max_preemptions: int = 3
    wait: bool = True
    defer: bool = False
    has_all_retries: bool = False
    """As the first try after a clear has."""


@dataclass(frozen=True)
class Done:
    value: Any


class TaskJob:
    def __init__(self, request: Request, log: Logger) -> None:
        self.record: Record | None = None
        self.links: dict[str, str] = {}
        self._request = request
        self._log = log

    async def advance(self, verdict: Verdict | None = None) -> Done | Assignment:
        """Go as far as this stretch on a worker can: to the task's value, or to what a trigger should watch."""
        request = self._request
        saved = await airflow_side.call(request.store.get, STATE_KEY)
        self.record = Record.from_dict(saved) if saved else None
        if self.record and self.record.success and not verdict and self._is_retry_of(self.record):
            return Done(await self._repeat_success(self.record, self.record.success))
        record = self.record if verdict and self.record else await self._attach_or_submit(self.record)
        if not request.wait:
            await self._look_for_links(record.ref)
            return Done(record.ref.to_dict())
        if verdict is None:
            await start_journal(request.task)
        while True:
            if verdict is None and request.defer:
                return self._assignment(record)
            if verdict is None:
                verdict = await follow(self._assignment(record), self._log)
            elif verdict.out_of_reach:
                verdict = await take_over(self._assignment(record), verdict, self._log)
            if verdict.out_of_reach:
                raise BackendError(verdict.message)
            if verdict.state is JobState.MISSING:
                async with open_backend_of(record.ref) as backend:
                    await self._refuse_if_elsewhere(backend, record)
            metrics.record_ending(request.task, verdict.summary)
            if verdict.state is not JobState.PREEMPTED or record.ref.generation >= record.ref.max_generation:
                return Done(await self._conclude(record, verdict))
            record, verdict = await self._resubmit(record, verdict), None

    async def _look_for_links(self, ref: JobRef) -> None:
        with contextlib.suppress(BackendError):
            async with open_backend_of(ref) as backend:
                self.links = (await backend.status(ref)).links

    def _is_retry_of(self, previous: Record) -> bool:
        return previous.try_id != self._request.try_id and not self._was_cleared_since(previous)

    def _was_cleared_since(self, previous: Record) -> bool:
        request = self._request
        # With its retries lowered as well, a clear can leave max_tries as it was. No live job is stopped on that guess.
        seems_so = request.has_all_retries and previous.outcome is JobState.SUCCEEDED
        return seems_so or previous.max_tries != request.max_tries

    async def _repeat_success(self, record: Record, success: dict[str, Any]) -> Any:
        self._log.info("%s, which an earlier try submitted, has succeeded.", record.ref.submission)
        await self._save(record.model_copy(update={"try_id": self._request.try_id}))
        await airflow_side.push(self._request.task, airflow_side.JOB_REF, record.ref.to_dict())
        await self._wrap_up(record, success["summary"])
        return success["result"]

    def _assignment(self, record: Record) -> Assignment:
        request = self._request
        return Assignment(
            job=record.ref,
            task=request.task,
            try_id=request.try_id,
            owns_job=True,
            limits=request.limits,
            deadline=record.deadline,
            log_ranks=request.log_ranks,
        )

    async def _attach_or_submit(self, previous: Record | None) -> Record:
        request = self._request
        if previous is None:
            return await self._start(None)
        # `airflow tasks test` can run one try twice.
        run_again = previous.try_id == request.try_id and (previous.outcome is not None or previous.ref.detached)
        if run_again or self._was_cleared_since(previous):
            outcome = previous.outcome or await self._stop_after_clear(previous.ref)
            # Nobody recorded how a detached job ended. Resuming a finished one would pass its result off as new.
            may_have_succeeded = previous.ref.detached and outcome is JobState.MISSING
            return await self._start(previous, fresh_checkpoints=outcome is JobState.SUCCEEDED or may_have_succeeded)
        if previous.outcome in (None, JobState.SUCCEEDED) and (adopted := await self._adopt(previous)):
            return adopted
        return await self._start(previous)

    async def _stop_after_clear(self, ref: JobRef) -> JobState | None:
        try:
            async with open_backend_of(ref) as backend:
                self._log.info("The task was cleared, so %s ends before a new job starts.", ref.submission)
                status = await actions.stop_and_wait(backend, ref, f"{BY_AIRFLOW}was cleared", self._log)
                await self._release(backend, ref)
                return status.state
        except OutOfReachError as error:
            # A clear is a person's decision, and the only way on once the old host or connection is gone for good.
            self._log.warning("%s cannot be stopped from here; if it still runs, stop it. %s", ref.submission, error)
            return None

    async def _adopt(self, previous: Record) -> Record | None:
        """Take over the job of an earlier try, unless it has failed."""
        ref, log = previous.ref, self._log
        async with open_backend_of(ref) as backend:
            try:
                status = await patiently(lambda: backend.status(ref), log, f"see {ref.submission}")
            except OutOfReachError as error:
                raise BackendError(f"{error} To start anew here, stop it there and clear this task.") from None
            if status.state is JobState.MISSING:
                await self._refuse_if_elsewhere(backend, previous)
            record = previous.model_copy(update={"try_id": self._request.try_id, "outcome": None})
            was_cut_short = previous.checkpoint_dir is None and status.state in (
                JobState.MISSING,
                JobState.QUEUED,
                JobState.STARTING,
            )
            if was_cut_short and ref.conn_id == self._request.conn_id:
                return await self._submit(backend, record, await self._spec_again(record))
            if status.state in (JobState.QUEUED, JobState.STARTING, JobState.RUNNING, JobState.SUCCEEDED):
                log.info("Reattaching to %s, which an earlier try submitted (%s).", ref.submission, status.state.value)
                await self._save(record)
                await airflow_side.push(self._request.task, airflow_side.JOB_REF, ref.to_dict())
                return record
            status = await actions.stop_and_wait(backend, ref, f"{BY_AIRFLOW}was retried", log)
            log.info("Replacing %s, which an earlier try submitted (%s).", ref.submission, status.state.value)
            await self._release(backend, ref)
        return None

    async def _refuse_if_elsewhere(self, backend: Backend, record: Record) -> None:
        """That another cluster has no such job does not say that it has ended."""
        now = await patiently(backend.address, self._log, "read the connection")
        if record.address not in (None, now):
            raise BackendError(
                f"{record.ref.submission} was submitted to {record.address}, and the connection {record.ref.conn_id} "
                f"now points to {now}, which has no such job. Point it back; or stop the job there and clear this task."
            )

    async def _start(self, previous: Record | None, *, fresh_checkpoints: bool = False) -> Record:
        request = self._request
        spec = await airflow_side.call(request.make_spec)
        jobs_named = previous.jobs_named + 1 if previous else 1
        seed = f"{request.try_id} {jobs_named}"
        kept_key = previous.checkpoint_key if previous and not fresh_checkpoints else None
        allowed = request.limits.execution_timeout if request.wait else None
        async with open_backend(request.conn_id) as backend:
            spec = await sized(backend, spec, self._log)
            ref = await actions.new_ref(
                backend,
                spec,
                seed,
                self._log,
                conn_id=request.conn_id,
                owner=Owner(**request.task.to_dict(), try_id=request.try_id, max_tries=request.max_tries),
                detached=not request.wait,
                max_generation=request.max_preemptions if request.wait else 0,
            )
            unenforced = [name for name, seconds in request.limits if seconds and name not in backend.enforces]
            if unenforced and not request.wait:
                self._log.warning("No effect here with wait_for_completion=False: %s.", ", ".join(unenforced))
            record = Record(
                ref=ref,
                try_id=request.try_id,
                max_tries=request.max_tries,
                address=await patiently(backend.address, self._log, "read the connection"),
                jobs_named=jobs_named,
                workers=spec.workers,
                size=spec.size,
                checkpoint_key=kept_key or actions.checkpoint_key(request.task, seed),
                deadline=request.started_at + pendulum.duration(seconds=allowed) if allowed else None,
            )
            return await self._submit(backend, record, spec)

    async def _resubmit(self, record: Record, verdict: Verdict) -> Record:
        ref = record.ref.next_generation()
        self._log.warning("%s Submitting it again (%d of %d).", verdict.message, ref.generation, ref.max_generation)
        async with open_backend_of(ref) as backend:
            old, size = record.ref, verdict.size.after_preemption() if verdict.size else record.size
            record = record.model_copy(update={"ref": ref, "checkpoint_dir": None, "size": size})
            spec = await self._spec_again(record)
            await self._release(backend, old)
            return await self._submit(backend, record, spec)

    async def _spec_again(self, record: Record) -> JobSpec:
        return sized_as_before(await airflow_side.call(self._request.make_spec), record.workers, record.size)

    async def _submit(self, backend: Backend, record: Record, spec: JobSpec) -> Record:
        task = self._request.task
        time_left = max(1, (record.deadline - pendulum.now()).total_seconds()) if record.deadline else None
        look_up = functools.partial(airflow_side.call, resolve_secrets, spec.options.secret_envs)
        submission = Submission(
            record.ref,
            spec.model_copy(update={"limits": spec.limits.model_copy(update={"execution_timeout": time_left})}),
            record.checkpoint_key,
            secrets=await (despite_an_outage(look_up) if record.ref.generation else look_up()),
        )
        await self._save(record)
        checkpoint_dir = await patiently(lambda: backend.submit(submission), self._log, "submit the job")
        record = await self._save(record.model_copy(update={"checkpoint_dir": checkpoint_dir}))
        await airflow_side.push(task, airflow_side.JOB_REF, record.ref.to_dict())
        shape = ", ".join(f"{role.replicas} x {role.name} with {role.processes} process(es)" for role in spec.roles)
        shape = shape or f"a {spec.options.manifest['kind']} as written"
        self._log.info(
            "Submitted %s (%s): %s. Checkpoints: %s", record.ref.submission, backend.name, shape, checkpoint_dir
        )
        return record

    async def _conclude(self, record: Record, verdict: Verdict) -> Any:
        if verdict.state is None:
            raise JobTimeoutError(
                f"The task reached its execution_timeout while the backend did not answer. {verdict.message} "
                "The backend has the same limit, and ends the job itself."
            )
        if verdict.state is JobState.PREEMPTED:
            budget = f" That is one more than max_preemptions ({record.ref.max_generation}) allows."
            verdict = verdict.model_copy(update={"message": verdict.message + budget})
        try:
            result = (
                await fetch_result(verdict, self._log, self._request.task)
                if verdict.state is JobState.SUCCEEDED
                else None
            )
        except JobFailedError as error:
            result, verdict = None, verdict.model_copy(update={"state": JobState.FAILED, "message": str(error)})
        summary = {
            "version": SUMMARY_VERSION,
            **verdict.summary,
            "state": str(verdict.state),
            "message": verdict.message,
            "checkpoint_dir": record.checkpoint_dir,
        }
        success = {"result": result, "summary": summary}
        is_kept = verdict.state is JobState.SUCCEEDED and len(json.dumps(success)) <= _MOST_KEPT_BYTES
        await self._save(record.model_copy(update={"outcome": verdict.state, "success": success if is_kept else None}))
        await self._wrap_up(record, summary)
        if verdict.state is not JobState.SUCCEEDED:
            raise verdict.error()
        self._log.info("%s", verdict.message)
        return result

    async def _wrap_up(self, record: Record, summary: dict[str, Any]) -> None:
        self.links = summary.get("links", {})
        await airflow_side.push(self._request.task, airflow_side.JOB_SUMMARY, summary)
        with contextlib.suppress(OutOfReachError):
            async with open_backend_of(record.ref) as backend:
                await self._release(backend, record.ref)

    async def _release(self, backend: Backend, ref: JobRef) -> None:
        try:
            await backend.release(ref)
        except BackendError as error:
            self._log.warning("%s could not be cleaned up, and is left to expire. %s", ref.submission, error)

    async def _save(self, record: Record) -> Record:
        await airflow_side.call(self._request.store.set, STATE_KEY, record.to_dict(), retention=NEVER_EXPIRE)
        self.record = record
        return record
