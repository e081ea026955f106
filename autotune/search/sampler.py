"""Samplers that propose only legal configs, and none of them twice."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.knobs.config import Config
from autotune.records.result import Result
from autotune.records.study import Trial
from autotune.search.beliefs import Beliefs, Draws, Learner, fitted
from autotune.search.posterior import DRAWS
from autotune.space.candidates import Candidates

# A trial is worth its cost when it is expected to add this much speed, or this much of the front's area.
WORTHWHILE_SPEED = 0.003
WORTHWHILE_AREA = 0.02
LARGE_GAIN = 0.02  # the gain in speed that justifies one of the last trials
# With nothing that fits yet, a config is worth a trial down to this chance of fitting.
WORTHWHILE_CHANCE = 0.02
# A config this far behind the best has 1/e of its worth.
NEAR_BEST = 0.02
# Until a trial has run, each failure after the first leaves the next trial this share of the memory.
BACK_OFF = 0.75
FIRST_TRIALS = 4  # The obvious config is one of these, or is left to compete with the others.
# A few draws of every candidate pick the rows that are then weighed with all the draws.
FEW_DRAWS, SHORTLIST, NEAR_SHORTLIST = 32, 300, 0.1


class Proposal(NamedTuple):
    row: int
    promising: bool = True
    memory_gib: float | None = None  # the sampler's own estimate


class CandidateSampler(ABC):
    """Picks a whole candidate, since the knobs are not independent."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self._row_of = cache(candidates.table.find)
        self._last: tuple[Any, Proposal | None] = (None, None)
        self.front_first = False  # a hint that the last few trials should go to the lean side of the front

    @abstractmethod
    def choose(self, results: Mapping[int, Result], pending: Rows, untried: Rows) -> Proposal:
        """Picks one of the `untried` rows, given the results by row."""

    def take_as_evidence(self, configs: list[Config]) -> None:  # noqa: B027
        """Learns of configs that ran but are not candidates, such as the user's baseline."""

    def propose(self, searched: Sequence[Trial], running: Sequence[Config]) -> Proposal | None:
        """Returns the next config to try, or None once every config has been tried."""
        searched = sorted(searched, key=lambda trial: trial.number)
        self.take_as_evidence([t.config for t in searched if self._row_of(t.config) is None])
        done = {self._row_of(trial.config): trial.result for trial in searched}
        results = {row: result for row, result in done.items() if row is not None}
        pending = [row for config in running if (row := self._row_of(config)) is not None]
        state = (list(results), pending, self.front_first)
        if state != self._last[0]:
            untried = np.setdiff1d(
                np.arange(len(self.candidates.table)), [*results, *pending], assume_unique=True
            )
            chosen = self.choose(results, np.array(pending, np.intp), untried) if len(untried) else None
            self._last = (state, chosen)
        return self._last[1]

    def config(self, proposal: Proposal) -> Config:
        return self.candidates.table.config(proposal.row)


