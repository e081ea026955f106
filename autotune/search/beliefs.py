"""Draws each candidate's possible true speed and memory, given the predictor and the trials so far.

Each figure is the prediction times an unknown error. The error in speed is made of the rate factors of
`autotune.error_model`, plus terms for knob values and groups of configs that no rate explains. The spreads
are those of the error's logarithm, so 0.05 means about 5%.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median, pstdev
from typing import NamedTuple

import numpy as np
import scipy

from autotune.error_model import TYPICAL_SPREADS, sensitivity
from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.knobs.config import KNOBS
from autotune.knobs.knob import Knob
from autotune.knobs.table import ConfigTable
from autotune.records.result import Result
from autotune.search.failures import PRIOR_FAILED, PRIOR_RAN, chance_of_running
from autotune.search.posterior import Features, Groups, Measured, Posterior, Prior, Spread, posterior
from autotune.space.candidates import Candidates


class Spreads(NamedTuple):
    """The spread of each term in an error."""

    common: Spread  # all configs; it is large for a model or machine that the predictor does not know
    doubling: Spread  # each doubling of a knob that partitions the work, such as a parallel size
    size: Spread  # each value of such a knob
    kernel: Spread  # each value of a held knob, such as the attention kernel, that a space searches
    option: Spread  # each value of any other knob
    layout: Spread  # each choice of kernels and parallel sizes
    partition: Spread  # each layout with a micro batch and the other knobs that partition the work
    own: Spread  # each config


# The rare spreads stand for performance cliffs, which nearly always hurt the configs that they affect.
SPEED = Spreads(
    common=Spread(0.5, 1.5, 0.3),
    doubling=Spread(0.025),
    size=Spread(0.01, 0.15, 0.02),
    kernel=Spread(0.05, 0.2, 0.03),
    option=Spread(0.002, 0.15, 0.02),
    layout=Spread(0.015, 0.3, 0.03, rare_mean=-0.3),
    partition=Spread(0.015, 0.5, 0.05, rare_mean=-0.5),
    own=Spread(0.002, 0.5, 0.03, rare_mean=-0.5),
)
MEMORY = Spreads(
    common=Spread(0.03, 0.4, 0.25, rare_mean=0.1),
    doubling=Spread(0.005),
    size=Spread(0.005, 0.15, 0.01),
    kernel=Spread(0.05, 0.2, 0.03),
    option=Spread(0.003, 0.1, 0.01),
    layout=Spread(0.01, 0.2, 0.015, rare_mean=0.3),
    partition=Spread(0.007, 0.2, 0.015, rare_mean=0.3),
    own=Spread(0.002, 0.1, 0.02, rare_mean=0.1),
)
MEMORY_SLOPE = Spread(0.03)  # predicted differences in memory may all be too large, or all too small
# Hardware bounds speed only from above: a config may be ten times slower than predicted, but never much
# faster than both its prediction and what the luckiest trial suggests.
MOST_UPSIDE = 0.3
# In this share of the draws the predictor's order stands, whatever the trials showed. So what is learned
# from a few misleading trials can delay a config that was predicted near the top, but not write it off.
UNLEARNED_SHARE = 0.2
LEAST_NOISE = 0.005
# A config this close to the card's size may fit on one run and not on the next.
FRAGMENTATION = 0.02
# A config's chance of fitting after one of the same size and partition ran out of memory.
SECOND_CHANCE = 0.05
# The fraction of configs that crash with some other error when they run out of memory.
SILENT_SHARE = 0.5
# A long study learns from its fastest trials and its latest, to keep proposals quick.
FASTEST_TRIALS, LATEST_TRIALS = 12, 20


class Draws(NamedTuple):
    """Random draws of the truth. Each array is rows x draws."""

    log_speed: Floats
    memory: Floats
    works: Mask  # whether it runs within the GPU and host budgets

    def take(self, rows: Rows) -> "Draws":
        return Draws(self.log_speed[rows], self.memory[rows], self.works[rows])


class Unlearned(NamedTuple):
    """The errors to assume if trials teach only the common factors, and nothing about other partitions."""

    rows: Mask  # the candidates that are unrelated to any finished trial
    speed: float
    memory: float
    scatter: float  # how much the error in speed varied between the partitions that were tried
    partition: Rows


@dataclass(frozen=True)
class Beliefs:
    candidates: Candidates
    results: Mapping[int, Result]
    speed: Posterior
    most_error: float  # a cap on the error in speed
    memory: Posterior
    unlearned: Unlearned
    runs: Floats  # each row's chance of running, if it fits on the GPU
    random: np.random.Generator

    def draw(self, rows: Rows, count: int) -> Draws:
        candidates, random = self.candidates, self.random
        speed_error = np.minimum(self.speed.at(rows, count, random), self.most_error)
        memory_error = self.memory.at(rows, count, random)
        unlearned = self.unlearned.rows[rows], slice(round(UNLEARNED_SHARE * count))
        speed_error[unlearned], memory_error[unlearned] = self.unlearned.speed, self.unlearned.memory
        partitions, partition_of = np.unique(
            self.unlearned.partition[rows][unlearned[0]], return_inverse=True
        )
        scatter = random.standard_normal((len(partitions), unlearned[1].stop), np.float32)
        speed_error[unlearned] += self.unlearned.scatter * scatter[partition_of]
        log_speed = speed_error + np.log(candidates.speed[rows, None], dtype=np.float32)
        memory = np.exp(memory_error) * candidates.memory[rows, None].astype(np.float32)
        works = memory <= candidates.budget.memory_gib
        works &= random.random(works.shape, np.float32) < self.runs[rows, None]
        for index in np.flatnonzero(np.isin(rows, list(self.results))):
            result = self.results[rows[index]]
            works[index] = fitted(candidates, result)
            if result.ok:
                log_speed[index] = np.log(result.speed)
                memory[index] = result.peak_memory_gib or memory[index]
        return Draws(log_speed, memory, works)


def fitted(candidates: Candidates, result: Result) -> bool:
    return candidates.budget.admits(result) or (result.ok and result.peak_memory_gib is None)


class Learner:
    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        table = candidates.table
        varying = [knob for knob in KNOBS.values() if len(table.columns[knob.name].values) > 1]
        sizes = [knob for knob in varying if knob.partitions_work]
        kernels = [knob for knob in varying if knob.held and knob not in sizes]
        options = [knob for knob in varying if knob not in (*sizes, *kernels)]
        self.partition = table.groups(knob.name for knob in (*kernels, *sizes))[1]
        self._sizes = table.groups(knob.name for knob in sizes)[1]
        self._layout = table.groups(k.name for k in (*kernels, *sizes) if k.held or k.group != "passes")[1]
        # Features count from the predicted winner, so that the common error is the error there.
        origin = (
            candidates.fastest(candidates.fits) if candidates.fits.any() else np.argmin(candidates.memory)
        )

        def relative(columns: Iterable[Floats]) -> Floats:
            stacked = np.column_stack([np.empty((len(table), 0)), *columns])
            return (stacked - stacked[origin]).astype(np.float32)

        doublings = relative(np.log2(np.maximum(table[k.name], 1)) for k in sizes if k.kind == "count")
        values = [relative(_values(table, knob) for knob in knobs) for knobs in (sizes, kernels, options)]

        def prior(spreads: Spreads, trend: Features) -> Prior:
            features = [
                Features(np.ones((len(table), 1)), spreads.common),
                trend,
                Features(doublings, spreads.doubling),
                *map(Features, values, (spreads.size, spreads.kernel, spreads.option)),
            ]
            codes = (self._layout, self.partition, np.arange(len(table)))
            return Prior(features, list(map(Groups, codes, (spreads.layout, spreads.partition, spreads.own))))

        self._speed = prior(SPEED, Features(relative([sensitivity(table) * TYPICAL_SPREADS]), Spread(1.0)))
        self._memory = prior(MEMORY, Features(relative([np.log(candidates.memory)]), MEMORY_SLOPE))

    def beliefs(self, results: Mapping[int, Result]) -> Beliefs:
        """The same results always give the same draws."""
        candidates, random = self.candidates, np.random.default_rng(len(results))
        fastest = sorted(results, key=lambda row: -results[row].speed)[:FASTEST_TRIALS]
        evidence = {row: results[row] for row in (*fastest, *list(results)[-LATEST_TRIALS:])}
        speeds = [
            Measured(row, np.log(result.speed / candidates.speed[row]), max(result.noise or 0, LEAST_NOISE))
            for row, result in evidence.items()
            if result.ok
        ]
        peaks = [
            Measured(row, np.log(result.peak_memory_gib / candidates.memory[row]), LEAST_NOISE)
            for row, result in evidence.items()
            if result.peak_memory_gib
        ]
        bounds = {
            row: result
            for row, result in evidence.items()
            if not result.peak_memory_gib
            and (result.failure is None or result.failure.cause in ("out_of_memory", "crash"))
        }
        likelihood = partial(self._likelihood, bounds, len(peaks), random)
        too_large = partial(self._as_large_as_a_failure, results)
        # A measured speed also informs the same sizes under other kernels, but a failure does not.
        related = np.isin(self.partition, self.partition[list(results)])
        related |= np.isin(self._sizes, self._sizes[[speed.row for speed in speeds]])
        return Beliefs(
            candidates,
            results,
            posterior(self._speed, speeds, random),
            _most_error([speed.value for speed in speeds]),
            posterior(self._memory, peaks, random, list(bounds), likelihood),
            Unlearned(
                ~related & ~too_large(self._layout),
                max((speed.value for speed in speeds), default=0),
                median([peak.value for peak in peaks] or [0]),
                min(pstdev([speed.value for speed in speeds] or [0]), MOST_UPSIDE / 2),
                self.partition,
            ),
            chance_of_running(candidates, results) * np.where(too_large(self.partition), SECOND_CHANCE, 1),
            random,
        )

    def _as_large_as_a_failure(self, results: Mapping[int, Result], groups: Rows) -> Mask:
        """Returns the rows that need as much memory as a config of their group that ran out of memory."""
        memory, large = self.candidates.memory, np.zeros(len(groups), bool)
        for row, result in results.items():
            if result.ran_out_of_memory:
                large |= (groups == groups[row]) & (memory >= (1 - FRAGMENTATION) * memory[row])
        return large

    def _likelihood(
        self, results: Mapping[int, Result], measured: int, random: np.random.Generator, errors: Floats
    ) -> Floats:
        """Returns each draw's log likelihood, given the trials that have no memory figure.

        Those show at most whether they fitted on the GPU. Some trials fail whatever their size, at a rate
        that each draw guesses, so a failure is never proof.
        """
        card = np.log(self.candidates.table.job.gpu.memory_gib / self.candidates.memory[list(results)])
        too_large = scipy.special.ndtr((errors - card[:, None]) / FRAGMENTATION)
        spurious = random.beta(PRIOR_FAILED, PRIOR_RAN + measured, errors.shape[1])
        total = np.zeros(errors.shape[1])
        for result, chance in zip(results.values(), too_large, strict=True):
            if result.ok:
                total += np.log((1 - spurious) * (1 - chance) + 1e-6)
            else:
                explained = chance if result.ran_out_of_memory else SILENT_SHARE * chance
                total += np.log(spurious + (1 - spurious) * explained + 1e-6)
        return total


def _most_error(errors: list[float]) -> float:
    """Returns a cap on the error in speed. It is higher if the best trial is far ahead of the median one."""
    return max(0, *errors) + max(MOST_UPSIDE, max(errors) - median(errors)) if errors else np.inf


def _values(table: ConfigTable, knob: Knob) -> Floats:
    """Returns a column for each of the knob's values, or the single feature that the knob declares."""
    if knob.feature:
        return knob.feature(table)
    values, codes = table.columns[knob.name]
    if len(values) == 2:
        return codes.astype(np.float32)
    return (codes[:, None] == np.unique(codes)).astype(np.float32)
