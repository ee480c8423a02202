import pytest

from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec import JobRef


def jax_processes(host="leader", **options):
    spec = resolve({"kind": "JAX", "command": "train", "worker_count": 2, **options})
    plan = Submission(JobRef(name="a", backend="b", nonce="0"), spec, "key").plan("python", "")
    return plan.with_addresses(lambda _: (host, 1)).processes(plan.replica("worker-1"))


@pytest.mark.parametrize(
    ("options", "devices_by_rank"),
    [
        ({"gpu_count": 2}, {2: None, 3: None}),
        ({"gpu_count": 4, "processes_per_node": 2}, {2: "0,1", 3: "2,3"}),
        ({"gpu_count": 4, "processes_per_node": 1}, {1: "0,1,2,3"}),
    ],
)
def test_jax_leaves_no_gpu_of_a_node_unused(options, devices_by_rank):
    assert {one.rank: one.env.get("JAX_LOCAL_DEVICE_IDS") for one in jax_processes(**options)} == devices_by_rank


def test_jax_refuses_gpus_that_cannot_be_shared_out():
    with pytest.raises(InvalidJobError, match=r"processes_per_node is 3, .* divides gpu_count"):
        jax_processes(gpu_count=4, processes_per_node=3)


@pytest.mark.parametrize(
    ("host", "address", "bound"),
    [("127.0.0.1", "127.0.0.1:1", "127.0.0.1:1"), ("leader", "leader:1", None), ("fd00::1", "[fd00::1]:1", None)],
)
def test_the_address_of_jaxs_coordinator(host, address, bound):
    env = jax_processes(host)[0].env
    assert (env["JAX_COORDINATOR_ADDRESS"], env.get("JAX_COORDINATOR_BIND_ADDRESS")) == (address, bound)
