"""Predicted evidence: nothing runs, and the study's trials are points of the predicted front."""

import numpy as np

from autotune.knobs.arrays import Rows
from autotune.knobs.config import KNOBS, Config
from autotune.predictor.predict import predict_config, predict_configs
from autotune.records.result import Result
from autotune.records.study import Setup
from autotune.search.problem import SearchProblem
from autotune.space.candidates import Candidates
from autotune.study.executor import Executor
from autotune.study.ranking import LEANER
from autotune.study.trial_spec import TrialSpec

# The predicted front has thousands of points, most of them a hair apart.
FRONT_POINTS = 20
FINEST = 1.005
# When nothing fits the card, the front is shown up to this multiple of the leanest config.
NEAR_LEANEST = 1.5


class PredictedExecutor(Executor):
    def __init__(self, problem: SearchProblem) -> None:
        super().__init__(problem.setup)
        baseline = problem.baseline()
        winner = problem.predicted_winner
        fastest = problem.fastest if problem.setup.ran_out_of_memory else winner
        configs = _worth_showing(problem.setup, problem.candidates, baseline, fastest)
        configs += [winner] if winner and winner not in configs else []
        self.listed = [
            TrialSpec(config, "baseline" if config == baseline else "search") for config in configs
        ]
        predictions = predict_configs(self.setup.job, configs, self.setup.software)  # faster than one by one
        self._predictions = dict(zip(configs, predictions, strict=True))

    def predict(self, spec: TrialSpec) -> Result:
        known = self._predictions.get(spec.config)
        return known.result() if known else super().predict(spec)

    def evaluate(self, number: int, spec: TrialSpec) -> Result:
        return self.predict(spec)


def _worth_showing(
    setup: Setup, candidates: Candidates, baseline: Config | None, winner: Config | None
) -> list[Config]:
    if winner:  # A faster config that lost is worth showing only if it is leaner, by validated means.
        own = predict_config(setup.job, winner, setup.software)
        lost = (candidates.speed >= own.tokens_per_s_per_gpu) & candidates.fits
        lean = candidates.memory <= (1 - LEANER) * own.peak_memory_gib
        for knob in KNOBS.values():
            if not knob.validated and knob.name not in winner.unvalidated:
                lean &= candidates.table.equals(knob.name, knob.default)
        candidates = candidates.take(np.flatnonzero(~lost | lean))
    if not len(candidates.table):
        return list(dict.fromkeys(filter(None, [baseline, winner])))
    front = candidates.front(candidates.host_fits)
    memory = candidates.memory[front]
    inside = front[candidates.fits[front]]
    beyond = front[(memory > setup.budget.memory_gib) & (memory <= setup.job.gpu.memory_gib)]
    rows = [*_thin(candidates, inside, FRONT_POINTS), *_thin(candidates, beyond, FRONT_POINTS // 4)]
    shown = rows or _thin(candidates, front[memory <= NEAR_LEANEST * candidates.memory.min()], FRONT_POINTS)
    if (exact := candidates.fastest(candidates.fits & candidates.table.full_precision)) is not None:
        shown.append(exact)  # a config that lowers precision is compared with this one
    shown[:0] = front[:1]  # the leanest, which thinning may have dropped
    shown += _beating(candidates, baseline, shown)
    return list(dict.fromkeys(filter(None, [baseline, *map(candidates.table.config, shown), winner])))


def _beating(candidates: Candidates, baseline: Config | None, shown: list[int]) -> list[int]:
    """Returns a row that beats the baseline in both speed and memory, unless a shown row already does."""
    if baseline is None:
        return []
    own = predict_config(candidates.table.job, baseline, candidates.table.software)
    better = (candidates.memory <= own.peak_memory_gib) & (candidates.speed > own.tokens_per_s_per_gpu)
    row = None if better[shown].any() else candidates.fastest(better & candidates.fits)
    return [] if row is None else [row]


def _thin(candidates: Candidates, front: Rows, most: int) -> list[int]:
    """Returns at most `most` points of the front, including the fastest.

    For each dropped point, a kept one is nearly as fast and nearly as lean. So every budget still finds a
    point close to its own best.
    """
    near = FINEST
    while True:
        kept, stands_for = [*front[-1:]], 0.0
        for row in front[-2::-1]:
            # Slide to the leanest point that is still nearly as fast as the one that it stands for.
            if len(kept) > 1 and candidates.speed[row] * near >= stands_for:
                kept[-1] = row
            elif candidates.memory[row] * near < candidates.memory[kept[-1]]:
                kept.append(row)
                stands_for = candidates.speed[row]
        if len(kept) <= most:
            return kept[::-1]
        near *= FINEST
