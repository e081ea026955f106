"""Random draws of an unknown function over a fixed set of rows, given what some rows have shown.

The function is a weighted sum of features, plus an effect for each group that a row belongs to. How large
these terms are is unknown too, and any of them may be far larger than usual. So a surprise can be one row's
own, one group's, one feature's or everyone's, and the draws keep each explanation in proportion to its odds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autotune.knobs.arrays import Floats, Rows

DRAWS = 1000
# How far a term's spread may be from the usual one, as the standard deviation of its logarithm. It applies
# once to all terms together and once to each.
SPREAD_DOUBT = 0.5
# Likewise for the odds of the rare spreads: a machine that has one cliff often has several.
RARITY_DOUBT = 1.2
# Evidence is softened until this many draws still count, so that no explanation is certain by chance.
LEAST_EFFECTIVE_DRAWS = 30


class Spread(NamedTuple):
    """The standard deviation of a term. With `rare_chance`, it is `rare` instead, around `rare_mean`."""

    usual: float
    rare: float = 0.0
    rare_chance: float = 0.0
    rare_mean: float = 0.0


class Features(NamedTuple):
    values: Floats  # rows x features
    spread: Spread


class Groups(NamedTuple):
    codes: Rows  # each row's group
    spread: Spread


class Measured(NamedTuple):
    row: int
    value: float
    noise: float


class Prior:
    def __init__(self, features: Sequence[Features], groups: Sequence[Groups]) -> None:
        self.features = np.column_stack([term.values for term in features]).astype(np.float32)
        self.widths = [term.values.shape[1] for term in features]
        self.groups = [term.codes for term in groups]
        self.spreads = np.array([term.spread for term in features] + [term.spread for term in groups])


@dataclass(frozen=True)
class Posterior:
    prior: Prior
    seen: list[Rows]  # for each grouping, the groups that have an observed row
    weights: Floats  # (features, then seen groups) x draws
    group_spreads: Floats  # groupings x draws

    def mean(self, rows: Rows) -> Floats:
        weights, start = self.weights.mean(1), self.prior.features.shape[1]
        values = self.prior.features[rows] @ weights[:start]
        for codes, seen in zip(self.prior.groups, self.seen, strict=True):
            values += (codes[rows, None] == seen) @ weights[start : start + len(seen)]
            start += len(seen)
        return values

    def at(self, rows: Rows, draws: int, random: np.random.Generator) -> Floats:
        """Returns the function's values, as rows x draws."""
        start = self.prior.features.shape[1]
        values = self.prior.features[rows] @ self.weights[:start, :draws]
        for codes, seen, spread in zip(self.prior.groups, self.seen, self.group_spreads, strict=True):
            groups, group_of = np.unique(codes[rows], return_inverse=True)
            effects = random.standard_normal((len(groups), draws), np.float32) * spread[:draws]
            _, here, there = np.intersect1d(groups, seen, assume_unique=True, return_indices=True)
            effects[here] = self.weights[start + there, :draws]
            values += effects[group_of]
            start += len(seen)
        return values


def posterior(
    prior: Prior,
    measured: Sequence[Measured],
    random: np.random.Generator,
    other_rows: Sequence[int] = (),
    log_likelihood: Callable[[Floats], Floats] | None = None,
) -> Posterior:
    """`log_likelihood` scores each draw, from its values at `other_rows` as rows x draws."""
    rows = np.array([*(each.row for each in measured), *other_rows], np.intp)
    seen = [np.unique(codes[rows]) for codes in prior.groups]
    members = (codes[rows, None] == groups for codes, groups in zip(prior.groups, seen, strict=True))
    design = np.column_stack([prior.features[rows], *members]).astype(float)
    # One-sided evidence can only discard draws, so it starts from more of them.
    count = DRAWS * (4 if len(other_rows) else 1)

    term_spreads, means, spreads = _draw_spreads(prior, [*prior.widths, *map(len, seen)], random)
    source = np.arange(count) % DRAWS
    if measured:
        _, values, noise = np.transpose(measured)
        known = design[: len(measured)]
        products = (known[:, None] * known).reshape(-1, known.shape[1])
        covariance = (spreads**2 @ products.T).reshape(-1, len(known), len(known)) + np.diag(noise**2)
        precision = np.linalg.inv(covariance)
        surprise = values - means @ known.T
        evidence = (
            -(np.einsum("di,dij,dj->d", surprise, precision, surprise) + np.linalg.slogdet(covariance)[1]) / 2
        )
        source = _resample(evidence, count, random)
    weights = means[source] + spreads[source] * random.standard_normal((count, design.shape[1]), np.float32)
    if measured:  # Matheron's rule moves a draw from the prior to one that agrees with the measurements
        misses = values - weights @ known.T - noise * random.standard_normal((count, len(known)))
        weights += spreads[source] ** 2 * ((precision[source] @ misses[..., None])[..., 0] @ known)
    if log_likelihood and len(other_rows):
        kept = _resample(log_likelihood(design[len(measured) :] @ weights.T), DRAWS, random)
        source, weights = source[kept], weights[kept]
    group_spreads = term_spreads[source, len(prior.widths) :]
    return Posterior(prior, seen, weights.T.astype(np.float32), group_spreads.T.astype(np.float32))


def _draw_spreads(prior: Prior, widths: list[int], random: np.random.Generator) -> tuple[Floats, ...]:
    """Draws the spread of each term, and the mean and spread of each weight."""
    usual, rare, rare_chance, rare_mean = prior.spreads.T
    together, apart = random.standard_normal((DRAWS, 1)), random.standard_normal((DRAWS, len(usual)))
    of_terms = usual * np.exp(SPREAD_DOUBT * (together + apart))
    term = np.repeat(np.arange(len(widths)), widths)
    odds = (rare_chance / (1 - rare_chance))[term] * np.exp(RARITY_DOUBT * random.standard_normal((DRAWS, 1)))
    is_rare = random.random(odds.shape) < odds / (1 + odds)
    spreads = np.maximum(of_terms[:, term], np.where(is_rare, rare[term], 0))
    return of_terms, np.where(is_rare, rare_mean[term], 0), spreads


def _resample(log_weights: Floats, count: int, random: np.random.Generator) -> Rows:
    weights = np.exp(log_weights - log_weights.max())
    while weights.sum() ** 2 / (weights**2).sum() < LEAST_EFFECTIVE_DRAWS:
        log_weights = 0.8 * log_weights
        weights = np.exp(log_weights - log_weights.max())
    return random.choice(len(weights), count, p=weights / weights.sum())
