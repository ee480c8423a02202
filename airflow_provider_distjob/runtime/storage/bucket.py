"""A prefix in S3, Google Cloud Storage or Azure Blob Storage, through obstore. Every call blocks."""

from __future__ import annotations

import datetime
import glob
import hashlib
import itertools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.runtime.protocol.redaction import Redactor

_T = TypeVar("_T")
PARALLEL_FILES = 4
_PARALLEL_CHUNKS = 3
_PARALLEL_DOWNLOADS = 8
_CHUNK_BYTES = 8 * 2**20
_MAX_CHUNKS = 9000  # S3 takes 10,000 parts.
_MAX_PAUSE_SECONDS = 10
_REQUEST_SECONDS = (10, 180)
_STATUS = re.compile(r"(?:status code|\(code): (\d{3})")  # The second is one key's answer in Azure's batch delete.
_CODE = re.compile(r"<Code>(\w+)</Code>")
_MISSING_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName")
_WORTH_RETRYING = ("RequestTimeout", "SlowDown", "NoSuchUpload", "RequestTimeTooSkewed")


class StoreError(DistJobError):
    """A request to an object store has failed. The message holds no secret."""

    def __init__(
        self, message: str, *, is_transient: bool = False, lacks_object: bool = False, lacks_bucket: bool = False
    ) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        self.lacks_object = lacks_object
        """The object is missing, or is not what it should be."""
        self.lacks_bucket = lacks_bucket


class Download(NamedTuple):
    key: str
    size: int
    sha256: str
    target: Path


def give_up(error: StoreError | None) -> None:
    if error:
        raise error


