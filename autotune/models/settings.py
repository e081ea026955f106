"""The type and default of a Megatron setting, from which trainers derive how to spell and parse it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from autotune.schema import Record

Kind = Literal["flag", "count", "number", "word", "counts", "pattern"]
_KINDS: dict[Any, Kind] = {tuple: "pattern", bool: "flag", float: "number", int: "count"}
_KINDS |= {Literal: "word", str: "word"}


class Setting(NamedTuple):
    kind: Kind
    default: Any = None  # Megatron-LM's command-line default, or None if it has none or derives one


def settings_of(record: type[Record], names: Iterable[str]) -> dict[str, Setting]:
    """Describes fields of a record that have the same names and defaults in Megatron."""
    settings = {}
    for name in names:
        field = record.model_fields[name]
        kind = next(kind for one, kind in _KINDS.items() if one in _types(field.annotation))
        settings[name] = Setting(kind, None if field.is_required() else field.default)
    return settings


def _types(annotation: Any) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None or origin in _KINDS:
        return [origin or annotation]
    return [one for part in (arguments[:1] if origin is Annotated else arguments) for one in _types(part)]
