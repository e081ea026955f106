"""The Pareto front of speed against memory."""

from collections.abc import Sequence

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.records.result import Point


def front_rows(speed: Floats, memory: Floats, allowed: Mask | None = None) -> Rows:
    """Returns the allowed rows that no other row beats in both speed and memory, leanest first."""
    rows = np.arange(len(speed)) if allowed is None else np.flatnonzero(allowed)
    rows = rows[np.lexsort((-speed[rows], memory[rows]))]
    fastest_before = np.maximum.accumulate(np.concatenate([[-np.inf], speed[rows]]))[:-1]
    return rows[speed[rows] > fastest_before]


def pareto_front(points: Sequence[Point]) -> list[Point]:
    speed, memory = np.array([p.result.speed for p in points]), np.array([p.result.memory for p in points])
    return [points[row] for row in front_rows(speed, memory)]
