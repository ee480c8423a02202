"""The address of a place in an object store, in the form that Airflow's ``ObjectStoragePath`` takes."""

import re
from typing import NamedTuple, Self

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import names

_URL = re.compile(r"(?P<scheme>\w+)://(?:(?P<conn_id>[^/]*)@)?(?P<bucket>[^/]*)(?P<path>.*)", re.DOTALL)
_FORM = "s3://conn_id@bucket/prefix, or the same with gs:// or abfs://"


class StoreUrl(NamedTuple):
    scheme: str
    conn_id: str | None
    """None if the machine's own identity is to be used."""
    bucket: str
    path: str

    @staticmethod
    def is_meant(text: str) -> bool:
        return names.is_url(text)

    @classmethod
    def parse(cls, text: str, field: str, *, is_data: bool = False) -> Self:
        """The path of data may have any characters, and wildcards. That of the provider's own files may not."""
        if re.search(r"://[^@/]*:[^@]*@|\?" + (r"[\w-]+=" if is_data else ""), text):
            raise InvalidJobError(f"{field} must not hold a key or a token. Put it in a connection, and give {_FORM}.")
        found = _URL.fullmatch(text.strip())
        if not found or not cls.is_meant(text):
            raise InvalidJobError(f"{field} is {text!r}, but must be an object store's URL: {_FORM}.")
        parts = list(filter(None, found["path"].split("/")))
        problem = ""
        if found["bucket"].endswith(".core.windows.net"):
            problem = "the storage account belongs in a connection. Give abfs://conn_id@container/prefix"
        elif not re.fullmatch(r"(?a)\w[\w.-]*", found["bucket"]):
            problem = f"it names no valid bucket. Give {_FORM}"
        elif is_data and not all(part.strip(".") and part.isprintable() for part in parts):
            problem = "its path has a control character, or a part that is only dots"
        elif not is_data and not all(re.fullmatch(r"(?a)[\w.=+,@-]+", part) and part.strip(".") for part in parts):
            problem = "its prefix may have only letters, digits and / _ - . = + , @"
        if problem:
            raise InvalidJobError(f"{field} is {text!r}, but {problem}.")
        return cls(found["scheme"].lower(), found["conn_id"] or None, found["bucket"], "/".join(parts))

    @property
    def service(self) -> str:
        """``s3``, ``gs`` or ``az``."""
        return names.STORE_SERVICES[self.scheme]

    @property
    def for_client(self) -> str:
        """The URL without the connection, as a storage client takes it."""
        return f"{self.service}://{self.bucket}/{self.path}".rstrip("/")

    def joined(self, path: str) -> Self:
        return self._replace(path=f"{self.path}/{path}".strip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{f'{self.conn_id}@' if self.conn_id else ''}{self.bucket}/{self.path}".rstrip("/")
