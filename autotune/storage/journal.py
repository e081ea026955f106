"""Stores the Optuna study in an append-only journal, which survives a kill at any moment."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from autotune.errors import AutotuneError
from autotune.files import writing
from autotune.knobs.config import KNOBS, Config
from autotune.records.outages import reclassify
from autotune.records.result import changes_of
from autotune.records.study import Setup, Trial
from autotune.storage import format1, params

STUDY_NAME = "autotune"
# optuna-dashboard reads constraints only from this list, which `set_constraint` no longer writes.
CONSTRAINT_LIST = "constraints"


class _NoLock(JournalFileOpenLock):
    """The folder's lock already admits one writer, and Optuna's own lock would outlive a killed writer."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _JournalFile(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), lock_obj=_NoLock(str(path)))
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._path):
            super().append_logs(logs)


class Journal:
    """The record of a study's trials, for the driver's main thread only. With no path it lives in memory."""

    def __init__(self, path: Path | None, setup: Setup, knobs: params.Distributions | None = None) -> None:
        """`knobs` are the knobs that the search varies. They become Optuna's parameters."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.setup = setup
        self._storage: BaseStorage = _open(path) if path else InMemoryStorage()
        self.study = create_study(self._storage)
        self._study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        frozen = self.study.get_trials(deepcopy=False)
        self.trials = _finished(frozen)
        stored = {
            name: each for trial in frozen for name, each in trial.distributions.items() if name in KNOBS
        }
        # A stored parameter keeps its distribution. Earlier releases wrote a fixed set, which stays as it is.
        self._distributions = stored if stored.keys() == set(format1.KNOBS) else {**(knobs or {}), **stored}
        recorded = {trial.number: trial for trial in self.trials}
        for number in [trial.number for trial in frozen if trial.state == TrialState.RUNNING]:
            if number in recorded:
                self._close(recorded[number])
            else:
                self.study.tell(number, state=TrialState.FAIL)

    def start(self, config: Config) -> int:
        """Records that a trial of this config has started, and returns its number."""
        parameters = params.parameters(config, self._distributions)
        attributes = {params.CONFIG: changes_of(config)}
        self.study.add_trial(
            optuna.create_trial(state=TrialState.RUNNING, user_attrs=attributes, **parameters)
        )
        return self.study.get_trials(deepcopy=False)[-1].number

    def finish(self, trial: Trial) -> None:
        # This one record makes the trial finished. After a kill, the rest is redone from it.
        self._storage.set_trial_user_attr(self._id(trial), params.RECORD, trial.model_dump(mode="json"))
        self.trials = reclassify([*self.trials, trial])
        self._close(trial)

    def restore(self, trials: Sequence[Trial]) -> None:
        """Fills an empty journal, with each trial under its own number."""
        by_number = {trial.number: trial for trial in trials}
        for number in range(max(by_number) + 1):
            self.start(by_number.get(number, trials[0]).config)
            if number in by_number:
                self.finish(by_number[number])
            else:  # a kill had cut it short
                self.study.tell(number, state=TrialState.FAIL)

    def _close(self, trial: Trial) -> None:
        if not trial.conclusive or trial.role == "check":  # neither has the job's speed or memory
            self.study.tell(trial.number, state=TrialState.PRUNED if trial.result.ok else TrialState.FAIL)
            return
        constraints = params.constraints(trial.result, self.setup.budget)
        self._storage.set_trial_system_attr(self._id(trial), CONSTRAINT_LIST, list(constraints.values()))
        with warnings.catch_warnings(
            action="ignore"
        ):  # Optuna warns of constraints that were set before a kill
            live = optuna.Trial(self.study, self._id(trial))
            for name, value in constraints.items():
                live.set_constraint(name, value)
        self.study.tell(trial.number, params.objectives(trial.result, self.setup.job))

    def _id(self, trial: Trial) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, trial.number)


def create_study(storage: BaseStorage, name: str = STUDY_NAME) -> optuna.Study:
    study = optuna.create_study(
        storage=storage, study_name=name, directions=params.DIRECTIONS, load_if_exists=True
    )
    if study.metric_names is None:
        with warnings.catch_warnings(action="ignore"):  # Optuna marks this call as experimental
            study.set_metric_names(list(params.OBJECTIVES))
    return study


def _finished(trials: Iterable[FrozenTrial]) -> list[Trial]:
    records = (trial.user_attrs[params.RECORD] for trial in trials if params.RECORD in trial.user_attrs)
    return reclassify([Trial.model_validate(record) for record in records])


def read_trials(path: Path) -> list[Trial]:
    """Reads the finished trials without changing the file. A damaged file gives none."""
    if not path.is_file():
        return []
    try:
        storage = JournalStorage(_JournalFile(path))
        return _finished(storage.get_all_trials(storage.get_study_id_from_name(STUDY_NAME)))
    except (ValueError, KeyError, TypeError):
        return []


def _open(path: Path) -> JournalStorage:
    if path.exists():  # a record is whole once its newline is written
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    try:
        return JournalStorage(_JournalFile(path))
    except (ValueError, KeyError, TypeError) as error:
        raise AutotuneError(
            f"{path} is damaged before its last record: {error}. Choose another --out."
        ) from None
