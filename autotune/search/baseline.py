"""Picks the default baseline: the config that an expert would start from."""

from collections.abc import Sequence

import numpy as np

from autotune.knobs.config import Config
from autotune.records.result import Point, Result
from autotune.space.candidates import MEMORY_DOUBT, Candidates
from autotune.space.preferences import without_extras
from autotune.space.usual import usual_by_limit

MAX_ATTEMPTS = 3
# After running out of memory, the next attempt needs at most this share of the last.
BACK_OFF = 0.9


def default_baseline(candidates: Candidates, points: Sequence[Point] = ()) -> Config | None:
    """Returns the most usual config that fits and is not predicted to be far behind the fastest.

    Like a person, it backs off after a trial runs out of memory, and steps up after a trial shows far more
    room than was predicted.
    """
    results = {point.config: point.result for point in points}
    budget = candidates.budget.memory_gib
    limit = min(budget, candidates.table.job.gpu.memory_gib / (1 + MEMORY_DOUBT))
    first = _attempts(candidates, results, limit, MAX_ATTEMPTS)
    factor = _memory_factor(candidates, points)
    first_fits = first in results and candidates.budget.admits(results[first])
    if BACK_OFF < factor < 1 / BACK_OFF or (first_fits and factor > 1):
        return first
    second = _attempts(candidates, results, limit / factor, 1 if first_fits else MAX_ATTEMPTS)
    second_failed = second in results and not candidates.budget.admits(results[second])
    return first if second is None or (first_fits and second_failed) else second


def _attempts(
    candidates: Candidates, results: dict[Config, Result], limit: float, most: int
) -> Config | None:
    """Returns the first attempt that is untried or fits, or else the last. `limit` is predicted GiB."""
    budget, allowed, config = candidates.budget.memory_gib, candidates.host_fits, None
    for _ in range(most):
        rows = usual_by_limit(candidates, allowed & (candidates.memory <= limit))[1]
        if not len(rows):
            break
        row = rows[-1]
        config = candidates.table.config(row)
        if (result := results.get(config)) is None:
            break
        if result.ran_out_of_memory:
            limit = BACK_OFF * candidates.memory[row]
        elif budget < result.memory < np.inf:
            limit = candidates.memory[row] * budget / result.memory
        elif result.failure and not (plain := without_extras(candidates.table))[row]:
            allowed = allowed & plain
        else:
            break
    return config


def _memory_factor(candidates: Candidates, points: Sequence[Point]) -> float:
    """Returns measured over predicted memory. Only the first trial counts, so the baseline stays stable."""
    for point in points:
        if point.result.peak_memory_gib and (row := candidates.table.find(point.config)) is not None:
            return point.result.peak_memory_gib / candidates.memory[row]
    return 1.0
