"""Converts between typed values and Megatron's text: a command line, or the fields of a dump or a config."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autotune.errors import InputError
from autotune.knobs.config import KNOBS
from autotune.redaction import redact_argument
from autotune.trainers.arguments import Arguments, Words
from autotune.trainers.values import Values
from autotune.trainers.values.patterns import parse_pattern, spell_pattern
from autotune.trainers.values.settings import KEYS, KINDS, SHORTHANDS, spelling_of

TORCH_DTYPES = {
    "fp32": "torch.float32",
    "bf16": "torch.bfloat16",
    "fp16": "torch.float16",
    "fp8": "torch.uint8",
}
DTYPE_NAMES = {torch_name: name for name, torch_name in TORCH_DTYPES.items()}


def key_of(flag: str) -> str:
    return KEYS.get(flag) or flag.removeprefix("--").replace("-", "_")


def spell(key: str, value: Any) -> Words:
    if isinstance(value, tuple) and KINDS.get(key) == "pattern":
        value = spell_pattern(value)
    elif isinstance(value, tuple) and KINDS.get(key) == "window":
        value = ",".join(map(str, value))
    return spelling_of(key).words(value)


def spell_all(values: Mapping[str, Any]) -> list[Words]:
    return [words for key, value in values.items() if (words := spell(key, value))]


def parse(words: Iterable[str], needed: Collection[str] = ()) -> Values:
    """Parses a command line.

    A bad value is an error for a knob, a size, or one of the `needed` settings. Any other stays text, since
    it may be a shell variable or have another type in the user's fork.
    """
    values: Values = {}
    for flag, given in Arguments(words).by_name.items():
        key = key_of(flag)
        if flag not in KEYS and key in KINDS:  # the name of a field of Megatron-Core's, but not a flag
            continue
        try:
            value = _typed(flag, key, given)
        except InputError:
            if key in KNOBS or key in needed or KINDS[key] == "size":
                raise
            value = " ".join(given)
        _store(values, flag, key, value)
    return _with_shorthands(values)


def from_fields(fields: Mapping[str, Any]) -> Values:
    """Reads settings that Megatron has parsed and validated, under Megatron-Core's or argparse's names."""
    values: Values = {}
    if fields.get("use_mamba_mem_eff_path") is False:  # Its flag has another name than its field.
        values["disable_mamba_mem_eff_path"] = True
    for name, value in fields.items():
        flag = "--" + name.replace("_", "-")
        key = name if name in KINDS else KEYS.get(flag, name)
        if value in (None, "", []) or (value is False and KINDS.get(key) != "flag"):
            continue
        if not isinstance(value, bool) or KINDS.get(key, "flag") != "flag":
            items = value if isinstance(value, list | tuple) else [DTYPE_NAMES.get(str(value), value)]
            value = _typed(flag, key, tuple(items))
        _store(values, flag if key != name else "", key, value)
    return _with_shorthands(_without_derived(values))


def _store(values: Values, flag: str, key: str, value: Any) -> None:
    spelling = spelling_of(key)
    if flag in spelling.aliases:
        values.setdefault(key, value)
    else:
        values[key] = not value if flag == spelling.off else value


def _with_shorthands(values: Values) -> Values:
    for key, meaning in SHORTHANDS.items():
        if values.get(key):
            values |= meaning
    return values


def _without_derived(values: Values) -> Values:
    """Removes the values that Megatron's validation filled in, since the user did not ask for them."""
    derived = {
        "add_qkv_bias": values.get("add_bias_linear", True),
        "overlap_p2p_comm": values.get("virtual_pipeline_model_parallel_size") in (None, 1),
        "apply_rope_fusion": values.get("position_embedding_type") == "yarn",
        "transformer_impl": values.get("transformer_impl") == "transformer_engine",
        "virtual_pipeline_model_parallel_size": "pipeline_model_parallel_layout" in values,
    }
    return {key: value for key, value in values.items() if not derived.get(key)}


def _typed(flag: str, key: str, given: tuple[Any, ...]) -> Any:
    """Checks and converts what follows a flag. The items are text, or values that are typed already."""
    kind, words = KINDS.get(key), [str(item) for item in given]
    match kind:
        case None:
            return given[0] if len(given) == 1 else given or True
        case "flag" if given:
            raise InputError(f"{flag} takes no value, but is followed by {redact_argument(words[0])[:40]!r}.")
        case "flag":
            return True
        case "words":
            return tuple(words)
        case "counts":
            return tuple(_number(flag, word, "count") for word in words)
        case "pattern":
            return parse_pattern(flag, words)
        case "window":
            return _window(flag, " ".join(words))
    if len(words) != 1:
        raise InputError(
            f"{flag} takes one value, but has {' '.join(map(redact_argument, words)) or 'none'}."
        )
    if kind == "knob":
        return KNOBS[key].parse(words[0])
    return words[0] if kind == "word" else _number(flag, words[0], kind)


def _number(flag: str, word: str, kind: str) -> int | float:
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{flag} takes a number, not {redact_argument(word)!r}.")
    if kind == "size" and not (number.is_integer() and number > 0):
        raise InputError(f"{flag} takes a whole number above zero, not {word}.")
    return int(number) if number.is_integer() else number


def _window(flag: str, text: str) -> tuple[int, int]:
    if sides := re.fullmatch(r"[(\[]?(-1|\d+)[, ]+(-1|\d+)[)\]]?", text):
        return int(sides[1]), int(sides[2])
    raise InputError(f"{flag} takes the tokens to the left and to the right, like 128,0, not {text!r}.")
