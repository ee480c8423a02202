"""Fetches a job's staged code into the working directory. Usage: ``python -m <this module> URL KEY SHA256``"""

from __future__ import annotations

import json
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.storage.bucket import Bucket, Download, StoreError, provide_root_certificates
from airflow_provider_distjob.runtime.storage.transfers import Outage

_OUTAGE_SECONDS = 300


def fetch(url: str, key: str, sha256: str) -> None:
    outage = Outage("The store that has the job's code", say)
    access = json.loads(os.environ.get(environment.STAGING_STORE, "{}"))
    bucket = Bucket(url, access, outage.with_limit(_OUTAGE_SECONDS, time.monotonic()))
    if not (size := bucket.sizes(key.rpartition("/")[0]).get(key)):
        raise StoreError(f"{url}/{key} is gone. A retry of the task uploads it again.")
    with tempfile.TemporaryDirectory(dir=os.environ[environment.SCRATCH]) as scratch:
        try:
            bucket.get_files([Download(key, size, sha256, path := Path(scratch, "code.tar.gz"))])
        except StoreError as error:
            if error.lacks_object:
                raise StoreError(f"{error} Delete that object, and a retry of the task uploads it again.") from None
            raise
        with tarfile.open(path) as archive:
            # Older Pythons have no filters. The archive is the task's own, as its hash has shown.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall()


if __name__ == "__main__":
    provide_root_certificates()
    try:
        fetch(*sys.argv[1:])
    except StoreError as error:
        sys.exit(str(error))
