"""The interface behind which each kind of evidence is produced.

`predicted.py`, `traced.py`, `measured.py` and `projected.py` each hold one implementation.
"""

from abc import ABC, abstractmethod

from autotune.predictor.predict import predict_config
from autotune.records.result import Result
from autotune.records.study import Setup, Trial
from autotune.study.trial_spec import TrialSpec, trial_job


class Executor(ABC):
    slots = 1  # how many trials it can run side by side
    # An executor whose evidence costs nothing lists all its trials here. Otherwise a sampler chooses them.
    listed: list[TrialSpec] | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def evaluate(self, number: int, spec: TrialSpec) -> Result:
        """Returns the figures or the failure of the trial with this number."""

    def predict(self, spec: TrialSpec) -> Result:
        return predict_config(trial_job(self.setup, spec), spec.config, self.setup.software).result()

    def run(self, number: int, spec: TrialSpec) -> Trial:
        return Trial(
            number=number,
            role=spec.role,
            config=spec.config,
            subject=spec.subject,
            saves=spec.saves,
            loads=spec.loads,
            job=trial_job(self.setup, spec),
            result=self.evaluate(number, spec),
            predicted=self.predict(spec),
            search_id=self.setup.search_id,
        )

    def cancel(self) -> None:  # noqa: B027
        """Ends the running trials. It must be safe to call from a signal handler."""

    def close(self) -> None:  # noqa: B027
        """Releases whatever was kept from one trial to the next."""
