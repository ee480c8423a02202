"""A person's cancel holds although it comes between a preemption and the next submit."""

from datetime import timedelta

import pytest

from airflow_provider_distjob.backends.local.backend import LocalBackend
from airflow_provider_distjob.exceptions import JobCancelledError
from airflow_provider_distjob.operators import DistributedTrainingOperator
from airflow_provider_distjob.spec import JobState
from tests.support.cluster import evict
from tests.support.sites import assert_nothing_left, when_running


def preemptible(site):
    """Gives the options of a job, and how to preempt it."""
    if site.connection["conn_type"] == "kubernetes":
        return {}, lambda name: evict(site, name)
    if site.connection["conn_type"] == "distjob_ray":
        node = site.add_node(num_cpus=1, labels={"pool": "lost"})
        return {"node_selectors": {"pool": "lost"}}, lambda _: site.lose_node(node)
    return {}, lambda name: setattr(site.service.runs[name], "preempted", True)


@pytest.mark.parametrize("site", ["kubernetes", "ray", "azure"], indirect=True)
def test_a_cancel_after_a_preemption_forbids_the_next_submit(site, run, monkeypatch):
    resume, answers = DistributedTrainingOperator.execute_complete, []

    def cancel_and_resume(task, context, event):
        if not answers:
            answers.append(site.hook.cancel(event["job"]["name"], "not wanted").state)
        return resume(task, context, event)

    monkeypatch.setattr(DistributedTrainingOperator, "execute_complete", cancel_and_resume)
    options, preempt = preemptible(site)
    site.task(job=options, command="sleep 600", deferrable=True, execution_timeout=timedelta(seconds=100))
    when_running(site, preempt)
    outcome = run()
    assert "was cancelled outside Airflow after a preemption: not wanted" in outcome.failure(JobCancelledError)
    assert (answers, outcome.logged("Submitting it again")) == ([JobState.CANCELLED], [])
    assert_nothing_left(site)


def test_the_cost_of_status_and_cancel_does_not_grow_with_max_preemptions(local_site, monkeypatch):
    status, asked = LocalBackend.status, set()

    async def counting(backend, ref):
        asked.add(ref.generation)
        return await status(backend, ref)

    monkeypatch.setattr(LocalBackend, "status", counting)
    ref = {**local_site.hook.submit(local_site.described(command="sleep 600")).to_dict(), "max_generation": 1000}
    assert not local_site.hook.status(ref).state.is_finished
    assert local_site.hook.cancel(ref).state is local_site.hook.status(ref).state is JobState.CANCELLED
    assert asked == {0, 1}


def test_who_stopped_a_job_is_not_read_from_the_words_of_its_reason(local_site):
    ref = local_site.hook.submit(local_site.described(command="sleep 600"))
    local_site.hook.cancel(ref, "its task is not wanted")
    with pytest.raises(JobCancelledError, match="was cancelled outside Airflow"):
        local_site.hook.wait(ref)
