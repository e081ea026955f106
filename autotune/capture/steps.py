"""Describes the lines of a launch script, and the steps on them that were skipped."""

import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

LINE_PREFIX = "/autotune/line/"  # as in bash_env.sh
# A skipped program prints this where the script reads its output. It is no number, flag or file.
PLACEHOLDER = "@skipped-step-{}@"
PLACEHOLDERS = re.compile(PLACEHOLDER.format(r"(\d+)"))

# A position is a command of the outermost script, then a command of the function or script that this calls,
# and so on. Each is its line's number and its text.
Position = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Line:
    position: Position = ()
    place: str = ""  # such as `train.sh:12`
    previous: "Line | None" = field(default=None, compare=False, repr=False)  # in its shell, or its parent's

    @property
    def text(self) -> str:
        return self.position[-1][1] if self.position else ""

    def next(self, message: str, shell: Position) -> tuple[Self, str]:
        """Reads a message of bash_env.sh from a shell that was started at `shell`. Also returns the file."""
        numbers, file, text = message.removeprefix(LINE_PREFIX).split("|", 2)
        own, *callers = (int(number) for number in re.findall(r"\d+", numbers))
        known = self.position[len(shell) :]
        calls = [
            known[depth] if depth < len(known) and known[depth][0] == number else (number, "")
            for depth, number in enumerate(reversed([number for number in callers if number]))
        ]
        place = f"{file}:{own}" if file else self.place  # `bash -c` has no file.
        return type(self)((*shell, *calls, (own, text)), place, self), file

    @cached_property
    def _history(self) -> set[Position]:
        found, line = set(), self.previous
        while line:
            found.add(line.position)
            line = line.previous
        return found

    def comes_after(self, position: Position) -> bool:
        """Says whether the command at `position` stands on an earlier line, or had begun before this one.

        A command that calls this one, such as `train > train.log`, is neither.
        """
        for depth, (ours, theirs) in enumerate(zip(self.position, position, strict=False)):
            if ours != theirs:
                return theirs[0] < ours[0] or position[: depth + 1] in self._history
        return False


@dataclass(eq=False)
class Step:
    line: Line
    words: list[str]  # the program and its arguments, or nothing for a shell's redirect
    job: "Step | None" = None  # the `sbatch` whose batch script it is in
    was_started: bool = False  # It ran, but its changes were discarded.
    written: set[str] = field(default_factory=set)  # the files that it made in the shadow
    was_relied_on: bool = False  # The script read its output, or a file that it names.
    is_destructive: bool = False  # It tried to remove or alter a real file, or to connect somewhere.

    @property
    def command(self) -> str:
        return shlex.join(self.words) or f"writing {', '.join(sorted(self.written))}"
