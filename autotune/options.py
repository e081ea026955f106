"""Lists the flags of a study once. The command line and `autotune.tune` are both built from this list."""

# ruff: noqa: RUF009 (`_flag` returns a `dataclasses.field`, and no shared default)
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
    """Holds how the command line shows and parses a field."""

    help: str
    metavar: str | None
    choices: tuple[str, ...] = ()
    describes_job: bool = False  # if so, `autotune predict` takes it too
    name: str | None = None  # the flag's name, if it differs from the field's


def _flag(metavar: str | None, help: str, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(help, metavar, **more)})


_job = partial(_flag, describes_job=True)
_PRECISIONS = ("bf16", "fp16", "fp8", "fp8-tensorwise", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4")
_BACKENDS = ("auto", "cuda", "cpu", "predict")


@dataclass(frozen=True)
class Options:
    model: str | Path | None = _job("NAME", "A preset, a config.json, its folder or a hub id.")
    gpus: int | None = _job("N", "The number of GPUs in the training run.")
    _: KW_ONLY
    gpu_type: str | None = _job("TYPE", "A name or a YAML file. [detected, else h100-80gb]")
    gpus_per_node: int | None = _job("N", "[detected, else the GPU type's usual]")
    seq_length: int | None = _job("N", "[the model's usual]")
    global_batch_size: int | None = _job("N", "[the model's usual]")
    optimizer: str | None = _job("NAME", "adam or muon. [adam]", choices=("adam", "muon"))
    precision: str | None = _job(
        "NAME", "bf16, fp16, fp8, fp8-delayed, fp8-blockwise, mxfp8 or nvfp4. [bf16]", choices=_PRECISIONS
    )
    lora_rank: int | None = _job("N", "Train only LoRA adapters, of this rank.")
    lora_targets: str | Sequence[str] | None = _job("A,B", "Like linear_qkv,linear_fc1. [attention and MLP]")
    packed: bool = _job(None, "A row holds several separate documents.", default=False)
    mean_length: float | None = _job("N", "The documents' mean tokens. [a whole row]")
    data: str | Path | None = _job("FILE", "A FASTA or JSONL file, for the documents' lengths.")
    from_file: str | Path | None = _job("FILE", "Your run's arguments, log or config.", name="from")
    vocab_size: int | None = _job("N", "If your tokenizer is unreadable. [the model's]")
    memory_budget: str | None = _job("SIZE", "The limit per GPU, like 72GiB or 90%. [90%]")
    host_memory_budget: str | None = _job("SIZE", "The limit per node. [90% of its memory]")
    fix: Mapping[str, Any] | Sequence[str] | None = _job("KNOB=VALUE", "Hold a knob at a value. Repeatable.")

    space: str | Path = _flag("NAME", "default, memory, fp32-gradients or a file.", default="default")
    baseline: str | Path | None = _flag("FILE", "Your config, as YAML or an export. [the default baseline]")
    target: str | None = _flag("TRAINER", "megatron-lm, bridge, ms-swift, nemo2, nemo1 or bionemo.")
    new_run: bool = _flag(None, "No checkpoint has to resume, so every knob is free.", default=False)
    backend: str = _flag(
        "NAME",
        "cuda, cpu or predict. [auto: cuda if it can]",
        default="auto",
        choices=_BACKENDS,
    )
    python: str | Path | None = _job("PATH", "The Python that runs trials. [yours]")
    measure_on: int | None = _flag("N", "Measure on N GPUs, and project to --gpus.")
    trials: int | None = _flag("N", "The limit on search trials. [16]")
    time_budget: str | None = _flag("TIME", "The limit for the whole study, like 30m.")
    sampler: str = _flag("NAME", "guided, tpe, nsga2, gp or random.", default="guided")
    confirm: bool = _flag(None, "Repeat the finalists and check the winner.", default=True)
    checkpoint: bool = _flag(None, "Test that the winner can save and load.", default=True)
    reuse_processes: bool = _flag(None, "Run many trials in one launch.", default=True)
    startup_timeout: str | None = _job("TIME", "How long a launch may take to start.")
    run_setup: bool = _job(None, "Really run your script's set-up steps.", default=False)
    step_timeout: str | None = _flag("TIME", "How long one step of a trial may take.")
    seed: int = _flag("N", "Seeds weights, data and samplers. [0]", default=0)
    out: str | Path | None = _flag("DIR", "The study's folder. The same command continues there.")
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
            if option.name == "lora_targets" and isinstance(value, list | tuple):
                value = ",".join(value)  # A repeated flag would keep only the last target.
            if isinstance(value, bool):
                if value or option.default:  # a switch that is off by default has no `--no-` form
                    words.append(f"--{name}" if value else f"--no-{name}")
            elif value is not None:
                words += [f"--{name}={each}" for each in (value if isinstance(value, tuple) else [value])]
        return [*words, "--", *self.command] if self.command else words

    def shortest_command_line(self) -> list[str]:
        """Returns the same without the flags that are at their defaults."""
        defaults = Options().command_line()
        flags = [
            word for word in dataclasses.replace(self, command=()).command_line() if word not in defaults
        ]
        return [*flags, "--", *self.command] if self.command else flags


def flag_fields() -> list[dataclasses.Field[Any]]:
    return [option for option in dataclasses.fields(Options) if "flag" in option.metadata]


def flag_name_of(option: dataclasses.Field[Any]) -> str:
    return option.metadata["flag"].name or option.name.replace("_", "-")
