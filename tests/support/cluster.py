"""A real Kubernetes cluster, on which each test gets a namespace and only the Role that the manual gives."""

import base64
import contextlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support.ports import free_port
from tests.support.relay import Relay
from tests.support.sites import FRAMEWORKS, Site, cannot_run, use
from tests.support.waiting import eventually

KUBELAB = str(Path(__file__).with_name("kubelab"))
MANUAL = Path(__file__).parents[2] / "docs/kubernetes.md"


@dataclass
class Cluster:
    env: dict
    image: str
    shared_folder: str
    """A folder of its node that anyone may write."""
    is_kubelab: bool

    def kubectl(self, *words, given=None):
        content = None if given is None else json.dumps(given)
        done = subprocess.run(["kubectl", *words], input=content, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def restart_api_server(self):
        if not self.is_kubelab:
            cannot_run("only the tests' own cluster can have its API server restarted")
        subprocess.run([KUBELAB, "restart-api"], env=self.env, check=True)


@pytest.fixture(scope="session")
def cluster():
    if kubeconfig := os.environ.get("DISTJOB_TEST_KUBECONFIG"):
        yield Cluster({**os.environ, "KUBECONFIG": kubeconfig}, os.environ["DISTJOB_TEST_IMAGE"], "/tmp", False)
        return
    if sys.platform != "linux" or os.geteuid() or not shutil.which("micromamba"):
        cannot_run("a cluster needs Linux, root and micromamba; or set DISTJOB_TEST_KUBECONFIG and DISTJOB_TEST_IMAGE")
    with kubelab() as own:
        yield own


@contextlib.contextmanager
def kubelab(**settings):
    # Short, since it holds Unix sockets.
    folder = Path(tempfile.mkdtemp(prefix="kubelab-", dir="/tmp"))
    (folder / "shared").mkdir()
    (folder / "shared").chmod(0o777)
    programs = os.environ.get("KUBELAB_HOME", os.path.expanduser("~/.cache/kubelab"))
    env = {
        **os.environ,
        **settings,
        "KUBELAB_HOME": programs,
        "KUBELAB_STATE": str(folder / "state"),
        "KUBELAB_PORT": str(free_port()),
        "KUBECONFIG": str(folder / "state/kubeconfig"),
        "PATH": f"{os.environ['PATH']}:{programs}/conda/bin",
    }
    try:
        subprocess.run([KUBELAB, "up", sys.prefix, sys.base_prefix, *_installed_frameworks()], env=env, check=True)
        yield Cluster(env, "kubelab.local/host:1", str(folder / "shared"), True)
    finally:
        subprocess.run([KUBELAB, "down"], env=env, check=True)
        shutil.rmtree(folder)


def _installed_frameworks():
    return [str(path) for path in [FRAMEWORKS, FRAMEWORKS / "tools", *Path("/etc").glob("java-*")] if path.exists()]


def tls_of(server):
    tls = ssl.create_default_context(cadata=base64.b64decode(server["certificate-authority-data"]).decode())
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


def documented_role(kind="Role"):
    blocks = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    return next(yaml.safe_load(block) for block in blocks if f"kind: {kind}\n" in block)


class KubernetesSite(Site):
    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = name = f"test-{os.urandom(4).hex()}"
        self.conn_id = name.replace("-", "_")
        self.checkpoint_root = f"/mnt/shared/{name}"
        self.job = {"image": cluster.image, "datas": {"shared": "/mnt/shared"}}
        role = documented_role()
        volume = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        claim = {"namespace": name, "name": "shared"}
        self.apply(
            item("v1", "Namespace", name),
            item("v1", "ServiceAccount", "airflow"),
            role,
            item(
                "rbac.authorization.k8s.io/v1",
                "RoleBinding",
                "airflow",
                roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": role["metadata"]["name"]},
                subjects=[{"kind": "ServiceAccount", "name": "airflow", "namespace": name}],
            ),
            item(
                "v1",
                "PersistentVolume",
                name,
                spec={
                    **volume,
                    "capacity": {"storage": "1Gi"},
                    "hostPath": {"path": cluster.shared_folder},
                    "claimRef": claim,
                },
            ),
            item(
                "v1",
                "PersistentVolumeClaim",
                "shared",
                spec={**volume, "volumeName": name, "resources": {"requests": {"storage": "1Gi"}}},
            ),
        )
        self.token = self.kubectl("create", "token", "airflow").strip()
        self.server = json.loads(self.kubectl("config", "view", "--flatten", "--minify", "-o", "json"))["clusters"][0][
            "cluster"
        ]
        self.connection = self.connection_to(self.server, {"token": self.token})
        eventually(lambda: self.get("pvc")[0]["status"]["phase"] == "Bound", "the volume is bound")

    def connection_to(self, server, user):
        kubeconfig = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        return {
            "conn_type": "kubernetes",
            "extra": {"kube_config": json.dumps(kubeconfig), "namespace": self.namespace},
        }

    def upstream(self):
        return self.server["server"], self.token, tls_of(self.server)

    def connection_through(self, url):
        return self.connection_to({"server": url}, {"token": "for-the-proxy"})

    def kubectl(self, *words, given=None):
        return self.cluster.kubectl("--namespace", self.namespace, *words, given=given)

    def apply(self, *items):
        self.kubectl("apply", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": items})

    def get(self, kinds, *words):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *words))["items"]

    def shared_folder(self):
        folder = Path(tempfile.mkdtemp(dir=self.cluster.shared_folder))
        folder.chmod(0o777)
        return folder, f"/mnt/shared/{folder.name}"

    @contextlib.contextmanager
    def reaching_loopback(self):
        if not self.cluster.is_kubelab:
            cannot_run("only the pods of the tests' own cluster can reach servers on this machine")
        # As pods see this machine's loopback only through a proxy, they can use the same addresses as the worker.
        proxy = {"name": "HTTP_PROXY", "value": "http://10.88.0.1:3128"}
        self.job = {"image": self.cluster.image, "pod_template": {"spec": {"containers": [{"env": [proxy]}]}}}
        self.checkpoint_root = None
        with contextlib.closing(Relay(unix_socket=Path(self.cluster.env["KUBELAB_STATE"], "gateway.sock"))):
            yield

    def little_room(self, monkeypatch):
        self.apply(item("v1", "ResourceQuota", "small", spec={"hard": {"requests.cpu": "25m"}}))
        eventually(lambda: self.get("resourcequotas")[0]["status"], "the quota is counted")
        self.may_see_capacity()
        return {"cpu": "10m"}

    def may_see_capacity(self):
        role, rbac = documented_role("ClusterRole"), "rbac.authorization.k8s.io"
        reference = {"apiGroup": rbac, "kind": "ClusterRole", "name": role["metadata"]["name"]}
        subjects = [{"kind": "ServiceAccount", "name": "airflow", "namespace": self.namespace}]
        self.apply(role, item(f"{rbac}/v1", "ClusterRoleBinding", self.namespace, roleRef=reference, subjects=subjects))

    def pods(self, name):
        return sorted(self.get("pods", "-l", f"distjob/job={name}"), key=lambda pod: pod["metadata"]["name"])

    def everything(self):
        return self.get("jobs,pods,services,secrets", "-l", "distjob/job")

    def live_jobs(self):
        pods = self.get("pods", "-l", "distjob/job")
        return {
            pod["metadata"]["labels"]["distjob/job"] for pod in pods if pod["status"]["phase"] in ("Pending", "Running")
        }

    def has_started(self, name):
        return {pod["status"]["phase"] for pod in self.pods(name)} == {"Running"}

    def all_have_printed(self, name, text):
        pods = self.pods(name)
        return self.has_started(name) and all(text in self.kubectl("logs", pod["metadata"]["name"]) for pod in pods)

    def stop_from_outside(self, name):
        self.kubectl("delete", "pod", self.pods(name)[0]["metadata"]["name"], "--wait=false")

    def give_notice(self, ref, entry):
        evict(self, ref.submission, int(entry["node"]))

    def delete_from_outside(self, name):
        self.kubectl("delete", "jobs", "-l", f"distjob/job={name}", "--wait=false")

    def show_pods(self):
        for name in (pod["metadata"]["name"] for pod in self.get("pods")):
            with contextlib.suppress(AssertionError):
                print(self.kubectl("get", "pod", name), self.kubectl("logs", name, "--tail=12"))

    def clear_away(self):
        self.kubectl("delete", "jobs,pods", "--all", "--wait=false", "--grace-period=1")
        self.kubectl("delete", f"namespace/{self.namespace}", f"pv/{self.namespace}", "--wait=false")


def evict(site, name, number=-1):
    pod = site.pods(name)[number]["metadata"]["name"]
    path = f"/api/v1/namespaces/{site.namespace}/pods/{pod}/eviction"
    site.kubectl("create", "--raw", path, "-f", "-", given=item("policy/v1", "Eviction", pod))


def item(api_version, kind, name, **content):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **content}


@pytest.fixture
def kubernetes_site(cluster, monkeypatch, request):
    failures = request.session.testsfailed
    for site in use(KubernetesSite(cluster), monkeypatch):
        yield site
        if request.session.testsfailed > failures:
            site.show_pods()
