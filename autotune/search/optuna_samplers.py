"""Wraps Optuna's own samplers, and moves each suggestion to the nearest legal config that is untried."""

import warnings
from collections.abc import Callable, Mapping

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.knobs.arrays import Rows
from autotune.knobs.config import KNOBS
from autotune.records.result import Result
from autotune.search.sampler import CandidateSampler, Proposal
from autotune.space.candidates import Candidates
from autotune.storage import params

OPTUNA_SAMPLERS: dict[str, Callable[[int], optuna.samplers.BaseSampler] | None] = {
    "tpe": lambda seed: optuna.samplers.TPESampler(seed=seed),
    # Its default population of 50 would make a whole study random.
    "nsga2": lambda seed: optuna.samplers.NSGAIISampler(seed=seed, population_size=10),
    "gp": lambda seed: optuna.samplers.GPSampler(seed=seed),
    "random": None,  # drawn here, since suggesting knob by knob is not uniform over the legal configs
}


class OptunaSampler(CandidateSampler):
    """Runs a stock sampler in a study of its own, where each count is replaced by its rank in the space."""

    def __init__(self, candidates: Candidates, name: str, seed: int, *, objectives: int = 2) -> None:
        super().__init__(candidates)
        self._seed, self._objectives = seed, objectives
        self._told: set[int] = set()
        self._asked: dict[int, optuna.Trial] = {}
        self._ranks: dict[str, np.ndarray] = {}
        self._space: dict[str, BaseDistribution] = {}
        for knob, (_, codes) in candidates.table.columns.items():
            ordered = KNOBS[knob].kind == "count"
            values, ranks = np.unique(candidates.table[knob] if ordered else codes, return_inverse=True)
            if len(values) > 1:
                self._ranks[knob] = ranks
                count = len(values)
                self._space[knob] = (
                    IntDistribution(0, count - 1) if ordered else CategoricalDistribution(range(count))
                )
        make = OPTUNA_SAMPLERS[name]
        directions = params.DIRECTIONS[:objectives]
        self._study = optuna.create_study(directions=directions, sampler=make(seed % 2**32)) if make else None

    def choose(self, results: Mapping[int, Result], pending: Rows, untried: Rows) -> Proposal:
        random = np.random.default_rng([self._seed, len(untried)])
        if self._study is None:
            return Proposal(int(random.choice(untried)))
        for row in sorted(results.keys() - self._told):
            self._tell(self._study, row, results[row])
        with warnings.catch_warnings(action="ignore"):
            trial = self._study.ask(self._space)
        distance = random.uniform(0, 1e-6, len(untried))
        for knob, wanted in trial.params.items():
            ranks, space = self._ranks[knob][untried], self._space[knob]
            distance += (
                abs(ranks - wanted) / space.high if isinstance(space, IntDistribution) else ranks != wanted
            )
        row = int(untried[np.argmin(distance)])
        self._asked[row] = trial
        return Proposal(row)

    def _tell(self, study: optuna.Study, row: int, result: Result) -> None:
        """Reports the config that ran in place of the suggestion, keeping NSGA-II's generation number."""
        asked = self._asked.pop(row, None)
        told = optuna.create_trial(
            params={knob: int(ranks[row]) for knob, ranks in self._ranks.items()},
            distributions=self._space,
            values=params.objectives(result, self.candidates.table.job)[: self._objectives],
            system_attrs=study.tell(asked, state=optuna.trial.TrialState.FAIL).system_attrs if asked else {},
            constraints=params.constraints(result, self.candidates.budget),
        )
        study.add_trial(told)
        self._told.add(row)
