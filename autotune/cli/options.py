"""Flags that several commands share."""

import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any

import click

from autotune.options import flag_fields, flag_name_of

Callback = Callable[..., Any]
_GROUPS = {
    "What you train": (
        *("model", "from_file", "seq_length", "global_batch_size", "optimizer", "precision", "vocab_size"),
        *("lora_rank", "lora_targets", "packed", "mean_length", "data"),
    ),
    "Where you train": ("gpus", "gpu_type", "gpus_per_node", "memory_budget", "host_memory_budget"),
    "What to search": ("fix", "space", "baseline", "target", "new_run"),
    "How much to spend": ("dry_run", "trials", "time_budget", "measure_on", "confirm", "checkpoint"),
    "How trials run": (
        *("backend", "python", "sampler", "seed", "reuse_processes", "startup_timeout", "step_timeout"),
        "run_setup",
    ),
    "As a Slurm job": ("slurm", "slurm_account", "slurm_partition", "slurm_time", "slurm_option"),
}
_SYNONYMS = {"adamw": "adam", "bfloat16": "bf16", "float16": "fp16", "gpu": "cuda"}


def stacked(*decorators: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    def apply(command: Callback) -> Callback:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


class _Choice(click.Choice):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return super().convert(_SYNONYMS.get(str(value).lower(), value), param, ctx)


class _Count(click.ParamType):
    """Reads a count that is written as `8192`, `8,192` or `8k`."""

    name = "integer"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        if kilo := re.fullmatch(r"(\d+) ?[kK]", str(value)):
            return int(kilo[1]) * 1024
        digits: Any = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(value))
        return int(click.INT.convert(digits, param, ctx))


class _Mean(_Count):
    """Reads a mean of counts, which may have a fraction."""

    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return float(value) if re.fullmatch(r"\d+\.\d+", str(value)) else super().convert(value, param, ctx)


def choice(*names: str) -> click.Choice:
    return _Choice(names, case_sensitive=False)


class GroupedCommand(click.Command):
    """Lists its flags by purpose."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            param.name or "": row for param in self.get_params(ctx) if (row := param.get_help_record(ctx))
        }
        groups = {
            title: [rows.pop(name) for name in names if name in rows] for title, names in _GROUPS.items()
        }
        for title, listed in (groups | {"Other": list(rows.values())}).items():
            if listed:
                with formatter.section(title):
                    formatter.write_dl(listed)


def study_flags(
    *, job_only: bool = False, also: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Callback], Callback]:
    """Adds a flag to the command for each field of `Options`."""
    chosen = (f for f in flag_fields() if f.metadata["flag"].describes_job or f.name in also or not job_only)
    return stacked(*(_click_option(f) for f in chosen if f.name not in without))


def _click_option(option: dataclasses.Field[Any]) -> Callable[[Callback], Callback]:
    flag, name = option.metadata["flag"], flag_name_of(option)
    if option.type is bool:
        spelling = f"--{name}/--no-{name}" if option.default else f"--{name}"
        return click.option(spelling, is_flag=True, default=option.default, help=flag.help)
    numbers: dict[Any, Any] = {int: _Count(), int | None: _Count(), float | None: _Mean()}
    kind = choice(*flag.choices) if flag.choices else numbers.get(option.type, str)
    repeats: dict[str, Any] = {"multiple": True} if option.name == "fix" else {"default": option.default}
    return click.option(f"--{name}", option.name, type=kind, metavar=flag.metavar, help=flag.help, **repeats)
