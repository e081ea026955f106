"""The configs that a study chooses among, each with its prediction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import predict_table
from autotune.predictor.prediction import Predictions
from autotune.records.pareto import front_rows
from autotune.records.result import Budget

# A sampler that does not learn memory is offered nothing past this multiple of the budget.
MOST_OVER_BUDGET = 1.15
# No predictor is so wrong that a config predicted at this multiple of the budget fits it.
HOPELESS = 2.0
# The fraction by which a prediction of the whole device's memory may be too low, judging by published runs.
MEMORY_DOUBT = 0.05
PROJECTED_MEMORY_DOUBT = 0.03


@dataclass(frozen=True)
class Candidates:
    table: ConfigTable
    budget: Budget
    speed: Floats  # predicted tokens/s/GPU
    memory: Floats  # predicted GiB
    host_memory: Floats
    second_round: int = 0  # the number of configs that the second round added

    @classmethod
    def of(cls, table: ConfigTable, budget: Budget, predicted: Predictions) -> "Candidates":
        speed = table.job.tokens_per_s_per_gpu(predicted.step_time_s)
        return cls(table, budget, speed, predicted.peak_memory_gib, predicted.host_memory_gib)

    @classmethod
    def predict(cls, table: ConfigTable, budget: Budget) -> "Candidates":
        return cls.of(table, budget, predict_table(table))

    def take(self, rows: Rows) -> "Candidates":
        figures = (self.speed[rows], self.memory[rows], self.host_memory[rows])
        return Candidates(self.table.take(rows), self.budget, *figures)

    def distinct(self) -> "Candidates":
        """Returns the candidates without repeated configs."""
        return self.take(np.sort(self.table.groups(KNOBS)[0]))

    def including(self, configs: Iterable[Config]) -> "Candidates":
        missing = [config for config in dict.fromkeys(configs) if self.table.find(config) is None]
        if not missing:
            return self
        more = Candidates.predict(ConfigTable.of(self.table.job, self.table.software, missing), self.budget)
        return Candidates.concatenate([self, more])

    @classmethod
    def concatenate(cls, parts: Sequence["Candidates"]) -> "Candidates":
        figures = np.concatenate([[part.speed, part.memory, part.host_memory] for part in parts], axis=1)
        return cls(ConfigTable.concatenate([part.table for part in parts]), parts[0].budget, *figures)

    @cached_property
    def host_fits(self) -> Mask:
        return self.host_memory <= (self.budget.host_memory_gib or np.inf)

    @cached_property
    def fits(self) -> Mask:
        return self.host_fits & (self.memory <= self.budget.memory_gib)

    @property
    def least_memory(self) -> float:
        """The least GPU memory of any candidate that meets the host budget."""
        return float(self.memory[self.host_fits].min(initial=np.inf))

    def fastest(self, allowed: Mask) -> int | None:
        """Returns the fastest allowed row. A tie goes to the row with the least memory."""
        if not allowed.any():
            return None
        rows = np.flatnonzero(allowed & (self.speed == self.speed[allowed].max()))
        return int(rows[np.argmin(self.memory[rows])])

    def front(self, allowed: Mask) -> Rows:
        """Returns the rows of the predicted Pareto front, from the least memory to the most."""
        return front_rows(self.speed, self.memory, allowed)

    def with_margin(self, doubt: float = MEMORY_DOUBT) -> "Candidates":
        """Returns the candidates under a budget with room for prediction error, unless none then fits."""
        budget = self.budget.but(memory_gib=self.budget.memory_gib / (1 + doubt))
        tighter = replace(self, budget=budget)
        return tighter if tighter.fits.any() else self

    def near_budget(self) -> "Candidates":
        """Drops the rows that are too far over the budget to be worth a trial."""
        limit = max(self.budget.memory_gib, self.memory.min())
        return self.take(np.flatnonzero(self.memory <= MOST_OVER_BUDGET * limit))
