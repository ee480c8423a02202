"""What a job keeps on Ray's head is bounded."""

import asyncio
import os
import re
import time

import pytest

from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.runtime.protocol.ray_files import SEGMENT_BYTES
from tests.support.services import SERVICES
from tests.support.sites import script
from tests.support.waiting import eventually

LINES = 40_000
PRINT = f"for number in range({LINES}): print(f'line {{number}} ' + 'x' * 90)"


def folder_of(site, name):
    (session,) = site.cluster.folder.glob("ray/session_2*")
    return session / "logs" / "distjob" / name


def finished(site, source, **options):
    ref = site.hook.submit(site.described(command=script(source), **options))
    eventually(lambda: site.hook.status(ref).state == "succeeded", "the job ends")
    return ref


def read(site, ref):
    async def read_all():
        async with open_backend(site.conn_id, SERVICES) as backend:
            return [line async for chunk in backend.logs(ref, "worker-0", None) for line in chunk.lines]

    return asyncio.run(read_all())


def numbers_in(lines):
    printed = [line for line in lines if b"xxx" in line or line.endswith(b"x\n")]
    return [int(re.search(rb"line (\d+) x{90}\n", line)[1]) for line in printed]


@pytest.mark.extended
def test_a_long_log_keeps_its_end_and_its_result_and_says_what_was_dropped(site):
    # This result is larger than the limit, as that of a pool can be.
    send = "from airflow_provider_distjob.runtime.ranks import api; api.send('result', value='r' * 1_500_000)"
    ref = finished(site, f"{PRINT}\n{send}", envs={"DISTJOB_MAX_LOG_SIZE": "1Mi"})
    assert sum(file.stat().st_size for file in folder_of(site, ref.name).glob("*.log")) < 2_000_000
    assert site.hook.wait(ref) == "r" * 1_500_000

    ref = finished(site, PRINT, envs={"DISTJOB_MAX_LOG_SIZE": "1Mi"})
    assert sum(file.stat().st_size for file in folder_of(site, ref.name).glob("*.log")) <= 2**20
    notice, *lines = read(site, ref)
    assert re.match(rb"\[distjob\] 3,\d{3},\d{3} bytes of this log were dropped .* DISTJOB_MAX_LOG_SIZE", notice)
    numbers = numbers_in(lines)
    assert numbers == list(range(numbers[0], LINES))


@pytest.mark.extended
def test_the_log_goes_on_after_a_segment_that_the_status_does_not_list_as_dropped(site):
    ref = finished(site, PRINT)
    (folder_of(site, ref.name) / "worker-0.3.log").unlink()
    lines = read(site, ref)
    assert sum(b"bytes of this log were dropped" in line for line in lines) == 1
    numbers = numbers_in(lines)
    assert (numbers[0], numbers[-1]) == (0, LINES - 1)
    assert 0 < LINES - len(numbers) <= SEGMENT_BYTES // 100 + 2


@pytest.mark.extended
def test_the_old_folder_of_a_killed_driver_is_pruned_and_that_of_a_quiet_job_is_not(site):
    quiet, killed = (site.hook.submit(site.described(command="sleep 600")) for _ in range(2))
    eventually(lambda: {site.hook.status(ref).state for ref in (quiet, killed)} == {"running"}, "both run")
    site.kill_driver(killed.name)
    eventually(lambda: site.record(killed.name)["status"] == "FAILED", "Ray notices")
    for name in ("unknown-to-ray", "unknown-but-recent"):
        folder_of(site, name).mkdir()
    for name in (quiet.name, killed.name, "unknown-to-ray"):
        os.utime(folder_of(site, name), (time.time() - 8 * 24 * 60 * 60,) * 2)
    finished(site, "pass")
    names = (quiet.name, "unknown-but-recent", killed.name, "unknown-to-ray")
    assert [folder_of(site, name).exists() for name in names] == [True, True, False, False]
