"""Which of several failures is named as the cause."""

import functools
import itertools

import pytest

from airflow_provider_distjob.lifecycle.watch.blame import Incident, failure_message, with_incident
from airflow_provider_distjob.spec.status import BackendStatus, JobState

GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544] Connection closed by peer [10.0.0.2]:1"


def raised(rank, time, summary, **more):
    return Incident(replica=f"worker-{rank // 2}", rank=rank, time=time, summary=summary, raised=True, **more)


def causes(*incidents):
    """The cause, for each order in which the messages can arrive."""
    return {functools.reduce(with_incident, order, [])[0] for order in itertools.permutations(incidents)}


@pytest.mark.parametrize(
    "summary",
    [
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "requests.exceptions.ConnectionError: ('Connection aborted.', ConnectionResetError(104, 'Connection reset by peer'))",  # noqa: E501
        "psycopg.OperationalError: could not receive data from server: Connection reset by peer",
        "tensorflow.python.framework.errors_impl.UnavailableError: Error executing an HTTP request: code 503",
        "storage.ServiceUnavailableError: try again",
    ],
)
def test_a_connection_of_the_users_own_is_a_cause_like_any_other(summary):
    own = raised(3, 1, summary)
    assert causes(own, raised(0, 2, "OSError: cannot save"), raised(1, 0.5, GLOO)) == {own}


@pytest.mark.parametrize(
    "summary",
    [
        GLOO,
        "RuntimeError: Connection reset by peer",
        "torch.distributed.DistNetworkError: Connection reset by peer",
        "torch.distributed.DistBackendError: NCCL error: ncclRemoteError: A call failed",
        "tensorflow.python.framework.errors_impl.UnavailableError: Socket closed\nGRPC error from /job:ps/task:0",
    ],
)
def test_a_lost_peer_is_a_consequence_even_if_its_clock_is_ahead(summary):
    cause = raised(3, 2, "ValueError: loss is NaN")
    assert causes(raised(0, 1, summary), cause) == {cause}


def test_a_program_that_started_a_launcher_does_not_take_the_blame_from_its_rank():
    killed = Incident(replica="worker-0", rank=0, time=1, exit_code=-9, launched=True)
    assert causes(killed, raised(0, 2, "CalledProcessError: torchrun"), raised(2, 1.5, GLOO, launched=True)) == {killed}


def test_an_exception_that_its_command_outlived_is_the_cause_only_of_lost_peers():
    hidden, other = raised(0, 1, "ImportError: apex", exit_code=0), raised(2, 9, "ValueError: loss is NaN")
    assert (causes(hidden, other), causes(hidden, raised(2, 0.5, GLOO))) == ({other}, {hidden})


def test_a_killed_ranks_output_is_set_apart_from_the_hint():
    killed = Incident.of_exit("worker-0", 0, 1, -9, ["step 3"])
    message = failure_message("fit", BackendStatus(state=JobState.FAILED), killed, set())
    assert message.endswith("when memory runs out.\n  Its last output:\n  step 3")
