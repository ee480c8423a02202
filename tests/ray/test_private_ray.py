"""With no connection, Ray is the job's own."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.sites import assert_nothing_left, cannot_run

DRIVER = """
import os, ray
from airflow_provider_distjob import runtime
ray.init()
homes = [os.environ["HOME"], ray.get(ray.remote(lambda: os.environ["HOME"]).remote())]
import psutil
listeners = {one.laddr.ip.removeprefix("::ffff:") for one in psutil.net_connections("tcp") if one.status == "LISTEN"}
runtime.set_result([homes, ray.cluster_resources()["CPU"], sorted(listeners)])
"""
# Every address but loopback leads to a wire whose packets are counted, and whose other end is nowhere.
IN_A_NETWORK_OF_ITS_OWN = """
sysctl -qe net.ipv6.conf.default.disable_ipv6=1
ip link set lo up
ip link add out type veth peer name nowhere
ip addr add 10.9.9.1/24 dev out && ip link set nowhere up && ip link set out up
ip route add default via 10.9.9.2
exec "$@"
"""
WATCHER = """
import json, socket, sys, psutil
from airflow_provider_distjob.hooks import DistJobHook
sent = lambda: psutil.net_io_counters(pernic=True)["out"].packets_sent
hook = DistJobHook(sys.argv[1])
result = hook.wait(hook.submit({"kind": "ray", "cpu": 1, "command": ["python", "-c", sys.argv[2]]}))
by_ray = sent()
socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("10.9.9.3", 9))
print(json.dumps([result, by_ray, sent()]))
"""


@pytest.mark.ray
@pytest.mark.system
def test_it_contacts_nothing_leaves_nothing_and_gives_the_real_home(local_site):
    if sys.platform != "linux" or os.geteuid():
        cannot_run("a network namespace needs Linux and root")
    command = ["unshare", "--net", "sh", "-ec", IN_A_NETWORK_OF_ITS_OWN, "sh", sys.executable, "-c", WATCHER]
    done = subprocess.run([*command, local_site.conn_id, DRIVER], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result, by_ray, with_one_of_ours = json.loads(done.stdout.splitlines()[-1])
    assert result == [[os.environ["HOME"]] * 2, 1, ["127.0.0.1"]]
    assert by_ray == 0 < with_one_of_ours
    assert_nothing_left(local_site)
