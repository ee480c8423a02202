import re
import time
import urllib.request

import pytest

from airflow_provider_distjob import runtime
from airflow_provider_distjob.builders import TFJobBuilder
from tests.support.sites import assert_nothing_left
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended


def count_on_servers():
    import os

    import tensorflow as tf

    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    print("I am", runtime.role(), runtime.rank(), runtime.is_master())
    if not runtime.is_master():
        tf.distribute.Server(cluster.cluster_spec(), job_name=cluster.task_type, task_index=cluster.task_id).join()
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    strategy = tf.distribute.ParameterServerStrategy(cluster)
    with strategy.scope():
        total = tf.Variable(0)
    for worker in range(2):
        with tf.device(f"/job:worker/task:{worker}"):
            part = tf.constant(10) ** worker
        total.assign_add(part)
    return [total.numpy(), total.device.split("/")[1]]


def test_a_chief_trains_through_a_parameter_server_and_the_servers_are_stopped(site, run, python_of):
    job = TFJobBuilder(site.job).enable_chief().worker_count(2).ps_count(1).ps_port(2300).worker_port(2301)
    site.task(job=job.build(), python_callable=count_on_servers, python=python_of("tensorflow"))
    outcome = run()
    assert outcome.value() == [11, "job:ps"]
    assert sorted(line.partition("I am ")[2] for line in outcome.logged("I am ")) == [
        "chief 0 True",
        "ps -1 False",
        "worker 1 False",
        "worker 2 False",
    ]
    assert_nothing_left(site)


WRITES_AND_READS_BACK = """
import os, sys, time, urllib.request
from tensorboard.summary import Writer
from airflow_provider_distjob import runtime

writer = Writer(os.path.join(os.environ["DISTJOB_LOG_DIR"], "run-1"))
writer.add_scalar("loss", 0.5, step=1)
writer.close()
time.sleep(600)
"""


def test_tensorboard_serves_the_jobs_logs_and_goes_with_it(site, python_of):
    python = python_of("tensorflow")
    options = {"enable_tensorboard": True, "command": ["python", "-c", WRITES_AND_READS_BACK], "worker_count": 2}
    on_cluster = "image" in site.job
    if on_cluster:
        path = {"name": "tensorboard", "env": [{"name": "PATH", "value": python.removesuffix("/python") + ":/bin"}]}
        options.update(tensorboard_image=site.cluster.image, pod_template={"spec": {"initContainers": [path]}})
    ref = site.hook.submit(site.described(**options), python=python)
    address = eventually(lambda: site.hook.status(ref).links.get("TensorBoard"), "it has an address")

    def runs():
        url = f"{address}data/runs"
        if on_cluster:
            pod = site.pods(ref.name)[1]["metadata"]["name"]
            return site.kubectl("exec", pod, "-c", "main", "--", "curl", "-s", url)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()

    def shows_the_run():
        time.sleep(1)
        try:
            return "run-1" in runs()
        except (OSError, AssertionError):
            return False

    eventually(shows_the_run, "TensorBoard shows the run", timeout=150)
    assert re.fullmatch(rf"http://(127.0.0.1:\d+|{ref.name}-worker-0.{ref.name}:6006)/", address)
    if on_cluster:
        assert [service["spec"]["type"] for service in site.get("services")] == ["ClusterIP"]
    site.hook.cancel(ref)
    assert_nothing_left(site)