class GuidedSampler(CandidateSampler):
    """Starts from the predictor, and corrects it from the trials.

    It first seeks the fastest config that fits, then the fastest that keeps full precision, and then the
    configs that add most to the low-memory side of the front. The `obvious` config, which is the one that a
    predicted study would choose, comes before all of those unless it seems unlikely to run.
    """

    def __init__(
        self, candidates: Candidates, obvious: Config | None = None, *, speed_only: bool = False
    ) -> None:
        candidates = candidates.including(filter(None, [obvious]))
        super().__init__(candidates)
        self._obvious = self._row_of(obvious) if obvious else None
        self._speed_only = speed_only  # for trials that are too costly to spend on small gains or the front
        self._learner = Learner(candidates)
        self._offered = len(candidates.table)  # any later rows are only evidence

    def take_as_evidence(self, configs: list[Config]) -> None:
        if configs:
            self.candidates = self.candidates.including(configs)
            self._row_of = cache(self.candidates.table.find)
            self._learner = Learner(self.candidates)

    def choose(self, results: Mapping[int, Result], pending: Rows, untried: Rows) -> Proposal:
        beliefs = self._learner.beliefs(results)
        if self._obvious is not None and self._obvious in untried and len(results) < FIRST_TRIALS:
            draws = beliefs.draw(np.array([self._obvious]), DRAWS)
            if draws.works.mean() > 0.5:
                return Proposal(self._obvious, memory_gib=float(np.median(draws.memory)))
        rows = np.arange(self._offered)
        is_untried = np.isin(rows, untried)
        rough = beliefs.draw(rows, FEW_DRAWS if len(rows) > SHORTLIST else DRAWS)
        fastest_of = partial(self._fastest, beliefs, rough, is_untried)
        allowed = self._lean_enough(results, is_untried)
        if self._speed_only:
            return fastest_of(allowed, LARGE_GAIN / 2, near=1.0)
        # The last trials leave no time for long shots, and go to speed only if there is much to gain.
        if self.front_first and (sure := fastest_of(allowed, LARGE_GAIN, near=1.0)).promising:
            return sure
        fastest = fastest_of(allowed, WORTHWHILE_SPEED)
        if fastest.promising and not self.front_first:
            return fastest
        if not any(r.peak_memory_gib and fitted(self.candidates, r) for r in results.values()):
            return fastest  # there is no front yet
        exact = self.candidates.table.full_precision[rows]
        if (exact & is_untried).any():
            precise = fastest_of(exact, LARGE_GAIN)
            if precise.promising and rough.works[precise.row].mean() > 0.5:
                return precise
        leaner = self._leaner(rough, is_untried)
        return leaner if leaner.promising else fastest

    def _lean_enough(self, results: Mapping[int, Result], is_untried: Mask) -> Mask:
        """Limits the memory while every trial fails, since only a working trial can measure the error."""
        memory = self.candidates.memory[: self._offered]
        if len(results) < 2 or any(result.ok for result in results.values()):
            return np.ones(len(memory), bool)
        share = BACK_OFF ** (len(results) - 1)
        least = memory[is_untried].min()
        return memory <= max(share * self.candidates.table.job.gpu.memory_gib, 1.1 * least)

    def _fastest(
        self,
        beliefs: Beliefs,
        rough: Draws,
        is_untried: Mask,
        allowed: Mask,
        worthwhile: float,
        near: float = NEAR_BEST,
    ) -> Proposal:
        """Returns the allowed row that is worth a trial and likeliest to be the best, or nearly the best.

        Expected improvement alone would prefer a safe, small gain to a doubtful config that would win.
        """
        rows = np.flatnonzero(allowed)
        draws = rough.take(rows)
        if len(allowed) > SHORTLIST:
            scores = _gain_near_best(draws, is_untried[rows], max(near, NEAR_SHORTLIST))
            rows = self._shortlist(rows, scores, is_untried)
            draws = beliefs.draw(rows, DRAWS)
        new = is_untried[rows]
        chance = draws.works.mean(1)
        if draws.works[~new].any():
            speeds = np.where(draws.works, np.exp(draws.log_speed), 0)
            so_far = speeds[~new].max(0)
            gain = (np.maximum(speeds - so_far, 0) / np.maximum(speeds, 1e-30)).mean(1)
            promising = new & (gain >= worthwhile)
        else:
            promising = new & (chance >= WORTHWHILE_CHANCE)
        # Where no draw tells rows apart, the predictor's order does.
        keys = (self.candidates.speed[rows], chance > 0, _gain_near_best(draws, new, near), promising, new)
        index = np.lexsort(keys)[-1]
        return Proposal(int(rows[index]), bool(promising[index]), float(np.median(draws.memory[index])))

    def _shortlist(self, rows: Rows, scores: Floats, is_untried: Mask) -> Rows:
        """Returns the tried rows, the best untried rows, and the best row of each leading partition."""
        order = rows[np.lexsort((self.candidates.memory[rows], -scores))]
        order = order[is_untried[order]]
        firsts = np.sort(np.unique(self._learner.partition[order], return_index=True)[1])
        half = SHORTLIST // 2
        return np.unique(np.concatenate([rows[~is_untried[rows]], order[:half], order[firsts[:half]]]))

    def _leaner(self, draws: Draws, is_untried: Mask) -> Proposal:
        """Returns the row that adds most hypervolume to the front within the budget."""
        speed, memory = np.exp(np.median(draws.log_speed, axis=1)), np.median(draws.memory, axis=1)
        chance, budget = draws.works.mean(1), self.candidates.budget.memory_gib
        known = np.flatnonzero(~is_untried & (chance > 0.5))
        known = known[np.argsort(memory[known])]
        levels = np.maximum.accumulate([0, *speed[known]])
        edges = np.minimum([0, *memory[known], budget], budget)
        area = sum(
            np.maximum(end - np.maximum(start, memory), 0) * np.maximum(speed - level, 0)
            for level, start, end in zip(levels, edges, edges[1:], strict=False)
        )
        share = chance * area / max(levels[-1] * (budget - memory.min()), 1e-9)
        row = int(np.argmax(np.where(is_untried, share, -1)))
        return Proposal(row, bool(share[row] >= WORTHWHILE_AREA), float(memory[row]))


def _gain_near_best(draws: Draws, is_untried: Mask, near: float) -> Floats:
    """Returns each row's expected gain in worth over the tried rows.

    In each draw, the fastest working config has a worth of 1, and one that is `near` behind it has 1/e.
    """
    log_speed = np.where(draws.works, draws.log_speed, -np.inf)
    best = log_speed.max(0, initial=np.finfo(log_speed.dtype).min)
    worth = np.exp((log_speed - best) / near)
    return np.maximum(worth - worth[~is_untried].max(0, initial=0), 0).mean(1)
