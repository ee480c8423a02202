import pytest

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobFailedError
from tests.support.sites import assert_nothing_left


def add_up(fail_on=None):
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize()
    print("I am", jax.process_index(), "of", jax.process_count(), "and rank", runtime.rank())
    total = multihost_utils.process_allgather(jax.numpy.array(10 ** jax.process_index())).sum()
    if runtime.rank() == fail_on:
        raise ValueError("loss is NaN")
    multihost_utils.sync_global_devices("done")
    return total


@pytest.mark.parametrize("site", ["local", "kubernetes", "ray"], indirect=True)
@pytest.mark.ci_sites("local", "kubernetes")
def test_two_processes_find_each_other_with_no_arguments(site, run, python_of):
    site.task(framework="jax", python_callable=add_up, num_nodes=2, python=python_of("jax"))
    outcome = run()
    assert outcome.value() == 11
    for rank in range(2):
        assert f"I am {rank} of 2 and rank {rank}" in outcome.printed(f"rank {rank}")
    assert_nothing_left(site)


def test_the_rank_that_raised_is_blamed_among_several_on_a_node(local_site, run, python_of):
    shape = {"num_nodes": 2, "processes_per_node": 2}
    local_site.task(framework="jax", python_callable=add_up, op_args=[3], python=python_of("jax"), **shape)
    head, cause, *_ = run().failure(JobFailedError).splitlines()
    assert ("rank 3 (worker-1) failed first" in head, cause) == (True, "  ValueError: loss is NaN")
    assert_nothing_left(local_site)
