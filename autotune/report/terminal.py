"""Shows a study in the terminal. A TTY gets live progress, and a log gets a plain line for each trial."""

import os
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress as Spinners
from rich.progress import SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from autotune.knobs.config import KNOBS, Config
from autotune.records.best import Best
from autotune.records.protocol import Progress
from autotune.records.result import Budget, Point, Result
from autotune.records.study import Study, Trial
from autotune.report import wording
from autotune.report.knob_effects import knob_effects
from autotune.report.padding import real_speed
from autotune.report.why import limits, steps_to_winner
from autotune.trainers.export import export, script_changes
from autotune.trainers.resume_notes import harm_warnings
from autotune.units import format_gib, format_seconds, signed_gib

FRONT_POINTS = 6


def _marked(result: Result, text: str) -> str:
    return f"~{text}" if result.extrapolated else text


def _few_of_front(study: Study) -> dict[int, Point]:
    """Returns the winner, the fastest point, and points that are spread evenly from the leanest on."""
    front, winner = study.front, study.recommendation.winner
    if len(front) <= FRONT_POINTS:
        return dict(enumerate(front, start=1))
    own = front.index(winner) if winner in front else len(front) - 1
    memories = np.array([point.result.memory for point in front])
    spread = np.linspace(memories[0], memories[own], FRONT_POINTS - 1)
    rows = {*np.abs(memories[:, None] - spread).argmin(axis=0).tolist(), own, len(front) - 1}
    return {row + 1: front[row] for row in sorted(rows)}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stops printing, as after `| head`. The study goes on, because its files are its result."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Terminal:
    def __init__(self) -> None:
        # FORCE_COLOR is often set on clusters, and must not put control codes in a Slurm log.
        self.live = sys.stdout.isatty()
        self.console = _Console(
            force_terminal=self.live,
            markup=False,
            highlight=False,
            emoji=False,
            width=None if self.live else 200,
        )

    def say(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(wording.printable(text), style), soft_wrap=True)

    def summary(self, study: Study, folder: Path, files: list[str]) -> None:
        recommendation, winner = study.recommendation, study.recommendation.winner
        if study.setup.backend != "predict":
            self.say(f"\nThe search stopped because {recommendation.stopped_because}.")
        if winner:
            self.say(f"\nWinner: {study.label(winner.config)}", "bold")
            step = f", {format_seconds(step_s)} per step" if (step_s := winner.result.step_time_s) else ""
            mfu = f", MFU {share}" if (share := wording.mfu(study, winner.result)) else ""
            evidence = wording.evidence(winner.result)
            self.say(f"  {wording.figures(winner.result)}{step}{mfu} ({evidence}).")
            if real := real_speed(study.setup.job, winner.result.speed):
                self.say(f"  {real}", "bold")
            self.say(f"  {wording.comparison(study)}", "bold")
            self.say(f"  {wording.headroom(study, winner)}")
            for line in filter(None, [wording.proxy_figures(study, winner.config), wording.started(study)]):
                self.say(f"  {line}")
            for name, point in wording.other_choices(study).items():
                self.say(f"  {name}: {wording.describe(point, study)}")
            if winner.result.speed:  # A trace has memory only.
                self._why(study)
                self._worth(study, winner)
                self._front(study)
            self._legend(study)
            self._confirmation(study)
            if study.setup.target:
                self._export(Best.of(study.setup, winner), study.setup.target)
        self.say(f"\nFiles in {folder}: {', '.join(files)}")
        for line in reversed(wording.caveats(study)):  # The gravest comes last, next to the prompt.
            self.say(line, "bold red" if line.startswith(("DISQUALIFIED", "DO NOT")) else "yellow")
        if advice := wording.confirm_advice(study):
            self.say(advice, "bold")

    def _why(self, study: Study) -> None:
        if steps := steps_to_winner(study):
            self.say("\nWhat changes from the baseline, and what each step is predicted to be worth:")
        for step in steps:
            first, *rest = [*step.changes, step.reason]
            self.say(f"  {step.gain:>+7.1%}  {signed_gib(step.memory_gib):>11}  {first}")
            for line in rest:
                self.say(f"{'':24}{line}", "dim" if line == step.reason else "")
        if lines := limits(study):
            self.say("\n  ".join(["\nWhat limits the winner now:", *lines]))

    def _worth(self, study: Study, winner: Point) -> None:
        headlines = [name for name, knob in KNOBS.items() if knob.headline]
        effects = [effect for effect in knob_effects(study, winner, headlines) if effect.change]
        if not effects:
            return
        self.say("\nWhat these knobs would do to the winner. The report has the others:")
        table = self._table(("speed", "memory"), ("evidence", "change"))
        for effect in effects:
            failed, where = effect.note.startswith("Failed"), f" (in {effect.base})" if effect.base else ""
            change = f"{effect.knob}: {effect.value} -> {effect.change}{where}"
            figures = (f"{effect.speed_share:+.1%}", signed_gib(effect.memory_gib or 0))
            note = f". {effect.note}" if failed else effect.note
            table.add_row(*(("", "") if failed else figures), effect.evidence, change + note)
        self._show(table)

    def _table(self, figures: Sequence[str], words: Sequence[str]) -> Table:
        table = Table(box=box.SIMPLE_HEAD if self.live else None, show_edge=False)
        for title in figures:
            table.add_column(title, justify="right", no_wrap=True)
        for title in words:
            table.add_column(title)
        return table

    def _show(self, table: Table) -> None:
        if self.live:
            self.console.print(table)
            return
        for line in self.console.render_lines(table, pad=False):
            self.say("".join(segment.text for segment in line).rstrip())

    def _front(self, study: Study) -> None:
        shown, count = _few_of_front(study), len(study.front)
        which = (
            f"{len(shown)} of the Pareto front's {count} points" if len(shown) < count else "The Pareto front"
        )
        self.say(f"\n{which}, from the least memory to the most ({study.setup.evidence}):")
        table = self._table(("#", "tokens/s/GPU", "peak memory"), ("", "config"))
        for number, point in shown.items():
            won = point == study.recommendation.winner
            note = "winner" if won else "" if study.setup.budget.admits(point.result) else "over budget"
            speed = _marked(point.result, wording.speed(point.result.speed))
            cells = (str(number), speed, format_gib(point.result.memory), note, study.label(point.config))
            table.add_row(*cells, style="bold" if won else "dim" if note else "")
        self._show(table)
        if study.recommendation.winner not in study.front:
            self.say(
                "  The winner is not listed: a less simple config is about as fast, in less memory.", "dim"
            )
        if any(point.result.extrapolated for point in study.front):
            self.say(
                "  ~ marks a speed that is extrapolated from short steps to the real global batch.", "dim"
            )

    def _legend(self, study: Study) -> None:
        points = (
            *_few_of_front(study).values(),
            *filter(None, [study.recommendation.winner]),
            *study.recommendation.named.values(),
        )
        names = defaultdict(list)
        for word, knob in wording.legend([point.config for point in points]):
            names[word].append(knob.name)
        words = [f"`{word}` is {' or '.join(knobs)}" for word, knobs in names.items()]
        self.say(textwrap.fill(f"In these names, {', '.join(words)}.", 110, break_on_hyphens=False), "dim")

    def _export(self, best: Best, target: str) -> None:
        exported = export(best, target)
        if exported.diff:
            self.say(f"\nChanges to your arguments:\n{script_changes(best, exported)}")
        for warning in exported.warnings:
            if warning not in harm_warnings(best):  # Those are printed last, with the caveats.
                self.say(warning, "yellow")

    def _confirmation(self, study: Study) -> None:
        recommendation = study.recommendation
        if gaps := wording.against_projections(study):
            self.say("\n  ".join(["\nThe projections were off by:", *gaps]))
        if recommendation.finalists:
            where = "as proxies" if study.setup.projects else "at the real global batch"
            self.say(f"\nThe finalists were repeated {where}. These are their tokens/s/GPU.")
            self.say(wording.ties(recommendation.noise))
        for finalist in recommendation.finalists:
            speeds = " / ".join(map(wording.speed, finalist.speeds))
            self.say(f"  {speeds}  {'tied  ' if finalist.tied else 'slower'}  {study.label(finalist.config)}")
        if any(check.status != "not tried" for check in recommendation.winner_checks):
            self.say("\nChecks of the winner:")
            for check in recommendation.winner_checks:
                self.say(f"  {check.name}: {check.status}. {check.detail}")


