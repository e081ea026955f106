"""The Pareto front of speed against memory."""

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows


def front_rows(speed: Floats, memory: Floats, allowed: Mask | None = None) -> Rows:
    """Returns the allowed rows that no other row beats in both speed and memory, leanest first."""
    rows = np.arange(len(speed)) if allowed is None else np.flatnonzero(allowed)
    # Sorting by two keys is slow, so a sort by memory alone first drops the rows that are clearly beaten.
    rows = rows[np.argsort(memory[rows])]
    rows = np.sort(rows[speed[rows] == np.maximum.accumulate(speed[rows])])
    rows = rows[np.lexsort((-speed[rows], memory[rows]))]
    fastest_before = np.maximum.accumulate(np.concatenate([[-np.inf], speed[rows]]))[:-1]
    return rows[speed[rows] > fastest_before]
