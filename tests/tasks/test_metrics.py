import contextlib
import socket

from airflow.sdk._shared.observability.metrics import stats
from airflow.sdk._shared.observability.metrics.statsd_logger import SafeStatsdLogger
from statsd import StatsClient

from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.operators import ElasticScaleOperator
from tests.support.resizing import Elastic
from tests.support.services import SERVICES


def test_times_resizes_and_preemptions_reach_statsd(local_site, run, monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(0.2)
        monkeypatch.setattr(stats, "_get_backend", lambda: SafeStatsdLogger(StatsClient(*server.getsockname())))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        local_site.task(command="sleep 1", gpu_count=4, processes_per_node=1)
        ElasticScaleOperator(task_id="grow", job=Elastic(local_site).submit().ref, by=1)
        run().value()
        SERVICES.record_ending(TaskKey(dag_id="d", task_id="t", run_id="r"), {"state": "preempted"})
        sent = []
        with contextlib.suppress(TimeoutError):
            while True:
                sent.append(server.recv(1000).decode())
    own = dict(line.removeprefix("distjob.").split(":") for line in sent if line.startswith("distjob."))
    phases = {f"time.{phase}" for phase in ("queued", "starting", "running", "paused", "stopping")}
    assert own.keys() == {"queue_time", "run_time", "resizes", "preemptions", "gpu_seconds", *phases}
    assert (float(own["time.running"].removesuffix("|ms")) >= 900, int(own["gpu_seconds"][:-2]) >= 4) == (True, True)
    assert (float(own["run_time"].removesuffix("|ms")) >= 1000, own["resizes"]) == (True, "1|c")
