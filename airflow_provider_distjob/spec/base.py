"""The base classes of all values."""

import datetime
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import pendulum
from pydantic import BaseModel, ConfigDict, GetPydanticSchema, ValidationError, field_validator
from pydantic_core import core_schema

from airflow_provider_distjob.exceptions import InvalidJobError

_Stored = TypeVar("_Stored", bound="Stored")


def _to_pendulum(value: datetime.datetime) -> pendulum.DateTime:
    return pendulum.instance(value).in_timezone("UTC")


Timestamp = Annotated[
    pendulum.DateTime,
    GetPydanticSchema(
        lambda *_: core_schema.no_info_after_validator_function(_to_pendulum, core_schema.datetime_schema())
    ),
]
"""A pendulum time in UTC, read from a datetime, ISO text or seconds since the epoch."""


class Value(BaseModel):
    # Validators are built on first use, so parsing a DAG does not pay for them.
    # A field's alias is its stored key, which stays as released when the field is renamed.
    model_config = ConfigDict(
        frozen=True, defer_build=True, hide_input_in_errors=True, validate_by_name=True, serialize_by_alias=True
    )

    def to_dict(self) -> dict[str, Any]:
        """This value as plain JSON data."""
        return self.model_dump(mode="json")


class Stored(Value):
    """A value that is stored, and so must be readable by later releases."""

    described_as: ClassVar[str]
    version: int = 1

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        check_version(cls.described_as, version, cls.model_fields["version"].default)
        return version

    @classmethod
    def from_dict(cls: type[_Stored], data: Mapping[str, Any]) -> _Stored:
        """Read what :meth:`to_dict` gave, in this release or an earlier one."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            fields = ", ".join(sorted({str(part) for problem in error.errors() for part in problem["loc"][:1]}))
            raise InvalidJobError(f"This is not a {cls.described_as}: missing or wrong: {fields}.") from None


def check_version(what: str, found: object, newest: int) -> None:
    if isinstance(found, int) and found > newest:
        raise InvalidJobError(
            f"This {what} has format version {found}, and this release reads up to {newest}. "
            "Upgrade airflow-provider-distjob on every worker and triggerer."
        )
