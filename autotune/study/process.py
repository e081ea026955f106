"""A small Gaussian process over a fixed set of rows, which also learns from "more than" and "less than"."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from autotune.study.field import Floats, Rows

# How wrong the predictor may be, as multiples of the prior's spread, and the odds of each before any trial.
_SCALES = np.array([0.5, 1.0, 2.0, 4.0])
_SCALE_ODDS = np.array([0.25, 0.5, 0.2, 0.05])


class Observation(NamedTuple):
    row: int
    value: float
    noise: float
    side: int = 0  # +1: the truth is above `value`; -1: below it


@dataclass(frozen=True)
class Kernel:
    """The error is an offset, plus a weight for each linear feature, a smooth part and each row's own."""

    offset: float
    linear: Floats  # rows x features, each scaled by its weight's prior spread
    position: Floats  # rows x features, in length scales
    smooth: float
    own: float

    def columns(self, rows: Rows, of: Rows | slice = slice(None)) -> Floats:
        """Covariances without the offset, which the scale does not stretch."""
        here, there = self.position[of], self.position[rows]
        distance = (here**2).sum(1)[:, None] + (there**2).sum(1) - 2 * here @ there.T
        covariance = self.linear[of] @ self.linear[rows].T
        covariance += self.smooth**2 * np.exp(-np.sqrt(np.maximum(distance, 0)))
        return covariance + self.own**2 * (np.arange(len(self.linear))[of][:, None] == rows)

    @property
    def variances(self) -> Floats:
        return (self.linear**2).sum(1) + self.smooth**2 + self.own**2


def posterior(kernel: Kernel, observations: list[Observation], pending: Rows) -> tuple[Floats, Floats]:
    """Every row's mean and standard deviation. `pending` rows count as known, at their means."""
    observations = sorted(observations, key=lambda observation: observation.side != 0)
    rows = np.array([*(observation.row for observation in observations), *pending], np.intp)
    shape = kernel.columns(rows, rows)
    fits = [_condition(kernel.offset**2 + scale**2 * shape, observations) for scale in _SCALES]
    evidence = np.array([fit[2] for fit in fits]) + np.log(_SCALE_ODDS)
    odds = np.exp(evidence - evidence.max())
    scale_squared = odds @ _SCALES**2 / odds.sum()

    weights, gain, _ = _condition(kernel.offset**2 + scale_squared * shape, observations)
    cross = kernel.offset**2 + scale_squared * kernel.columns(rows)
    variance = kernel.offset**2 + scale_squared * kernel.variances - ((cross @ gain) * cross).sum(1)
    return cross @ weights, np.sqrt(np.maximum(variance, 1e-10))


def _condition(prior: Floats, observations: list[Observation]) -> tuple[Floats, Floats, float]:
    """Takes the observations one at a time, matching moments for the one-sided ones.

    Returns w and G, such that a row with prior covariances k has mean k.w and loses k.G.k of its
    variance, and the log evidence. Rows past the observations are pending.
    """
    weights, gain, evidence = np.zeros(len(prior)), np.zeros_like(prior), 0.0
    for index, column in enumerate(prior):
        seen = observations[index] if index < len(observations) else None
        direction = np.eye(len(prior))[index] - gain @ column
        variance = max(column @ direction, 0.0) + (seen.noise if seen else 1e-3) ** 2
        spread = np.sqrt(variance)
        z = (seen.value - column @ weights) / spread if seen else 0.0
        shift, shrink = z, 1.0
        if seen and seen.side:
            margin = -seen.side * z
            hazard = np.exp(-(margin**2) / 2 - log_ndtr(margin)) / np.sqrt(2 * np.pi)
            shift, shrink = seen.side * hazard, hazard * (hazard + margin)
            evidence += log_ndtr(margin)
        elif seen:
            evidence -= z**2 / 2 + np.log(spread)
        weights += direction * shift / spread
        gain += np.outer(direction, direction) * shrink / variance
    return weights, gain, evidence
