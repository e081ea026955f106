"""The predictor's error in step time, modelled as a slowdown factor for each hardware rate.

A run that takes longer than predicted is evidence that the rates it depends on, such as matrix products or
the network, are slower than the GPU type says. The factors belong to the cluster, so they carry over from
the job that was timed to any other job. Calibration stores them, projection applies a proxy's factors to the
full job, and the search (`search.beliefs`) adds terms for single configs to them.

The model works on logarithms, so a spread of 0.05 means a standard deviation of about 5%.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use. They are slow to import, and a predicted study needs none.

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Floats
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.rates import RATES, step_time_s

# The model's causes are one for each rate, and one that slows every rate, as a lower power limit would.
SPREADS = np.array([*(rate.spread for rate in RATES), 0.08])
RATES_OF_CAUSES = np.column_stack([np.eye(len(RATES)), np.ones(len(RATES))])
# Equally likely multiples of those spreads. Half of all clusters are much like their GPU type.
SPREAD_SCALES = (0.2, 0.2, 1, 2)
TYPICAL_SPREADS = SPREADS * geometric_mean(SPREAD_SCALES)
# Equally likely sizes of the error in one run that no rate explains. All runs of one job share a second
# error of that size, so the trials of one study do not count as independent evidence.
RUN_ERRORS = (0.01, 0.02, 0.04, 0.08)
ROUNDS = 3
# The slowdowns at which sensitivity is measured. The wide one reveals a link that nearly sets the pace.
NARROW_STEP, WIDE_STEP = 0.05, 0.22


class Timing(NamedTuple):
    """A measured step time, with the job that really ran."""

    job: Job
    config: Config
    software: Software
    step_time_s: float


def sensitivity(table: ConfigTable, factors: Floats | None = None, step: float = WIDE_STEP) -> Floats:
    """Returns how strongly each row's step time depends on each cause, as rows x causes."""
    factors = np.ones(len(RATES)) if factors is None else factors
    slower = np.column_stack([step_time_s(table, factors * np.exp(step * one)) for one in np.eye(len(RATES))])
    return np.log(slower / step_time_s(table, factors)[:, None]) / step @ RATES_OF_CAUSES


class RateFit:
    """The slowdown factors that best explain some timings on one GPU type.

    The unknowns are the causes, followed by each job's own error. Their spreads pull them all towards zero.
    """

    def __init__(self, timings: Sequence[Timing], spread_scales: Sequence[float] = SPREAD_SCALES) -> None:
        numbers = defaultdict(list)
        for number, timing in enumerate(timings):
            numbers[timing.job, timing.software].append(number)
        self._tables = [
            ConfigTable.of(job, software, [timings[number].config for number in own])
            for (job, software), own in numbers.items()
        ]
        self._order = np.argsort(np.concatenate(list(numbers.values())))
        self._measured = np.array([timing.step_time_s for timing in timings])
        self._jobs = np.column_stack([np.isin(np.arange(len(timings)), own) for own in numbers.values()])
        self._unknowns: Floats = np.zeros(len(SPREADS) + len(numbers))
        self.factors: Floats = np.ones(len(RATES))
        # Each error is the logarithm of a predicted step time over the measured one.
        self.errors_before = self.errors = self._errors()
        for round_ in range(ROUNDS):
            of_causes = [sensitivity(table, self.factors, NARROW_STEP) for table in self._tables]
            self._slopes = np.column_stack([np.concatenate(of_causes)[self._order], self._jobs])
            if round_ == 0:
                self._run_error, self._spreads = self._likely_spreads(spread_scales)
            self._unknowns = self._step(np.ones(len(timings)))
            factors = np.exp(RATES_OF_CAUSES @ self._unknowns[: len(SPREADS)])
            self.factors = np.maximum(factors, _factors_at_peak(timings[0].job))
            self.errors = self._errors()

    @property
    def covariance(self) -> Floats:
        """The uncertainty that remains in the causes."""
        precision = self._slopes.T @ self._slopes / self._run_error**2 + np.diag(self._spreads**-2)
        return np.linalg.inv(precision)[: len(SPREADS), : len(SPREADS)]

    @property
    def learned(self) -> Floats:
        """Gives, for each rate, the fraction by which the timings reduced its uncertainty."""
        return (1 - np.sqrt(np.diag(self.covariance)) / self._spreads[: len(SPREADS)])[: len(RATES)]

    def errors_left_out(self) -> Floats:
        """Returns each timing's error under a fit that has not seen that timing."""
        moves = [self._step(used) - self._unknowns for used in 1 - np.eye(len(self.errors))]
        return np.asarray(self.errors + (self._slopes * moves)[:, : len(SPREADS)].sum(1))

    def _errors(self) -> Floats:
        predicted = np.concatenate([step_time_s(table, self.factors) for table in self._tables])
        return np.log(predicted[self._order] / self._measured)

    def _likely_spreads(self, scales: Sequence[float]) -> tuple[float, Floats]:
        """Decides how much of the uncorrected errors is the cluster's, and how much is each run's own."""
        scaled = self._slopes[:, : len(SPREADS)] * SPREADS
        of_runs = np.eye(len(self.errors)) + self._jobs.astype(float) @ self._jobs.T
        cases = list(product(scales, RUN_ERRORS))
        covariances = (scale**2 * scaled @ scaled.T + error**2 * of_runs for scale, error in cases)
        log_odds = [
            -(self.errors @ np.linalg.solve(covariance, self.errors) + np.linalg.slogdet(covariance)[1]) / 2
            for covariance in covariances
        ]
        scale, run_error = np.exp(scipy.special.softmax(log_odds) @ np.log(cases))
        return run_error, np.array([*scale * SPREADS, *[run_error] * len(self._tables)])

    def _step(self, used: Floats) -> Floats:
        errors = self.errors + self._jobs @ self._unknowns[len(SPREADS) :]
        weights, pull = used / self._run_error, 1 / self._spreads
        return robust_step(self._slopes, errors, weights, self._unknowns, pull, 2 * self._run_error)


def _factors_at_peak(job: Job) -> list[float]:
    """Returns the smallest possible factors, since no kernel runs faster than the GPU's peak."""
    efficiencies = ([name for name in rate.fields if name.endswith("efficiency")] for rate in RATES)
    return [max((getattr(job.gpu, name) for name in names), default=0) for names in efficiencies]


def robust_step(
    slopes: Floats, errors: Floats, weights: Floats, start: Floats, pull: Floats, noise: float
) -> Floats:
    """Takes one Gauss-Newton step on logarithms, in which `pull` draws each unknown towards zero.

    Errors above `noise` count in proportion and not squared, since some runs differ from their settings.
    """

    def residuals(new: Floats) -> Floats:
        linear = errors + slopes @ (new - start)
        return np.concatenate([weights * linear / (1 + (linear / noise) ** 2) ** 0.25, pull * new])

    return np.asarray(scipy.optimize.least_squares(residuals, start).x)
