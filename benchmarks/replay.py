"""Runs the product's own study loop against something other than real ranks."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from autotune.knobs.config import Config
from autotune.records.result import Result
from autotune.records.study import Setup, Trial
from autotune.search.baseline import default_baseline
from autotune.search.sampler import CandidateSampler, Proposal
from autotune.space.candidates import Candidates
from autotune.storage.journal import Journal
from autotune.study.executor import Executor
from autotune.study.scheduler import Scheduler
from autotune.study.search_loop import search
from autotune.study.trial_spec import TrialSpec


class PredictedOrder(CandidateSampler):
    """Learns nothing: the fastest untried config that is predicted to fit, then the others."""

    def choose(self, results, pending, untried):
        candidates = self.candidates
        return Proposal(int(untried[np.lexsort((-candidates.speed[untried], ~candidates.fits[untried]))[0]]))


class ReplayExecutor(Executor):
    """Answers one trial at a time, so a result is revealed only once its config has been proposed."""

    def __init__(self, setup: Setup, reveal: Callable[[Config], Result]) -> None:
        super().__init__(setup)
        self._reveal = reveal

    def evaluate(self, number: int, spec: TrialSpec) -> Result:
        return self._reveal(spec.config)

    def predict(self, spec: TrialSpec) -> Result:
        """Only reports read a trial's prediction, so the benchmarks save its time."""
        return Result(evidence="predicted", backend="predict")


class ReplayScheduler(Scheduler):
    def _in_outage(self) -> bool:
        """A published failure has no log, so failures that look alike prove nothing."""
        return False


def replay(
    candidates: Candidates,
    sampler: CandidateSampler,
    reveal: Callable[[Config], Result],
    *,
    trials: int,
    exhaustive: bool = False,
    until: Callable[[Trial], bool] = lambda trial: False,
) -> list[Trial]:
    setup = Setup(
        job=candidates.table.job, backend="cuda", software=candidates.table.software, budget=candidates.budget
    )

    def on_finish(trial: Trial) -> None:
        if until(trial):
            scheduler.stop("the benchmark has its answer")

    with closing(ReplayScheduler(Journal(None, setup), ReplayExecutor(setup, reveal))) as scheduler:
        scheduler.on_finish = on_finish
        search(
            scheduler,
            sampler,
            lambda points: default_baseline(candidates, points),
            trials=trials,
            exhaustive=exhaustive,
        )
    return scheduler.trials