class TrialLines:
    """Watches a study. It shows a spinner for each running trial, and prints a line when the trial ends."""

    def __init__(self, terminal: Terminal, budget: Budget, folder: Path) -> None:
        self._terminal, self._budget, self._folder = terminal, budget, folder
        self._first: Config | None = None  # Later trials name only the held knobs in which they differ.
        self._tasks: dict[int, TaskID] = {}
        self.spinners = Spinners(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[phase]:<18} {task.description}", markup=False),
            console=terminal.console,
            transient=True,
            disable=not terminal.live,
        )

    def resumed(self, trials: list[Trial]) -> None:
        if done := sum(trial.conclusive for trial in trials):
            self._terminal.say(f"Continuing in {self._folder}, which holds {done} finished trials.")

    def started(self, number: int, role: str, label: str) -> None:
        self._tasks[number] = self.spinners.add_task(f"trial {number} {role}: {label}", phase="starting")

    def progressed(self, number: int, progress: Progress) -> None:
        step = f", step {progress.steps_done + 1}" if progress.phase in ("warmup", "timed") else ""
        self.spinners.update(self._tasks[number], phase=progress.phase + step)

    def estimated(self, startup_s: float, remaining_s: float) -> None:
        if remaining_s > 0:
            launch, rest = format_seconds(startup_s), format_seconds(remaining_s)
            self._terminal.say(f"    A launch takes {launch} here, so roughly {rest} is left.", "dim")

    def finished(self, trial: Trial) -> None:
        self.spinners.remove_task(self._tasks.pop(trial.number))
        result, failure = trial.result, trial.result.failure
        outcome = wording.outcome(result, self._budget)
        shown = "" if failure or trial.role == "check" else _marked(result, wording.figures(result))
        shown += " (projected)" if shown and trial.proxy else ""
        shown = ", ".join(filter(None, [shown, outcome if outcome != "ok" or not shown else ""]))
        self._first = self._first or trial.config
        label = trial.config.label(self._first)
        line = f"trial {trial.number:>2} {trial.role:<8} {trial.wall_s:>4.0f} s  {shown:<32}  {label}"
        self._terminal.say(line, "red" if failure else "")
        if failure and failure.cause != "interrupted":
            rank = "" if failure.rank is None else f"rank {failure.rank}: "
            self._terminal.say(f"    {rank}{' '.join(failure.message.split())[:300]}")
            for name, value in (
                ("log", failure.log and self._folder / failure.log),
                ("rerun", failure.rerun),
            ):
                if value:
                    self._terminal.say(f"    {name}: {value}", "dim")
