"""A cancel that races with the job's task. Such races are too rare for the short runs of the model."""

import asyncio
from types import SimpleNamespace

from airflow_provider_distjob.lifecycle import generations
from airflow_provider_distjob.lifecycle.services import Whereabouts
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.spec.status import BackendStatus, JobState
from tests.support.services import SERVICES

FIRST = JobRef(name="job", backend="kubernetes", conn_id="first", nonce="00", location={}, may_move=True)
MOVED = FIRST.model_copy(update={"conn_id": "second", "generation": 1})


def test_a_job_that_is_sent_again_and_withdrawn_between_two_looks_is_stopped_at_its_next_place(monkeypatch):
    monkeypatch.setattr(generations, "RESUBMIT_POLL_SECONDS", 0)
    live = {FIRST.submission, MOVED.submission}
    # The first answer is out of date by the time the backend is asked.
    answers = [Whereabouts(FIRST, True), Whereabouts(FIRST, True, is_leaving=True), Whereabouts(MOVED, True)]

    class Backend:
        """A stopped job is deleted, so it is missing for a cancel and a withdrawal alike."""

        async def status(self, ref):
            return BackendStatus(state=JobState.QUEUED if ref.submission in live else JobState.MISSING)

        async def cancel(self, ref, stop):
            live.discard(ref.submission)

    async def create_backend(*_):
        return Backend()

    async def whereabouts(ref):
        return answers.pop(0) if len(answers) > 1 else answers[0]

    monkeypatch.setattr(generations.OpenBackends, "of", create_backend)
    asyncio.run(generations.cancel(FIRST, "by hand", SimpleNamespace(log=SERVICES.log, whereabouts=whereabouts)))
    assert live == set()
