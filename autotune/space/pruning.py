"""Reduces millions of legal configs to the candidates, without predicting each one.

Two facts keep the predicted front exact. An optimizer option that costs at least as much as another of its
layout in every respect is never better than that one. And a pass option can do no better than with the least
of each cost that its layout's optimizer options have, so it is left out if the front beats that bound.

The predictor can be wrong, so more than the front is kept: near-ties, the best of every layout and micro
batch, and a config for every value of each knob.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.knobs.config import KNOBS
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import pass_costs, predict_pairs, update_costs
from autotune.predictor.prediction import Predictions
from autotune.predictor.step import UpdateCosts, take
from autotune.records.pareto import front_rows
from autotune.records.result import Budget
from autotune.space.candidates import HOPELESS, Candidates
from autotune.space.dominance import undominated
from autotune.space.legal import LegalConfigs, Pairs
from autotune.space.precision import shallow_enough
from autotune.space.preferences import most_usual_first
from autotune.space.refining import refine
from autotune.space.usual import OF_ANY, first_under_each_limit, speed_level

CANDIDATES = 40_000  # about how many are kept. A smaller space is kept whole
POOL = 4  # Near-ties are chosen from this many times as many predicted configs.
# The fastest pass options that fit keep every optimizer option, since overlap, say, may turn out to hurt.
LEADING_PASS_OPTIONS = 64
SHARES_OF_CARD = (0.45, 0.65, 0.86)  # The last is the default budget, less the margin for error.


def select_candidates(
    legal: LegalConfigs,
    budget: Budget,
    size: int = CANDIDATES,
    max_depth: float = math.inf,
    measured: bool = False,
) -> Candidates:
    """Runs both rounds. `max_depth` limits the micro batches that are summed into 16-bit gradients.

    If trials will judge the candidates (`measured`), it also keeps knobs with almost no predicted gain.
    """
    return refine(first_round(legal, budget, size, max_depth), legal, max_depth, measured)


def candidates_for_any_budget(
    legal: LegalConfigs, budget: Budget, card_gib: float, max_depth: float
) -> Candidates:
    """Returns candidates that do not depend on the GPU budget, so one prediction serves every budget."""
    found = first_round(legal, budget.but(memory_gib=card_gib), max_depth=max_depth)
    return replace(refine(found, legal, max_depth, False, SHARES_OF_CARD), budget=budget)


def first_round(
    legal: LegalConfigs, budget: Budget, size: int = CANDIDATES, max_depth: float = math.inf
) -> Candidates:
    if len(legal) <= size:
        found = Candidates.predict(legal.table, budget)
    else:
        found = _Pruning(legal, budget, size).candidates(max_depth)
    allowed = shallow_enough(found.table, max_depth)
    return found.take(np.flatnonzero(allowed)) if allowed.any() else found


class _Figures(NamedTuple):
    speed: Floats
    memory: Floats
    host_fits: Mask

    def front(self, allowed: Mask | bool = True) -> Rows:
        """Returns the front of the rows that meet the host budget, or of all allowed rows if none does."""
        within = allowed & self.host_fits
        return front_rows(self.speed, self.memory, within if within.any() else allowed | within)


class _Front(NamedTuple):
    pairs: Pairs
    speed: Floats
    memory: Floats

    def speed_within(self, memory: Floats) -> Floats:
        return np.concatenate([[0.0], self.speed])[np.searchsorted(self.memory, memory, side="right")]


class _Pruning:
    def __init__(self, legal: LegalConfigs, budget: Budget, size: int) -> None:
        self.legal, self.budget, self.size = legal, budget, size
        self.passes, self.updates = legal.passes.table, legal.updates.table
        self.pass_costs, self.update_costs = pass_costs(self.passes), update_costs(self.updates)
        # Precision counts as a cost, so that the best options at full precision stay too.
        costs = np.concatenate([*self.update_costs, [~self.updates.full_precision]])
        self.good_updates = undominated(costs, legal.updates.layout)

    def candidates(self, max_depth: float) -> Candidates:
        bound = self._bound(self.good_updates)
        front = self._front(bound, np.isfinite(bound.memory), self.good_updates)
        limit = max(self.budget.memory_gib, front.memory[0])

        def shortfall(figures: _Figures) -> Floats:
            """Returns how far each row's speed is behind the front, plus how far it is over budget."""
            behind = np.log(
                np.maximum(front.speed_within(np.minimum(figures.memory, limit)) / figures.speed, 1)
            )
            over = np.log(np.maximum(figures.memory / limit, 1))
            return np.where(figures.host_fits, 0, 1) + behind + over

        with np.errstate(divide="ignore", invalid="ignore"):  # a layout may have no optimizer option
            pass_shortfall = np.nan_to_num(shortfall(bound), nan=np.inf)
        kept = [
            front.pairs,
            *self._full_precision_front(),
            *self._shallow_front(bound, max_depth),
            self._leaders(bound, limit),
            self._usual(bound, front, max_depth),
            *self._every_value(pass_shortfall),
            self._near_ties(pass_shortfall, bound, shortfall, limit),
        ]
        pairs = Pairs(*np.unique(np.concatenate(kept, axis=1), axis=1))
        return Candidates.of(self.legal.join(pairs), self.budget, self._predictions(pairs, self.update_costs))

    def _predictions(self, pairs: Pairs, updates: UpdateCosts) -> Predictions:
        job, software = self.passes.job, self.passes.software
        return predict_pairs(job, software, self.pass_costs, pairs.passes, updates, pairs.updates)

    def _figures(self, pairs: Pairs, updates: UpdateCosts | None = None) -> _Figures:
        predicted = self._predictions(pairs, updates or self.update_costs)
        host_fits = predicted.host_memory_gib <= (self.budget.host_memory_gib or np.inf)
        speed = self.passes.job.tokens_per_s_per_gpu(predicted.step_time_s)
        return _Figures(speed, predicted.peak_memory_gib, host_fits)

    def _bound(self, updates: Rows) -> _Figures:
        """Returns a bound on what each pass option could reach with any of these optimizer options."""
        layouts, starts = np.unique(self.legal.updates.layout[updates], return_index=True)
        least = UpdateCosts(
            *(np.minimum.reduceat(cost, starts, axis=1) for cost in take(self.update_costs, updates))
        )
        own = self.legal.passes.layout
        pairs = Pairs(np.arange(len(own)), np.minimum(np.searchsorted(layouts, own), len(layouts) - 1))
        speed, memory, host_fits = self._figures(pairs, least)
        has_option = np.isin(own, layouts)
        return _Figures(
            np.where(has_option, speed, 0), np.where(has_option, memory, np.inf), host_fits & has_option
        )

    def _front(self, bound: _Figures, passes: Mask, updates: Rows) -> _Front:
        def front_of(rows: Rows) -> _Front:
            pairs = self.legal.pairs(rows, updates)
            figures = self._figures(pairs)
            best = figures.front()
            return _Front(
                Pairs(pairs.passes[best], pairs.updates[best]), figures.speed[best], figures.memory[best]
            )

        seeds = bound.front(passes)
        may_improve = passes & (bound.speed >= front_of(seeds).speed_within(bound.memory))
        return front_of(np.union1d(seeds, np.flatnonzero(may_improve & bound.host_fits)))

    def _full_precision_front(self) -> list[Pairs]:
        updates = self.good_updates[self.updates.full_precision[self.good_updates]]
        if not len(updates):
            return []
        bound = self._bound(updates)
        return [self._front(bound, self.passes.full_precision & np.isfinite(bound.memory), updates).pairs]

    def _shallow_front(self, bound: _Figures, max_depth: float) -> list[Pairs]:
        passes = np.isfinite(bound.memory) & (self.passes.micro_batches <= max_depth)
        return [self._front(bound, passes, self.good_updates).pairs] if passes.any() else []

    def _leaders(self, bound: _Figures, limit: float) -> Pairs:
        rows = np.flatnonzero(bound.host_fits & (bound.memory <= limit))
        leading = rows[np.argsort(-bound.speed[rows], kind="stable")[:LEADING_PASS_OPTIONS]]
        return self.legal.pairs(leading, np.arange(len(self.updates)))

    def _usual(self, bound: _Figures, front: _Front, max_depth: float) -> Pairs:
        """Returns the most usual configs of each speed, under each budget. The baseline is among them."""

        def may_serve(figures: _Figures) -> Rows:
            within = figures.host_fits & (figures.memory <= self.budget.memory_gib)
            # The front may have deep 16-bit sums, which are later dropped, so this leaves some slack.
            return np.flatnonzero(within & (figures.speed >= OF_ANY**2 * front.speed_within(figures.memory)))

        # A less usual optimizer option matters only if it saves memory.
        place, costs = np.argsort(most_usual_first(self.updates)), self.update_costs
        updates = undominated(
            np.concatenate([[place], costs.state_bytes, costs.temporary_bytes]), self.legal.updates.layout
        )
        pairs = self.legal.pairs(may_serve(bound), updates)
        figures = self._figures(pairs)
        rows = may_serve(figures)
        fitting = self.legal.join(Pairs(pairs.passes[rows], pairs.updates[rows]))
        order = most_usual_first(fitting)
        rows = rows[order[shallow_enough(fitting, max_depth)[order]]]
        level = speed_level(figures.speed[rows])
        kept = (first_under_each_limit(rows[level == each], figures.memory) for each in np.unique(level))
        rows = np.concatenate([rows[:0], *kept])
        return Pairs(pairs.passes[rows], pairs.updates[rows])

    def _every_value(self, pass_shortfall: Floats) -> list[Pairs]:
        """Returns, for each value of each knob, the config that comes closest to the front."""
        best_first = np.argsort(pass_shortfall, kind="stable")
        passes = self.legal.pairs(_first_with_each_value(self.passes, best_first), self.good_updates)
        best_of_layout = best_first[np.unique(self.legal.passes.layout[best_first], return_index=True)[1]]
        partners = best_of_layout[self.legal.updates.layout]
        is_good = np.isin(np.arange(len(self.updates)), self.good_updates)
        updates = _first_with_each_value(self.updates, np.lexsort((~is_good, pass_shortfall[partners])))
        return [passes, Pairs(partners[updates], updates)]

    def _near_ties(
        self, pass_shortfall: Floats, bound: _Figures, shortfall: Callable[[_Figures], Floats], limit: float
    ) -> Pairs:
        partition = self.passes.groups(k.name for k in KNOBS.values() if k.partitions_work)[1]
        updates_each = len(self.good_updates) / self.legal.layouts
        rows = np.flatnonzero(bound.memory <= HOPELESS * limit)
        rows = rows[_best(pass_shortfall[rows], partition[rows], int(POOL * self.size / updates_each))]
        pairs = self.legal.pairs(rows, self.good_updates)
        best = _best(shortfall(self._figures(pairs)), partition[pairs.passes], self.size)
        return Pairs(pairs.passes[best], pairs.updates[best])


def _first_with_each_value(table: ConfigTable, order: Rows) -> Rows:
    firsts = [
        np.unique(codes[order], return_index=True)[1]
        for values, codes in table.columns.values()
        if len(values) > 1
    ]
    return np.unique(order[np.concatenate([[0], *firsts])])


def _best(shortfall: Floats, groups: Rows, count: int) -> Rows:
    """Returns about `count` rows. Half are the best overall, and half are the best of each group."""
    order = np.lexsort((shortfall, groups))
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    place = np.arange(len(order)) - np.repeat(starts, sizes)
    quota = max(1, count // 2 // max(len(starts), 1))
    return np.union1d(order[place < quota], np.argsort(shortfall, kind="stable")[: count // 2])
