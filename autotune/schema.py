"""The base of every typed record, and the messages for one that does not validate."""

from collections.abc import Iterable
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from autotune.errors import InputError, unknown_name


def normal_key(key: object) -> str:
    """`Micro-Batch-Size` and `--micro-batch-size` both mean `micro_batch_size`."""
    return str(key).strip().lower().lstrip("-").replace("-", "_")


def known_keys(mapping: dict[Any, Any], valid: Iterable[str], kind: str = "key") -> dict[str, Any]:
    """Returns the mapping with its keys spelled normally. An unknown or repeated key is an error."""
    names = list(valid)
    result = {}
    for key, value in mapping.items():
        name = normal_key(key)
        if name not in names:
            raise unknown_name(kind, key, names)
        if name in result:
            raise InputError(f"The {kind} '{name}' appears twice.")
        result[name] = value
    return result


def check_format(document: dict[str, Any], newest: int, source: object) -> None:
    """Refuses a file from a later release. One with no `format` is read as format 1."""
    version = next((value for key, value in document.items() if normal_key(key) == "format"), 1)
    if str(version) not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{source} has format {version!r}; this release reads formats up to {newest}. "
            "Upgrade megatron-autotune to open a newer one."
        )


class Record(BaseModel):
    """A record is immutable, is hashable if its fields are, and refuses unknown keys."""

    # An alias is the key under which a renamed field is stored.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and not data.keys() <= cls.model_fields.keys():
            aliases = [field.alias for field in cls.model_fields.values() if field.alias]
            return known_keys(data, [*cls.model_fields, *aliases])
        return data

    @field_validator("*", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any, info: ValidationInfo) -> Any:
        """Accepts any letter case in a field that takes one of a few words."""
        if not isinstance(value, str):
            return value
        words = (
            word
            for word in get_args(cls.model_fields[info.field_name or ""].annotation)
            if isinstance(word, str)
        )
        return next((word for word in words if word.lower() == value.lower()), value)

    @classmethod
    def parse(cls, data: Any, source: object = None) -> Self:
        """Validates users' data, naming `source` and the key at fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] == "missing":
                message = "is missing."
            elif first["type"] != "value_error":
                message += f", not {first['input']!r:.60}."
            place = [str(part) for part in (source, ".".join(map(str, first["loc"]))) if part]
            raise InputError(": ".join([*place, message])) from None

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return self.model_copy(update=changes)
