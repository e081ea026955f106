"""The Optuna study, on an append-only journal that survives a kill at any moment."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.storages.journal._file import BaseJournalFileLock
from optuna.trial import TrialState

from autotune.errors import AutotuneError
from autotune.files import writing
from autotune.knobs.config import Config
from autotune.records.outages import reclassify
from autotune.records.study import Setup, Trial
from autotune.storage import params
from autotune.storage.format1 import DISTRIBUTIONS

STUDY_NAME = "autotune"
# optuna-dashboard reads constraints only from this list, which `set_constraint` no longer writes.
CONSTRAINT_LIST = "constraints"


class _NoLock(BaseJournalFileLock):
    """The folder's lock admits one writer already, and Optuna's own lock would outlive a killed one."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _JournalFile(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), lock_obj=_NoLock())
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._path):
            super().append_logs(logs)


class Journal:
    """Only the driver's main thread uses it. With no path it lives in memory."""

    def __init__(self, path: Path | None, setup: Setup) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.setup = setup
        self._storage: BaseStorage = _open(path) if path else InMemoryStorage()
        self.study = create_study(self._storage)
        self._study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        frozen = self.study.get_trials(deepcopy=False)
        self.trials = params.finished(frozen)
        recorded = {trial.number: trial for trial in self.trials}
        for number in [trial.number for trial in frozen if trial.state == TrialState.RUNNING]:
            if number in recorded:
                self._close(recorded[number])
            else:
                self.study.tell(number, state=TrialState.FAIL)

    def ask(self) -> tuple[int, Config]:
        """Starts a trial of the sampler's choice."""
        trial = self.study.ask(DISTRIBUTIONS)
        return trial.number, Config.parse(self._storage.get_trial_user_attrs(trial._trial_id)[params.CONFIG])

    def start(self, config: Config) -> int:
        """Starts a trial of this config."""
        self.study.add_trial(
            optuna.create_trial(
                state=TrialState.RUNNING,
                params=params.to_params(config),
                distributions=DISTRIBUTIONS,
                user_attrs={params.CONFIG: params.config_attribute(config)},
            )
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
        with warnings.catch_warnings(action="ignore"):  # about constraints set before a kill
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
        with warnings.catch_warnings(action="ignore"):  # marked experimental
            study.set_metric_names(list(params.OBJECTIVES))
    return study


def read_trials(path: Path) -> list[Trial]:
    """Without changing the file. A damaged one has none."""
    if not path.is_file():
        return []
    try:
        storage = JournalStorage(_JournalFile(path))
        return params.finished(storage.get_all_trials(storage.get_study_id_from_name(STUDY_NAME)))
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
