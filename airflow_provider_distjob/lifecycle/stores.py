"""What a worker does with object stores: check one before a job starts, stage code, and fetch a checkpoint."""

import asyncio
import functools
import hashlib
import importlib.util
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_distjob.backends.api import Backend, Submission, TransientBackendError
from airflow_provider_distjob.backends.code import archive_of, code_files
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.backends.store_access import store_access
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.connections import retry_lookup
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.setup import StagedCode, megabytes
from airflow_provider_distjob.runtime.storage import checkpoints
from airflow_provider_distjob.runtime.storage.bucket import Bucket, StoreError
from airflow_provider_distjob.spec.stores import StoreUrl

_T = TypeVar("_T")
STAGING_FOLDER = "distjob-code"
STAGING_DAYS = 30


async def with_stores(submission: Submission, backend: Backend, services: Services) -> Submission:
    if backend.sets_up_nodes:
        submission = await _with_checkpoint_store(submission, services)
    return await _with_data_stores(submission, services)


async def _with_checkpoint_store(submission: Submission, services: Services) -> Submission:
    """Check that the job can keep its checkpoints in its store, and give it the credentials for that."""
    if not (url := submission.checkpoint_url):
        return submission
    access = await _access(url, submission, services)
    if url.conn_id and not submission.is_dry_run:
        await _use(url, "checkpoint_root", access, Bucket.check, services)
    elif not submission.is_dry_run:
        await _check_with_own_identity(url, services)
    return _with_credentials(submission, environment.CHECKPOINT_STORE, url, access)


async def _with_data_stores(submission: Submission, services: Services) -> Submission:
    """Check a pool's files in object stores before it takes any machine, and give it the credentials for them."""
    pool, urls = submission.spec.pool, submission.spec.data_stores
    for field, variable in zip(("items", "output_path"), environment.DATA_STORES, strict=True):
        if not (url := urls.get(field)):
            continue
        access = await _access(url, submission, services)
        # Without a connection, the nodes may have rights that this worker lacks.
        if url.conn_id and not submission.is_dry_run and not submission.ref.preemptions:
            check = functools.partial(_check_data, field, pool)
            await _use(url._replace(path=""), field, access, check, services)
        submission = _with_credentials(submission, variable, url, access)
    return submission


def _check_data(field: str, pool: Mapping[str, Any], bucket: Bucket) -> None:
    from airflow_provider_distjob.runtime.data import filesystems, listing, names, output

    store, path = filesystems.locate(pool[field], {})
    assert isinstance(store, filesystems.ObjectStore)
    store.bucket = bucket
    if field == "items":
        listing.find_files(store, path, pool.get("items_format"), pool.get("output_path"))
    else:
        target = output.Target.of(store, path, pool.get("output_format"), output.Source())
        target.check()
        bucket.check(names.work_folder_of(target.path))


async def with_staged_code(submission: Submission, staging_root: str, services: Services) -> Submission:
    url = StoreUrl.parse(staging_root, "staging_root")
    access = await _access(url, submission, services)
    archive = await asyncio.to_thread(lambda: archive_of(code_files(submission.spec)))
    sha256 = hashlib.sha256(archive).hexdigest()
    key = f"{STAGING_FOLDER}/{sha256}.tar.gz"
    if not submission.is_dry_run:
        was_sent = await _use(url, "staging_root", access, lambda bucket: _stage(bucket, key, archive), services)
        what = "was uploaded to" if was_sent else "is already in"
        services.log.info("The code, %s when packed, %s %s.", megabytes(len(archive)), what, url.joined(key))
    spec = submission.spec.model_copy(update={"staged_code": StagedCode(url.for_client, key, sha256)})
    return _with_credentials(replace(submission, spec=spec), environment.STAGING_STORE, url, access)


