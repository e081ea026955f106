"""Holds what capture knows about each process of the command, and about each launch."""

from dataclasses import dataclass, field

from autotune.capture.programs import Command
from autotune.capture.steps import Line, Position, Step


@dataclass
class Launch:
    """A launch is a Python command that may be the training."""

    step: Step
    command: Command
    pid: int
    is_certain: bool  # It looks like training, and is not merely the next Python to try.
    open_files: set[str]  # The script had these open for writing as the launch began.
    steps_before: int  # how many steps had been noted by then
    status: int | None = None


@dataclass
class Process:
    """A child starts with a copy of its parent's."""

    line: Line = field(default_factory=Line)
    shell: Position = ()  # where its shell was started
    words: tuple[str, ...] = ()  # These are its program's arguments, unless that is a shell.
    is_subshell: bool = False  # It was forked, and has begun no command of its own yet.
    output_is_read: bool = False  # It runs within `$(...)`.
    is_sink: bool = False  # It runs within `>(...)`, and so receives the script's output.
    job: Step | None = None
    tasks: int = 1  # If it is the first task of an `srun`, this is that step's number of tasks.
    launch: Launch | None = None
    is_real: bool = False  # It is a step of `--run-setup`, or was started by one.
