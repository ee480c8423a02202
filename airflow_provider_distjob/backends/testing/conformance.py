"""Tests of the promises in ``backends.api``. They run real jobs, which need only a POSIX shell."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import pytest

from airflow_provider_distjob.backends.api import Backend, LogChunk, Request, Stop, Submission
from airflow_provider_distjob.backends.registry import create_backend
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.runtime.protocol.messages import Decoder
from airflow_provider_distjob.spec import JobRef, JobState, JobStatus
from airflow_provider_distjob.spec.ref import job_name

_TIMEOUT_SECONDS = 300


@dataclasses.dataclass
class _Jobs:
    """Makes every call on a new backend object, since a job must not depend on the process that submitted it."""

    connection: Mapping[str, Any]
    options: Mapping[str, Any]
    submitted: list[JobRef] = dataclasses.field(default_factory=list)

    def backend(self) -> Backend:
        return create_backend("conformance", self.connection["conn_type"], self.connection)

    def call(self, action: Callable[[Backend], Awaitable[Any]]) -> Any:
        async def run() -> Any:
            async with asyncio.timeout(_TIMEOUT_SECONDS), contextlib.aclosing(self.backend()) as backend:
                return await action(backend)

        return asyncio.run(run())

    def render(self, command: str, secret_values: Mapping[str, str] = {}, **options: Any) -> Request:
        spec = resolve({**self.options, "command": command, **options}, grace_period=5)

        async def render(backend: Backend) -> Any:
            name, location = job_name("conformance", secrets.token_hex()), (await backend.check(spec)).location
            ref = JobRef(name=name, backend=backend.name, nonce=secrets.token_hex(6), location=location)
            return await backend.render(Submission(ref, spec, name, secret_values))

        request: Request = self.call(render)
        return request

    def submit(self, request: Request) -> JobRef:
        self.submitted.append(request.submission.ref)
        self.call(lambda backend: backend.submit(request))
        return request.submission.ref

    def wait(self, ref: JobRef, *, or_until: JobState | None = None) -> JobStatus:
        async def watch(backend: Backend) -> JobStatus | None:
            async with contextlib.aclosing(backend.watch(ref)) as statuses:
                return await anext(one async for one in statuses if one.state.is_finished or one.state is or_until)

        status: JobStatus = self.call(watch)
        return status

    def log(self, ref: JobRef, replica: str, cursor: str | None = None) -> list[tuple[list[str], str | None]]:
        """The text of each chunk that has lines, with its cursor."""

        async def read(backend: Backend) -> list[LogChunk]:
            return [chunk async for chunk in backend.logs(ref, replica, cursor) if chunk.lines]

        parse = Decoder(ref.nonce).parse
        return [([text.decode() for _, text, _ in map(parse, lines) if text], end) for lines, end in self.call(read)]

    def lines(self, ref: JobRef, replica: str = "worker-0", cursor: str | None = None) -> list[str]:
        return [line for lines, _ in self.log(ref, replica, cursor) for line in lines]

    def cancel(self, ref: JobRef, stop: Stop) -> None:
        self.call(lambda backend: backend.cancel(ref, stop))


class BackendConformance:
    """Subclass it under a name that starts with ``Test``, and define the fixture ``connection``.

    That fixture gives a dict of ``conn_type``, the connection's other fields and its extras. Override ``job_options``
    too if every job on the backend needs some, such as an image.
    """

    @pytest.fixture
    def job_options(self) -> Mapping[str, Any]:
        return {}

    @pytest.fixture
    def jobs(self, connection: Mapping[str, Any], job_options: Mapping[str, Any]) -> Iterator[_Jobs]:
        yield (jobs := _Jobs(connection, job_options))
        for ref in jobs.submitted:
            jobs.cancel(ref, Stop(reason="its test has ended"))

    def test_rendering_starts_nothing_and_gives_plain_data(self, jobs: _Jobs) -> None:
        request = jobs.render("echo marker")
        assert "echo marker" in json.dumps(request.documents)
        assert jobs.call(lambda backend: backend.status(request.submission.ref)).state is JobState.MISSING

    def test_every_node_gets_its_rank_its_variables_and_its_secrets(self, jobs: _Jobs) -> None:
        text = """$(id) `id` $$ "it's" \\"""
        command = 'printf "%s\\n" "$RANK/$WORLD_SIZE" "$TEXT" "${#TOKEN}"'
        variables = {"envs": {"TEXT": text}, "secret_envs": {"TOKEN": "variable:token"}}
        ref = jobs.submit(jobs.render(command, {"TOKEN": "a secret"}, worker_count=2, **variables))
        status = jobs.wait(ref)
        assert status.state is JobState.SUCCEEDED
        assert [(one.name, one.ranks) for one in status.replicas] == [("worker-0", (0,)), ("worker-1", (1,))]
        assert [jobs.lines(ref, one.name) for one in status.replicas] == [["0/2", text, "8"], ["1/2", text, "8"]]

    def test_a_repeated_submit_starts_no_second_job(self, jobs: _Jobs) -> None:
        request = jobs.render("echo started $$")
        ref = jobs.submit(request)
        jobs.submit(request)
        jobs.wait(ref)
        first_run = jobs.lines(ref)
        jobs.submit(request)
        assert (jobs.wait(ref).state, len(first_run), jobs.lines(ref)) == (JobState.SUCCEEDED, 1, first_run)
        assert ref in jobs.call(lambda backend: backend.list_jobs(ref.name, ref.location))

    def test_a_log_continues_from_a_cursor_and_has_a_tail(self, jobs: _Jobs) -> None:
        ref = jobs.submit(jobs.render("i=0; while [ $i -lt 500 ]; do echo $i; i=$((i + 1)); done"))
        jobs.wait(ref)
        first, cursor = jobs.log(ref, "worker-0")[0]
        assert first + jobs.lines(ref, cursor=cursor) == [str(number) for number in range(500)]
        assert any(b"499" in line for line in jobs.call(lambda backend: backend.tail(ref, "worker-0")))

    def test_one_failed_node_ends_the_job(self, jobs: _Jobs) -> None:
        ref = jobs.submit(jobs.render('[ "$RANK" = 0 ] && sleep 600; exit 3', worker_count=2))
        status = jobs.wait(ref)
        assert status.state is JobState.FAILED
        assert status.replicas[1].exit_code == 3 or not jobs.backend().reports_exits

    def test_the_first_cancel_decides_how_the_job_ends(self, jobs: _Jobs) -> None:
        ref = jobs.submit(jobs.render("sleep 600"))
        assert jobs.wait(ref, or_until=JobState.RUNNING).state is JobState.RUNNING
        jobs.cancel(ref, Stop(ending=JobState.TIMED_OUT, reason="first", limit="run_timeout"))
        jobs.cancel(ref, Stop(reason="second"))
        status = jobs.wait(ref)
        assert (status.state, status.reason, status.limit) == (JobState.TIMED_OUT, "first", "run_timeout")

    def test_a_cancel_leaves_a_finished_job_as_it_is(self, jobs: _Jobs) -> None:
        ref = jobs.submit(jobs.render("true"))
        jobs.wait(ref)
        jobs.cancel(ref, Stop())
        assert jobs.call(lambda backend: backend.status(ref)).state is JobState.SUCCEEDED
