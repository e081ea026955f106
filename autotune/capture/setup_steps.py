"""Which steps `--run-setup` really runs. A first run in the sandbox has shown where the launcher is."""

from dataclasses import dataclass
from pathlib import Path

from autotune.capture.steps import Line, Position, Step, is_before


@dataclass(frozen=True)
class SetupSteps:
    launcher: Position
    step_lines: frozenset[Line]  # The first run saw a side effect on each of these.
    # The commands that came first on the launcher's own line, as in `prepare && torchrun`.
    seen_before: frozenset[Line] = frozenset()
    # The files that were written and closed again before the launcher. Any other may be the last run's log.
    finished_files: frozenset[str] = frozenset()
    training_script: str | None = None  # A branch that the first run did not take may start it too.

    def includes(self, line: Line, job: Step | None) -> bool:
        """A batch job's steps count only if that job holds the launcher."""
        if job and job.line.position != self.launcher[: len(job.line.position)]:
            return False
        return is_before(line.position, self.launcher) or line in self.seen_before

    def may_overwrite(self, file: str) -> bool:
        return file in self.finished_files or not Path(file).exists()
