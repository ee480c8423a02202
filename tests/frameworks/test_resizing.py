"""Horovod's elastic mode needs Gloo, which the build that installs here lacks. A launcher follows the hosts instead."""

import pytest

from airflow_provider_distjob.builders import ScaleInETJobBuilder, ScaleOutETJobBuilder
from airflow_provider_distjob.exceptions import ScaleError
from airflow_provider_distjob.operators import ElasticScaleOperator
from tests.support.resizing import Elastic, resize
from tests.support.sites import FRAMEWORKS
from tests.support.waiting import eventually

FOLLOWS_THE_HOSTS = """#!/bin/sh
while [ "$1" != --host-discovery-script ]; do shift; done
until [ -e $BOARD/finish ]; do
  hosts=$("$2" | paste -sd,)
  if [ "$hosts" != "$last" ]; then
    slots=$("$2" | awk -F: '{ sum += $2 } END { print sum }')
    mpirun -hosts "$hosts" -np $slots echo rank | wc -l >>$BOARD/starts || exit
    last=$hosts
  fi
  sleep 0.2
done
"""
FAILS_ONCE = """echo "$1 $NOTE" >>$BOARD/told; [ $(wc -l <$BOARD/told) -gt 1 ] || { echo not yet; exit 3; }"""
PATH = f"{FRAMEWORKS}/horovod/bin:{FRAMEWORKS}/tools/bin:/usr/bin:/bin"


def launched(site, **options):
    job = Elastic(site, command="true", **options)
    inside = job.options["envs"]["BOARD"]
    job.options["envs"]["PATH"] = f"{inside}:{PATH}"
    (job.board / "horovodrun").write_text(FOLLOWS_THE_HOSTS)
    (job.board / "horovodrun").chmod(0o755)
    (job.board / "tell.sh").write_text(FAILS_ONCE)
    job.submit()
    eventually(job.starts, "its ranks have run")
    return job, f"{inside}/tell.sh"


@pytest.mark.ci_sites("local")
@pytest.mark.usefixtures("python_of")
def test_requests_reach_the_launcher_with_their_script_envs_and_retry(site, run):
    job, script = launched(site, kind="et", workers=1)
    out = ScaleOutETJobBuilder().name(job.ref.name).count(2).script(script).envs({"NOTE": "a $b"}).retry(1).timeout(90)
    ElasticScaleOperator(task_id="job", request=out.build(), conn_id=site.conn_id, deferrable=True)
    outcome = run()
    assert outcome.value() == {"before": 1, "after": 3}
    assert outcome.logged("Trying again .* exit code 3: not yet")
    hosts, note = (job.board / "told").read_text().splitlines()[-1].split(" ", 1)
    assert ([host[-2:] for host in hosts.split(",")], note) == ([":1", ":1"], "a $b")
    eventually(lambda: job.starts()[-1] == 3, "it runs on three")
    assert resize(job.ref, by=-1) == {"before": 3, "after": 2}
    eventually(lambda: job.starts()[-1] == 2, "it runs on two")
    job.finish()


@pytest.mark.extended
@pytest.mark.usefixtures("python_of")
def test_a_request_with_no_retry_fails_with_its_script(local_site, run):
    job, script = launched(local_site, kind="et")
    ElasticScaleOperator(task_id="job", job=job.ref, request=ScaleInETJobBuilder().script(script))
    assert "exit code 3: not yet. It goes on with 2" in run().failure(ScaleError)
    job.finish()


@pytest.mark.extended
@pytest.mark.usefixtures("python_of")
@pytest.mark.parametrize("kind", ["MPIJob", "TrainingJob"])
def test_a_controllers_launcher_follows_its_workers(kubernetes_site, controller, kind):
    stand_in = controller(kind)
    job, _ = launched(kubernetes_site, kind="et", workers=1, kubernetes_kind=kind)
    assert resize(job.ref, "up", by=1) == {"before": 1, "after": 2}
    eventually(lambda: job.starts()[-1] == 2, "it runs on two")
    assert resize(job.ref, "down", by=-1) == {"before": 2, "after": 1}
    eventually(lambda: job.starts()[-1] == 1, "it runs on one")
    assert list(stand_in.requests.values()) == ([1, -1] if kind == "TrainingJob" else [])
    job.finish()


@pytest.mark.extended
@pytest.mark.usefixtures("python_of")
def test_plain_mpi_starts_anew_at_each_size(site):
    job = Elastic(site, kind="mpi", workers=1)
    job.options["envs"]["PATH"] = PATH
    job.submit()
    eventually(job.starts, "its ranks run")
    assert resize(job.ref, by=1) == {"before": 1, "after": 2}
    eventually(lambda: job.starts() == [1, 2], "it runs on two")
    assert job.finish() == 2


@pytest.mark.usefixtures("python_of")
def test_the_launchers_node_listens_only_for_the_ranks_of_the_present_size(local_site):
    def listeners():
        node = local_site.process(local_site.saved_status(job.ref.name)["replicas"][0]["pid"])
        return [one for one in node.net_connections() if one.status == "LISTEN"]

    job = Elastic(local_site, kind="mpi", workers=1)
    job.options["envs"]["PATH"] = PATH
    job.submit()
    eventually(job.starts, "its ranks run")
    at_first = len(listeners())
    resize(job.ref, by=1)
    eventually(lambda: job.starts() == [1, 2], "it runs on two")
    assert len(listeners()) == at_first
    job.finish()
