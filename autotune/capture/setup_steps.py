"""Decides which steps `--run-setup` really runs, after a run in the sandbox has found the launcher."""

from dataclasses import dataclass
from pathlib import Path

from autotune.capture.steps import Line, Step


@dataclass(frozen=True)
class SetupSteps:
    launchers: tuple[Line, ...]  # every line that may start the training
    step_lines: frozenset[Line]  # The first run saw a side effect on each of these.
    # The files that were written and closed again before the launcher. Any other may be the last run's log.
    finished_files: frozenset[str] = frozenset()
    training_script: str | None = None  # A branch that the first run did not take may start it too.

    def includes(self, line: Line, job: Step | None) -> bool:
        """A batch job's steps count only if that job holds the launcher."""
        within = job.line.position if job else ()
        return all(
            launcher.position[: len(within)] == within and launcher.comes_after(line.position)
            for launcher in self.launchers
        )

    def may_overwrite(self, file: str) -> bool:
        return file in self.finished_files or not Path(file).exists()
