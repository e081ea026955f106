"""The probe's report on a launch command. It holds the user's secrets, so it is never stored."""

import os
from collections.abc import Sequence
from typing import Any

from autotune.redaction import Redactor
from autotune.schema import Record


class SkippedStep(Record):
    """A step of the launch script that has side effects, and so did not run."""

    place: str  # such as `train.sh:12`; empty for a command that is no script
    command: str


class Captured(Record):
    trainer: str  # a name in the registry
    python: str
    arguments: tuple[str, ...]  # Python's options, the script, and the script's arguments
    cwd: str
    env: dict[str, str | None]  # the variables that the command set, or unset (None)
    gpus: int | None
    gpus_per_node: int | None
    script: str
    megatron_folder: str
    megatron_version: str
    own_layers: dict[str, str]  # the user's own module classes, each with its file

    values: dict[str, Any]  # the arguments as the user's Megatron parsed them
    typed: tuple[str, ...] = ()  # the command line that it parsed
    flags: tuple[str, ...] = ()  # every flag that its parser knows
    own_flags: tuple[str, ...] = ()  # the flags that the script added to the parser
    vocab_size: int | None = None  # from the tokenizer
    tokenizer_error: str = ""
    srun_options: tuple[str, ...] = ()

    skipped: tuple[SkippedStep, ...] = ()  # the steps before the launcher that did not run
    notes: tuple[str, ...] = ()  # what the user is told about those steps, and about other launches
    lacks: tuple[str, ...] = ()  # a sentence for each thing that a trial would need from a skipped step

    def redactor(self, command: Sequence[str] = ()) -> Redactor:
        """Returns a redactor that knows the secrets in the script's environment and arguments."""
        env = {name: value for name, value in self.env.items() if value}
        return Redactor({**os.environ, **env}, [*command, *self.arguments])
