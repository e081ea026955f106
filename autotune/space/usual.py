"""Finds the config that an expert would start from, under each limit on GPU memory.

Rules of thumb put the configs in order. They can miss by half on a large mixture of experts, where an expert
would estimate the speeds first. So a config is passed over if it is predicted to be far behind the fastest.
"""

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.records.pareto import front_rows
from autotune.space.candidates import Candidates
from autotune.space.preferences import is_standard, most_usual_first

# A baseline reaches this share of the fastest standard config's speed, and this share of any config's.
OF_STANDARD, OF_ANY = 0.92, 0.85
# Speeds are compared in steps of this factor, so that pruning need keep only a few configs for each step.
SPEED_STEP = 1.02


def usual_by_limit(candidates: Candidates, allowed: Mask) -> tuple[Floats, Rows]:
    """Returns the limits in GiB at which the answer changes, from the tightest, and the row for each."""
    memory, level = candidates.memory, speed_level(candidates.speed)
    demanded = speed_level(candidates.speed * np.where(is_standard(candidates.table), OF_STANDARD, OF_ANY))
    pace = front_rows(demanded, memory, allowed)
    rows = np.flatnonzero(allowed)
    rows = rows[level[rows] >= demanded[pace][np.searchsorted(memory[pace], memory[rows], side="right") - 1]]
    rows = rows[most_usual_first(candidates.table.take(rows))]
    found: dict[float, int] = {}
    for row, end in zip(pace, [*memory[pace[1:]], np.inf], strict=False):
        fast_enough = rows[(level[rows] >= demanded[row]) & (memory[rows] < end)]
        for usual in first_under_each_limit(fast_enough, memory):
            found[max(memory[usual], memory[row])] = usual
    limits, usual_rows = np.array(list(found)), np.array(list(found.values()), np.intp)
    changes = np.diff(usual_rows, prepend=-1) != 0
    return limits[changes], usual_rows[changes]


def speed_level(speed: Floats) -> Floats:
    return np.floor(np.log(speed) / np.log(SPEED_STEP))


def first_under_each_limit(order: Rows, memory: Floats) -> Rows:
    """Returns the rows that are the first in `order` to fit some limit, leanest first."""
    least_before = np.minimum.accumulate(np.concatenate([[np.inf], memory[order]]))[:-1]
    return order[memory[order] < least_before][::-1]
