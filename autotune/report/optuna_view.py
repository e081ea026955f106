"""The study as optuna-dashboard shows it: a copy, so that the driver stays the journal's only writer.

An open tab never asks again for a trial that it has seen finished. So each trial holds only its own run's
figures, and what later trials decide, the front and the winner, goes in the list of best trials.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from autotune.files import write_atomic
from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.records.result import Point
from autotune.records.study import Study, Trial
from autotune.report import wording
from autotune.report.live import RunningTrial
from autotune.storage import params
from autotune.storage.journal import CONSTRAINT_LIST, STUDY_NAME, create_study
from autotune.storage.study_dir import STUDY_FILE, journal_file
from autotune.units import format_gib

NOTES_FILE = "dashboard-notes.json"
# optuna-dashboard keeps notes in study attributes with such keys. A trial's key has its number in the middle.
_NOTE_KEY = re.compile(r"dashboard:(?:(.+):)?(note_.+)")


def storage_of(study: Study, folder: Path, running: Sequence[RunningTrial]) -> InMemoryStorage:
    setup, storage = study.setup, InMemoryStorage()
    shown = create_study(
        storage, f"{setup.job}, within {format_gib(setup.budget.memory_gib)} ({setup.evidence})"
    )
    finished, active = {t.number: t for t in study.trials}, {t.number: t for t in running}
    journal = _journal_trials(folder / journal_file(setup))
    # A study.json that was copied without its journal still shows the knobs on which its trials differ.
    configs = [trial.config for trial in study.trials] or [Config()]
    varied = params.searched_knobs(ConfigTable.of(setup.job, setup.software, configs))
    written = datetime.fromtimestamp((folder / STUDY_FILE).stat().st_mtime)
    for number in range(max([*finished, *active], default=-1) + 1):
        start, end, knobs = None, None, varied
        if logged := journal.get(number):
            start, end, knobs = logged.datetime_start, logged.datetime_complete, logged.distributions
        if trial := finished.get(number):
            frozen, end = _finished(study, trial, knobs), end or written
            start = start or end - timedelta(seconds=trial.wall_s)
        elif now := active.get(number):
            frozen = optuna.create_trial(
                state=TrialState.RUNNING, **_parameters(setup.job, now.config, knobs)
            )
            start, end = datetime.fromtimestamp(now.started), None
        elif running and number > min(active):  # its folder is still being written
            frozen, end = optuna.create_trial(state=TrialState.RUNNING), None
        else:
            frozen = optuna.create_trial(
                state=TrialState.FAIL, user_attrs={"outcome": "its driver was killed"}
            )
            end = start or written
        frozen.datetime_start, frozen.datetime_complete = start or written, end
        shown.add_trial(frozen)
    return storage


def best_trials(study: Study, every: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Picks the dashboard's trials that are on the report's front and within the budget, winner first."""
    first = {trial.config: trial.number for trial in study.trials if trial.searched}
    winner = study.recommendation.winner

    def entry(point: Point) -> dict[str, Any]:
        trial = every[first[point.config]]
        place = {"key": "place", "value": "winner" if point == winner else "on the front"}
        pooled = params.objectives(point.result, study.setup.job)
        return trial | {"values": list(pooled), "user_attrs": [place, *trial["user_attrs"]]}

    # A leaner tie may have taken the winner's place on the front.
    points = [*study.front, *([winner] if winner and winner not in study.front else [])]
    fitting = [point for point in points if study.setup.budget.admits(point.result)]
    return [
        entry(point) for point in sorted(fitting, key=lambda point: (point != winner, -point.result.speed))
    ]


def notes_in(storage: InMemoryStorage, study: Study) -> dict[str, Any]:
    """Returns the notes to store, with each trial's number replaced by its lasting name."""
    names, notes = _lasting_names(storage, study), {}
    for key, value in storage.get_study_system_attrs(0).items():
        if note := _NOTE_KEY.fullmatch(key):
            notes[f"dashboard:{names[note[1]]}:{note[2]}" if note[1] else key] = value
    return notes


def restore_notes(storage: InMemoryStorage, study: Study, notes: dict[str, Any]) -> None:
    numbers = {name: number for number, name in _lasting_names(storage, study).items()}
    for key, value in notes.items():
        note = _NOTE_KEY.fullmatch(key)
        if note and not note[1]:
            storage.set_study_system_attr(0, key, value)
        elif note and note[1] in numbers:
            storage.set_study_system_attr(0, f"dashboard:{numbers[note[1]]}:{note[2]}", value)


def _lasting_names(storage: InMemoryStorage, study: Study) -> dict[str, str]:
    """Gives each trial a name that lasts, since a new predicted search numbers its configs anew."""
    if not study.setup.runs_trials:
        return {str(trial.number): str(trial.config) for trial in study.trials}
    kind = "proxy " if study.setup.projects else ""
    return {str(number): f"{kind}{number}" for number in range(storage.get_n_trials(0))}


def read_notes(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / NOTES_FILE).read_text("utf-8")))
    return {}


def write_notes(folder: Path, notes: dict[str, Any]) -> None:
    write_atomic(folder / NOTES_FILE, json.dumps(notes, indent=1))


def _journal_trials(path: Path) -> dict[int, FrozenTrial]:
    if not path.is_file():  # opening it would create it
        return {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        journal = optuna.load_study(
            study_name=STUDY_NAME, storage=JournalStorage(JournalFileBackend(str(path)))
        )
        return {trial.number: trial for trial in journal.get_trials(deepcopy=False)}
    return {}


def _finished(study: Study, trial: Trial, knobs: params.Distributions) -> FrozenTrial:
    setup, result = study.setup, trial.result
    violations = list(params.constraints(result, setup.budget).values())
    outcome = wording.outcome(result, setup.budget)
    if trial.role == "check" and result.ok:  # marked infeasible, so that no chart ranks it
        violations[0], outcome = 1.0, "ok; a check's figures are not the job's"
    facts = {"config": str(trial.config), "role": trial.role, "outcome": outcome}
    # A repeat on CPU ranks skips the steps that track memory, so it has that of the config's first trial.
    # A plain check there has none, and Optuna's only word for that is infinity.
    peaks = (
        t.result.peak_memory_gib
        for t in (trial, *study.trials)
        if t.config == trial.config and t.number <= trial.number
    )
    return optuna.create_trial(
        state=TrialState.COMPLETE if result.ok else TrialState.FAIL,
        values=[result.speed, next(filter(None, peaks), math.inf)] if result.ok else None,
        user_attrs=facts | {"evidence": wording.evidence(result)},
        system_attrs={CONSTRAINT_LIST: violations},
        **_parameters(setup.job, trial.config, knobs),
    )


def _parameters(job: Job, config: Config, in_journal: params.Distributions) -> dict[str, Any]:
    """Returns the journal's parameters, and any other knob that the config changes."""
    changed = {name: params.distribution_of(name, [value], job) for name, value in config.changes().items()}
    return params.parameters(config, {**changed, **in_journal})
