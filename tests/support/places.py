"""Entries of a `conn_id` list, and ways to leave a site with no room."""

import contextlib
import json

from tests.support.cluster import KubernetesSite, item
from tests.support.ports import free_port
from tests.support.ray_cluster import RaySite
from tests.support.sites import LocalSite
from tests.support.waiting import eventually


def entry(site, **differences):
    return {"conn_id": site.conn_id, "checkpoint_root": site.checkpoint_root, **site.job, **differences}


def places_of(outcome):
    return [visit["conn_id"] for visit in outcome.xcom("job_summary")["places"]]


def unreachable(monkeypatch, conn_id="nowhere"):
    connection = {"conn_type": "distjob_ray", "host": f"http://127.0.0.1:{free_port()}"}
    monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(connection))
    return conn_id


@contextlib.contextmanager
def with_no_room(site, monkeypatch):
    """Gives an entry whose job waits. On this machine it starts once the file let-go is in the site's root."""
    if isinstance(site, KubernetesSite):
        yield entry(site, node_selectors={"pool": "none"})
    elif isinstance(site, RaySite):
        yield entry(site, cpu=1000)
    elif isinstance(site, LocalSite):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        holds_the_gpu = f"until [ -e {site.root}/let-go ]; do sleep 0.1; done"
        holder = site.hook.submit(site.described(name="holder", command=holds_the_gpu, gpu_count=1))
        eventually(lambda: site.hook.status(holder).state == "running", "another job holds the GPU")
        yield entry(site, gpu_count=1)
        site.hook.cancel(holder)
    else:
        site.service.hold = "Queued"
        yield entry(site)


@contextlib.contextmanager
def taken_away(site):
    """The cluster lets the site's pods run on, and creates no new ones."""
    site.apply(item("v1", "ResourceQuota", "taken", spec={"hard": {"pods": "0"}}))
    eventually(lambda: site.get("resourcequotas")[0]["status"], "the quota is counted")
    yield
    site.kubectl("delete", "resourcequota", "taken")
