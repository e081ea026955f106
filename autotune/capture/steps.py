"""The lines of a launch script, and the steps on them that were skipped."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Self

LINE_PREFIX = "/autotune/line/"  # as in bash_env.sh
# A skipped program prints this where the script reads its output. It is no number, flag or file.
PLACEHOLDER = "@skipped-step-{}@"
PLACEHOLDERS = re.compile(PLACEHOLDER.format(r"(\d+)"))

# A position is the line in the outermost script, then the line in the function or script that this calls, and
# so on. Positions sort in the order in which the script reads.
Position = tuple[int, ...]


@dataclass(frozen=True)
class Line:
    position: Position = ()
    place: str = ""  # such as `train.sh:12`
    text: str = ""  # the command as it is written
    order: int = field(default=0, compare=False)  # how many commands its shell had begun before it

    def next(self, message: str, shell: Position) -> tuple[Self, str]:
        """Reads a message of bash_env.sh from a shell that was started at `shell`. Also returns the file."""
        numbers, file, text = message.removeprefix(LINE_PREFIX).split("|", 2)
        lines = [int(number) for number in re.findall(r"\d+", numbers) if number != "0"]
        place = f"{file}:{lines[0]}" if file and lines else self.place  # `bash -c` has no file.
        return type(self)((*shell, *reversed(lines)), place, text, self.order + 1), file


def is_before(position: Position, other: Position) -> bool:
    """Says whether a command ends before another begins. One that calls the other does not."""
    return position < other and position != other[: len(position)]


@dataclass(eq=False)
class Step:
    line: Line
    words: list[str]  # the program and its arguments, or nothing for a shell's redirect
    job: "Step | None" = None  # the `sbatch` whose batch script it is in
    was_started: bool = False  # It ran, but its changes were discarded.
    written: set[str] = field(default_factory=set)  # the files that it made in the shadow
    is_destructive: bool = False  # It tried to remove or alter a real file, or to connect somewhere.

    @property
    def command(self) -> str:
        return shlex.join(self.words) or f"writing {', '.join(sorted(self.written))}"
