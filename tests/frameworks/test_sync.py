import os

import pytest


@pytest.mark.ci_sites("local")
def test_rsync_fetches_a_folder(site, run, python_of, tmp_path):
    on_cluster = "image" in site.job
    folder = os.path.join(site.cluster.shared_folder, site.namespace) if on_cluster else tmp_path
    os.makedirs(f"{folder}/my src")
    with open(f"{folder}/my src/note", "w") as note:
        note.write("fetched\n")
    source = f"/mnt/shared/{site.namespace}/my src" if on_cluster else f"{folder}/my src"
    job = {"sync_mode": "rsync", "sync_source": source, "sync_image": site.job.get("image")}
    site.task(job=job, command="cat 'code/my src/note'")
    outcome = run()
    outcome.value()
    assert outcome.printed("rank 0")[-1] == "fetched"
