"""Megatron's notation for which layers have a feature, such as `([0]*3+[1]*58)`."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from autotune.errors import InputError

MAX_PATTERN_LENGTH = 4096


def spell_pattern(pattern: tuple[int, ...]) -> str:
    runs = re.findall("0+|1+", "".join(map(str, pattern)))
    if len(runs) > 4:
        return str(list(pattern)).replace(" ", "")
    return "(" + "+".join(f"[{run[0]}]*{len(run)}" for run in runs) + ")"


def parse_pattern(flag: str, words: Sequence[str]) -> Any:
    """Reads a number, or a list that may be built with + and *. The text is never run as Python."""
    text = f"[{','.join(words)}]" if len(words) > 1 and all(map(str.isdecimal, words)) else "".join(words)
    try:
        return _evaluate(ast.parse(text.strip("'\"")[: 2**14].replace("\\", ""), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{flag} takes a number, or a pattern like ([0]*3+[1]*58), not {text[:60]!r}."
        ) from None


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=items):
            return tuple(map(_evaluate, items))
        case ast.BinOp(op=ast.Add()):
            return _evaluate(node.left) + _evaluate(node.right)
        case ast.BinOp(op=ast.Mult()):
            sides = _evaluate(node.left), _evaluate(node.right)
            left, right = (side if isinstance(side, int) else len(side) for side in sides)
            if left * right <= MAX_PATTERN_LENGTH:
                return sides[0] * sides[1]
    raise ValueError