class Bucket:
    def __init__(
        self,
        url: str,
        access: Mapping[str, Any],
        on_attempt: Callable[[StoreError | None], None] = give_up,
        patience: float = math.inf,
    ) -> None:
        """
        :param access: obstore's ``config`` and ``client_options``. Without keys in it, the machine's identity is used.
        :param on_attempt: is told of each request's error, or None. The request is repeated unless this raises.
        :param patience: for how many seconds the caller waits for a store that fails. One that hangs gets no longer.
        """
        from obstore.store import from_url

        self.url = url
        self._on_attempt = on_attempt
        config = access.get("config", {})
        self._redact = Redactor(str(config[name]) for name in config if re.search("key|secret|token", name))
        endpoints = [config.get("endpoint", ""), *(os.environ[name] for name in os.environ if "_ENDPOINT" in name)]
        options = {
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "timeout": datetime.timedelta(seconds=min(max(patience, _REQUEST_SECONDS[0]), _REQUEST_SECONDS[1])),
            **access.get("client_options", {}),
        }
        # Files have a checksum of their own, so signing their content would only hash it twice.
        config = {"unsigned_payload": True, **config} if url.startswith("s3:") else config
        arguments: Any = {
            "config": config,
            "client_options": options,
            "retry_config": {"max_retries": 2, "retry_timeout": datetime.timedelta(seconds=5)},
        }
        if "secret_access_key" in config:
            # Given as settings, the keys would be mixed with a session token from the machine's own variables.
            keys = {name: config.pop(name) for name in ("access_key_id", "secret_access_key")}
            credential = {**keys, "token": config.pop("session_token", None), "expires_at": None}
            arguments["credential_provider"] = lambda: credential
        try:
            self._store = from_url(url, **arguments)
        except Exception as error:
            raise StoreError(str(self._translate(error))) from None

    def check(self, prefix: str = "") -> None:
        """Make sure that objects can be written, read, listed and deleted here."""
        folder = f"{prefix}/probe-{os.urandom(8).hex()}".lstrip("/")
        self.sizes(folder)  # This comes first, since some servers answer a write by creating the bucket.
        self.put_json(f"{folder}/probe", {})
        self.get_json(f"{folder}/probe")
        self.delete(self.sizes(folder))

    def sizes(self, prefix: str) -> dict[str, int]:
        return {one["path"]: one["size"] for one in self.objects(prefix)}

    def times(self, prefix: str) -> dict[str, float]:
        return {one["path"]: one["last_modified"].timestamp() for one in self.objects(prefix)}

    def objects(self, prefix: str, *, recursive: bool = True) -> Iterable[Any]:
        """obstore's description of each object under the prefix."""
        if not recursive:
            return self._request(lambda: self._store.list_with_delimiter(prefix)["objects"], must_exist=False)
        return self._request(lambda: self._store.list(prefix).collect(), must_exist=False)

    def head(self, key: str) -> Any:
        """The description of one object, or None if there is none."""
        try:
            return self._request(lambda: self._store.head(key))
        except StoreError as error:
            if not error.lacks_object:
                raise
        return None

    def get_bytes(self, key: str) -> bytes:
        return bytes(self._request(lambda: self._store.get(key).bytes()))

    def get_range(self, key: str, start: int, stop: int) -> tuple[bytes, Any]:
        """The bytes, and the description of the object that they are from."""

        def get() -> tuple[bytes, Any]:
            answer = self._store.get(key, options={"range": (start, stop)})
            description = answer.meta
            return bytes(answer.bytes()), description

        return self._request(get)

    def copy(self, key: str, to: str) -> None:
        self._request(lambda: self._store.copy(key, to))

    def put_bytes(self, key: str, content: bytes) -> None:
        self._request(lambda: self._store.put(key, content, chunk_size=_CHUNK_BYTES), must_exist=False)

    def put_json(self, key: str, value: Mapping[str, Any]) -> None:
        self.put_bytes(key, json.dumps(value, separators=(",", ":")).encode())

    def get_json(self, key: str) -> dict[str, Any]:
        found: dict[str, Any] = json.loads(self.get_bytes(key))
        return found

    def put_file(self, key: str, path: Path) -> None:
        """Only a few chunks of the file are in memory at a time."""
        chunk_bytes = max(_CHUNK_BYTES, path.stat().st_size // _MAX_CHUNKS)
        self._request(
            lambda: self._store.put(key, path, chunk_size=chunk_bytes, max_concurrency=_PARALLEL_CHUNKS),
            must_exist=False,
        )

    def get_files(self, downloads: Iterable[Download]) -> None:
        """Fetch objects in chunks, several at a time, and check each file against its hash."""
        downloads = list(downloads)
        for one in downloads:
            one.target.parent.mkdir(parents=True, exist_ok=True)
            one.target.write_bytes(b"")

        def fetch(one: Download, start: int) -> None:
            end = min(one.size, start + _CHUNK_BYTES)
            chunk = self._request(lambda: self._store.get_range(one.key, start=start, end=end))
            with one.target.open("r+b") as file:
                file.seek(start)
                file.write(chunk)

        def verify(one: Download) -> None:
            if sha256_of(one.target) != one.sha256:
                raise StoreError(f"{self.url}/{one.key} does not match its SHA-256 hash.", lacks_object=True)

        chunks = [(one, start) for one in downloads for start in range(0, one.size, _CHUNK_BYTES)]
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(lambda chunk: fetch(*chunk), chunks))
            list(pool.map(verify, downloads))

    def delete(self, keys: Iterable[str]) -> None:
        def delete_one(key: str) -> None:
            try:
                self._request(lambda: self._store.delete(key))
            except StoreError as error:
                if not error.lacks_object:
                    raise

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(delete_one, keys))

    def _request(self, send: Callable[[], _T], *, must_exist: bool = True) -> _T:
        """With ``must_exist``, a missing object is an answer, and is raised without asking whether to try again."""
        for attempt in itertools.count():
            try:
                answer = send()
                break
            except Exception as raised:
                error = self._translate(raised)
            if must_exist and error.lacks_object:
                self._on_attempt(None)
                raise error
            self._on_attempt(error)
            time.sleep(min(_MAX_PAUSE_SECONDS, 0.5 * 2 ** min(attempt, 10)))
        self._on_attempt(None)
        return answer

    def _translate(self, error: Exception) -> StoreError:
        """obstore's message has a dump of its internals, and a URL whose query may be a token."""
        text, _, internals = str(error).partition("\n\nDebug source")
        status, code = (found[1] if (found := one.search(text)) else "" for one in (_STATUS, _CODE))
        is_in_another_region = "redirect without LOCATION" in text
        if is_in_another_region:
            text = "the bucket is in another region. Set region_name in the connection, or else AWS_REGION"
        elif status:
            text = f"it answers {status}{f' ({code})' if code else ''}"
        elif causes := re.findall(r'(?:message|error): "([^"]+)"', internals):
            text = f"{text.partition(' after ')[0].rstrip(',')}: {causes[-1]}"
        masked = self._redact(re.sub(r"\?\S+", "", " ".join(text.split())))
        is_refusal = is_in_another_region or status[:1] in ("3", "4")
        is_transient = not is_refusal or status in ("408", "429") or code in _WORTH_RETRYING
        return StoreError(
            f"{self.url}: {masked[:500].rstrip('.')}.",
            is_transient=is_transient,
            lacks_object=status == "404" and not is_transient and code not in _MISSING_BUCKET,
            lacks_bucket=code in _MISSING_BUCKET,
        )


def provide_root_certificates() -> None:
    """Call this in a process of a job. obstore does not start in a slim image, which has no certificates of its own."""
    has_own = any(glob.glob(pattern) for pattern in ("/etc/ssl/certs/*", "/etc/ssl/*.pem", "/etc/pki/tls/*.pem"))
    if not has_own and not os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        import certifi

        os.environ["SSL_CERT_FILE"] = certifi.where()


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**18):
            digest.update(block)
    return digest.hexdigest()