async def download_checkpoint(checkpoint_dir: str, folder: Path, services: Services) -> None:
    url = StoreUrl.parse(checkpoint_dir, "checkpoint_dir")

    def download(bucket: Bucket) -> None:
        if not (newest := checkpoints.newest_checkpoint(bucket)):
            raise InvalidJobError(f"{url} has no checkpoint. Give the checkpoint_dir of a task's job_summary.")
        checkpoints.download(bucket, newest.files, folder)

    await _use(url, "checkpoint_dir", await _read_connection(url, services), download, services)


def _stage(bucket: Bucket, key: str, archive: bytes) -> bool:
    """Upload an archive unless it is there, and delete those that no submission has used for a long time."""
    # The mark comes first, so that another worker's clean-up spares the archive from now on.
    bucket.put_bytes(f"{key}.used", b"")
    if is_missing := bucket.sizes(STAGING_FOLDER).get(key) != len(archive):
        bucket.put_bytes(key, archive)
    times, oldest = bucket.times(STAGING_FOLDER), time.time() - STAGING_DAYS * 24 * 60 * 60
    unused = [name for name in times if name.endswith(".tar.gz.used") and times[name] < oldest]
    bucket.delete(name.removesuffix(".used") for name in unused)
    bucket.delete(unused)
    return is_missing


async def _check_with_own_identity(url: StoreUrl, services: Services) -> None:
    """The nodes may have rights and routes that this worker lacks, so only a missing bucket is refused here."""
    _require_client(url, "checkpoint_root")
    try:
        await asyncio.to_thread(lambda: Bucket(url.for_client, {}).check())
    except StoreError as error:
        if error.lacks_bucket:
            raise _refusal(url, "checkpoint_root", error) from None
        services.log.warning("This worker cannot use checkpoint_root, so the job's nodes will check it. %s", error)


async def _use(
    url: StoreUrl, field: str, access: dict[str, Any], action: Callable[[Bucket], _T], services: Services
) -> _T:
    _require_client(url, field)

    async def attempt() -> _T:
        try:
            return await asyncio.to_thread(lambda: action(Bucket(url.for_client, access)))
        except StoreError as error:
            raise (TransientBackendError(str(error)) if error.is_transient else _refusal(url, field, error)) from None

    return await retry_transient(attempt, services.log, f"reach {field}")


async def _access(url: StoreUrl, submission: Submission, services: Services) -> dict[str, Any]:
    if submission.is_dry_run:
        return {}
    if submission.ref.generation:
        return await retry_lookup(lambda: _read_connection(url, services))
    return await _read_connection(url, services)


async def _read_connection(url: StoreUrl, services: Services) -> dict[str, Any]:
    if not url.conn_id:
        return {}
    if not (connection := await services.find_connection(url.conn_id)):
        raise InvalidJobError(
            f"{url} names the connection {url.conn_id!r}, which Airflow does not have. "
            f"Add it, or leave out {url.conn_id}@ to use the machine's own identity."
        )
    return await asyncio.to_thread(store_access, url, *connection)


def _with_credentials(submission: Submission, variable: str, url: StoreUrl, access: dict[str, Any]) -> Submission:
    value = "***" if submission.is_dry_run else json.dumps(access)
    return replace(submission, secrets={**submission.secrets, variable: value}) if url.conn_id else submission


def _require_client(url: StoreUrl, field: str) -> None:
    if not importlib.util.find_spec("obstore"):
        raise InvalidJobError(
            f"{field} is in {url.scheme}://{url.bucket}, which needs the storage extra. "
            "Install it on the workers: pip install 'airflow-provider-distjob[storage]'"
        )


def _refusal(url: StoreUrl, field: str, error: StoreError) -> InvalidJobError:
    who = f"the connection {url.conn_id}" if url.conn_id else "this machine's identity"
    remedy = f"Check the bucket's name, the keys and region of {who}, and that it may read, write, list and delete."
    if error.lacks_bucket:
        remedy = f"Create the bucket {url.bucket}, or correct its name."
    return InvalidJobError(f"{field} cannot be used. {error} {remedy}")
