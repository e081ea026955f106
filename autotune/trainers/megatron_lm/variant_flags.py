"""Experts, latent attention and windows as Megatron-LM flags, in both directions."""

import ast
import re
from typing import Any

from autotune.errors import InputError
from autotune.models.model import Model
from autotune.models.variants import Mla, Moe
from autotune.schema import Record
from autotune.trainers.arguments import Arguments
from autotune.trainers.draft import Words

MAX_PATTERN_LENGTH = 4096
_PATTERNS = ("moe_layer_freq", "window_attn_skip_freq")


def _flag(field: str) -> str:
    return "--num-experts" if field == "num_moe_experts" else "--" + field.replace("_", "-")


VARIANT_FLAGS = (
    *map(_flag, (*Moe.model_fields, *Mla.model_fields)),
    *("--multi-latent-attention", "--window-size", "--window-attn-skip-freq"),
)


def variant_flags(model: Model) -> list[Words]:
    flags: list[Words] = []
    if model.window_size:
        flags.append(("--window-size", f"{model.window_size},0"))
        if model.window_attn_skip_freq:
            flags.append(("--window-attn-skip-freq", _spell(model.window_attn_skip_freq)))
    if model.mla:
        flags += [("--multi-latent-attention",), *_record_flags(model.mla)]
    return flags + (_record_flags(model.moe) if model.moe else [])


def read_variants(arguments: Arguments, ffn_hidden_size: Any) -> dict[str, Any]:
    """As fields of a `Model`."""
    fields: dict[str, Any] = {}
    if (arguments.number("--num-experts") or 0) > 1:  # forks print a 1 for a dense model
        moe = {"moe_ffn_hidden_size": ffn_hidden_size} | _read_record(Moe, arguments)
        if moe.get("moe_expert_capacity_factor", 0) < 0:  # Megatron's other spelling of none
            del moe["moe_expert_capacity_factor"]
        fields["moe"] = moe
    if arguments.switch("--multi-latent-attention"):
        fields["mla"] = _read_record(Mla, arguments)
    if window := " ".join(arguments.values("--window-size") or ()):
        if not (sides := re.fullmatch(r"[(\[]?(-1|\d+)[, ]+(-1|\d+)[)\]]?", window)):
            raise InputError(
                f"--window-size takes the tokens to the left and to the right, like 128,0, not {window!r}."
            )
        if sides[1] != "-1":
            fields |= {
                "window_size": int(sides[1]),
                "window_attn_skip_freq": read_pattern(arguments, "--window-attn-skip-freq"),
            }
    return fields


def _record_flags(record: Record) -> list[Words]:
    values = record.model_dump(exclude_defaults=True)
    return [
        (_flag(name),) if value is True else (_flag(name), _spell(value)) for name, value in values.items()
    ]


def _spell(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value)
    runs = re.findall("0+|1+", "".join(map(str, value)))
    if len(runs) > 4:
        return str(list(value)).replace(" ", "")
    return "(" + "+".join(f"[{run[0]}]*{len(run)}" for run in runs) + ")"


def _read_record(record: type[Record], arguments: Arguments) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in record.model_fields.items():
        if (flag := _flag(name)) not in arguments:
            continue
        if field.annotation is bool:
            values[name] = arguments.switch(flag)
        elif name in _PATTERNS:
            values[name] = read_pattern(arguments, flag)
        elif name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):
            # Several losses cost as one does.
            values[name] = (arguments.values(flag) or (None,))[0]
        elif name in ("moe_router_score_function", "moe_router_dtype"):
            values[name] = arguments.text(flag)
        else:
            values[name] = arguments.number(flag)
    return values


def read_pattern(arguments: Arguments, flag: str) -> int | tuple[int, ...] | None:
    """A number, or a list of zeros and ones that may be built with + and *. It is never run as Python."""
    if not (words := arguments.values(flag)):
        return None
    text = f"[{','.join(words)}]" if len(words) > 1 and all(map(str.isdecimal, words)) else "".join(words)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.List(elts=items):
                return tuple(map(value, items))
            case ast.BinOp(op=ast.Add()):
                return value(node.left) + value(node.right)
            case ast.BinOp(op=ast.Mult()):
                sides = value(node.left), value(node.right)
                left, right = (side if isinstance(side, int) else len(side) for side in sides)
                if left * right <= MAX_PATTERN_LENGTH:
                    return sides[0] * sides[1]
        raise ValueError

    try:
        pattern: int | tuple[int, ...] = value(
            ast.parse(text.strip("'\"")[: 2**14].replace("\\", ""), mode="eval").body
        )
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{flag} takes a number, or a pattern like ([0]*3+[1]*58), not {text[:60]!r}."
        ) from None
    return pattern
