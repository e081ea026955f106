"""The parts that every trainer's export is made of."""

import re
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.records.best import Best
from autotune.trainers.arguments import Words
from autotune.units import format_gib


class Export(NamedTuple):
    text: str
    warnings: tuple[str, ...] = ()
    diff: str = ""  # from the user's own arguments, if the study had them
    companions: tuple[Path, ...] = ()  # autotune's files that must be copied beside it


class Draft(NamedTuple):
    """A trainer's part of an export. The header that says where the config came from goes on top."""

    body: str
    usage: Sequence[str]
    warnings: Sequence[str] = ()
    diff: str = ""
    companions: tuple[Path, ...] = ()


def nested(keys: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in keys.items():
        *parents, name = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def environment(best: Best) -> dict[str, str]:
    """Returns the variables that best.yaml lists, and those that its config needs if someone edited it."""
    for name in best.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"env: {name!r} is not the name of an environment variable.")
    return best.env | best.config.env(best.job)


def untouched_knobs(best: Best) -> set[str]:
    """Returns the knobs that trials could not follow, which keep the user's values in an export."""
    # A script's trials may have set a knob that its export leaves alone.
    return set(best.ignored_knobs) - (set() if best.script else best.config.changes().keys())


def shell_exports(best: Best) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in environment(best).items()]


def shell_array(name: str, groups: Mapping[str, Sequence[Words]]) -> str:
    """Returns a Bash array with one flag per line, under a comment for each group."""
    lines = []
    for title, flags in groups.items():
        if flags:
            lines += [f"# {title}", *map(shlex.join, flags)]
    return f"{name}=(\n" + "".join(f"  {line}\n" for line in lines) + ")\n"


def provenance(best: Best) -> list[str]:
    """Describes the job, the config and the evidence."""
    result = best.result
    figures = []
    if result.tokens_per_s_per_gpu is not None:
        figures.append(f"{result.tokens_per_s_per_gpu:,.0f} tokens/s/GPU")
        if best.job.real_share < 1:
            figures.append(f"{result.tokens_per_s_per_gpu * best.job.real_share:,.0f} of them real")
    if result.peak_memory_gib is not None:
        figures.append(f"peak memory {format_gib(result.peak_memory_gib)}")
    source = "Predicted, not measured"
    if result.projection:
        source = f"Projected from a proxy on {result.projection.measured_on} x {result.device}, not measured"
    elif result.evidence == "traced":
        source = "Traced on meta tensors, not measured"
    elif result.evidence == "measured":
        source = f"Measured on {result.device or result.backend}"
        if result.backend == "cpu":
            source += " (CPU ranks, not GPUs)"
    evidence = f"{source}: {', '.join(figures)}." if figures else ("It has no speed or memory figures.")
    return [f"Job: {best.job}.", f"Config: {best.config}", evidence]


def comment(sentences: Iterable[str]) -> str:
    """Returns comment lines for shell, YAML or Python. No character in a user's text can end the comment."""
    lines = []
    for sentence in sentences:
        plain = "".join(character if character.isprintable() else " " for character in sentence)
        is_code = plain.startswith(" ")
        lines += [plain] if is_code or not plain else textwrap.wrap(plain, 106, break_on_hyphens=False)
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, value in tree.items():
        keys |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return keys
