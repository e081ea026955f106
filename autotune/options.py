"""The flags of a study, listed once: the command line and `autotune.tune` are both made from this."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.units import parse_duration

DEFAULT_BUDGET = "90%"


class Flag(NamedTuple):
    """How the command line shows and parses a field."""

    help: str
    metavar: str | None
    choices: tuple[str, ...]
    describes_job: bool  # so `autotune predict` takes it too
    name: str | None  # where that is not the field's


def _flag(metavar: str | None, help: str, *choices: str, job: bool = False, name: str | None = None) -> Any:
    return {"flag": Flag(help, metavar, choices, job, name)}


_job = partial(_flag, job=True)


@dataclass(frozen=True)
class Options:
    model: str | Path | None = field(
        default=None, metadata=_job("NAME", "A preset, a config.json, its folder or a hub id.")
    )
    gpus: int | None = field(default=None, metadata=_job("N", "GPUs that the training run uses."))
    _: KW_ONLY
    gpu_type: str | None = field(
        default=None, metadata=_job("TYPE", "A name or a YAML file. [detected, else h100-80gb]")
    )
    gpus_per_node: int | None = field(
        default=None, metadata=_job("N", "[detected, else the GPU type's usual]")
    )
    seq_length: int | None = field(default=None, metadata=_job("N", "[the model's usual]"))
    global_batch_size: int | None = field(default=None, metadata=_job("N", "[the model's usual]"))
    optimizer: str | None = field(default=None, metadata=_job("NAME", "adam or muon. [adam]", "adam", "muon"))
    precision: str | None = field(
        default=None,
        metadata=_job(
            "NAME",
            "bf16, fp16, fp8, fp8-delayed, fp8-blockwise, mxfp8 or nvfp4. [bf16]",
            *("bf16", "fp16", "fp8", "fp8-tensorwise", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4"),
        ),
    )
    from_file: str | Path | None = field(
        default=None, metadata=_job("FILE", "Megatron-LM arguments or log: job and baseline.", name="from")
    )
    vocab_size: int | None = field(
        default=None, metadata=_job("N", "Where your tokenizer is out of reach. [the model's]")
    )
    memory_budget: str | None = field(
        default=None, metadata=_job("SIZE", "For each GPU, like 72GiB or 90%. [90%]")
    )
    host_memory_budget: str | None = field(
        default=None, metadata=_job("SIZE", "For each node. [90% of its limit]")
    )
    fix: Mapping[str, Any] | Sequence[str] | None = field(
        default=None, metadata=_job("KNOB=VALUE", "Hold a knob at a value. Repeatable.")
    )

    space: str | Path = field(
        default="default", metadata=_flag("NAME", "default, memory, fp32-gradients or a file.")
    )
    baseline: str | Path | None = field(
        default=None, metadata=_flag("FILE", "Your config, as YAML or an export. [a default one]")
    )
    target: str | None = field(
        default=None,
        metadata=_flag("TRAINER", "Search only what megatron-lm, bridge, nemo2, nemo1 or bionemo can spell."),
    )
    new_run: bool = field(
        default=False, metadata=_flag(None, "No checkpoint has to resume, so every knob is free.")
    )
    backend: str = field(
        default="auto",
        metadata=_flag(
            "NAME",
            "auto, cuda, cpu or predict. [cuda with a GPU, else predict]",
            "auto",
            "cuda",
            "cpu",
            "predict",
        ),
    )
    python: str | Path | None = field(
        default=None, metadata=_job("PATH", "The interpreter that runs trials. [yours, if it has Megatron]")
    )
    measure_on: int | None = field(
        default=None, metadata=_flag("N", "Measure on N GPUs, and project to --gpus.")
    )
    trials: int | None = field(default=None, metadata=_flag("N", "Most trials before confirmation. [16]"))
    time_budget: str | None = field(default=None, metadata=_flag("TIME", "For the whole study, like 30m."))
    sampler: str = field(default="guided", metadata=_flag("NAME", "guided, tpe, nsga2, gp or random."))
    confirm: bool = field(default=True, metadata=_flag(None, "Repeat the finalists and check the winner."))
    checkpoint: bool = field(default=True, metadata=_flag(None, "Have the winner save and load one."))
    reuse_processes: bool = field(default=True, metadata=_flag(None, "Run many trials in one launch."))
    startup_timeout: str | None = field(
        default=None, metadata=_job("TIME", "For a trial, or your command, to start.")
    )
    run_setup: bool = field(default=False, metadata=_job(None, "Really run your script's set-up steps."))
    step_timeout: str | None = field(default=None, metadata=_flag("TIME", "For each step of a trial."))
    seed: int = field(default=0, metadata=_flag("N", "For the weights, the data and Optuna's samplers. [0]"))
    out: str | Path | None = field(
        default=None, metadata=_flag("DIR", "The study's folder. The same command continues there.")
    )
    command: Sequence[str] = ()  # the user's own launch command, which follows `--`

    @property
    def budget_text(self) -> str:
        """The memory budget as it was typed. Unlike its size in bytes, this is the same on every node."""
        return "".join((self.memory_budget or DEFAULT_BUDGET).lower().split())

    def seconds(self, name: str) -> float | None:
        """Returns the duration that the option with this name spells, if it is set."""
        text = getattr(self, name)
        return None if text is None else parse_duration(text)

    def fewer_gpus(self, gpus: int) -> int | None:
        """Returns how many GPUs trials run on, if that is fewer than the job's `gpus`."""
        if self.measure_on is not None and not 1 <= self.measure_on <= gpus:
            raise InputError(
                f"--measure-on must be from 1 to the job's {gpus:,} GPUs, not {self.measure_on:,}."
            )
        return None if self.measure_on == gpus else self.measure_on

    def command_line(self) -> list[str]:
        """Returns the flags that give these options again."""
        words = []
        for option in flag_fields():
            name, value = flag_name_of(option), getattr(self, option.name)
            if isinstance(value, bool):
                if value or option.default:  # a switch that is off by default has no `--no-` form
                    words.append(f"--{name}" if value else f"--no-{name}")
            elif value is not None:
                words += [f"--{name}={each}" for each in (value if isinstance(value, tuple) else [value])]
        return [*words, "--", *self.command] if self.command else words


def flag_fields() -> list[dataclasses.Field[Any]]:
    return [option for option in dataclasses.fields(Options) if "flag" in option.metadata]


def flag_name_of(option: dataclasses.Field[Any]) -> str:
    return option.metadata["flag"].name or option.name.replace("_", "-")
