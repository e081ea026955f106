"""The second round: knobs that would multiply the space, tried on the configs that could gain from them.

Each in turn is varied on the most promising configs so far, so later knobs build on earlier ones. Unlike the
first round this is a local search: it can miss a config that only several such knobs together make good.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.knobs.arrays import Rows
from autotune.knobs.config import KNOBS, knobs_in
from autotune.space.candidates import HOPELESS, Candidates
from autotune.space.dominance import first_of_each_group
from autotune.space.legal import LegalConfigs, variants
from autotune.space.precision import shallow_enough
from autotune.space.usual import usual_by_limit

# How many configs are varied along each front, and how many of the ways to partition the work.
FRONT_SEEDS, PARTITION_SEEDS = 100, 200
LEAST_GAIN = 0.003  # A setting that gains less than this, in speed or in memory, is not worth having.


def refine(
    candidates: Candidates,
    legal: LegalConfigs,
    max_depth: float,
    measured: bool,
    shares: Sequence[float] = (1,),
) -> Candidates:
    """Adds the second round's configs. It searches under each of these fractions of the budget."""
    space, found = legal.space, [candidates]

    def most_promising(pool: Candidates) -> Candidates:
        rows = [_promising(pool, share * pool.budget.memory_gib) for share in shares]
        rows.append(usual_by_limit(pool, pool.fits)[1])  # so that the baseline can have these knobs too
        return pool.take(np.unique(np.concatenate(rows)))

    seeds = most_promising(candidates)
    # What the optimizer's knobs save decides which activations have to go, so they come before the passes'.
    for knob in knobs_in("kernels", "layout", "optimizer", "passes"):
        if not space.defers(knob.name):
            continue
        table, parents = variants(seeds.table, knob, space, legal.extra)
        if len(table):
            varied, allowed = Candidates.predict(table, candidates.budget), shallow_enough(table, max_depth)
            gain = np.maximum(varied.speed / seeds.speed[parents], seeds.memory[parents] / varied.memory) - 1
            gains = varied.take(np.flatnonzero(allowed & (gain >= LEAST_GAIN)))
            found.append(varied.take(np.flatnonzero(allowed)) if measured else gains)
            seeds = most_promising(Candidates.concatenate([seeds, gains]))
    if len(found) == 1:
        return candidates
    distinct = Candidates.concatenate(found).distinct()
    return replace(distinct, second_round=len(distinct.table) - len(candidates.table))


def _promising(candidates: Candidates, budget_gib: float) -> Rows:
    """Returns the rows worth varying. Some are over the budget, since a knob may bring them under it."""
    table, speed, memory = candidates.table, candidates.speed, candidates.memory
    limit = max(budget_gib, memory.min())
    possible = memory <= HOPELESS * limit
    if (possible & candidates.host_fits).any():
        possible &= candidates.host_fits
    chosen = []
    for allowed in (possible, possible & table.full_precision):
        if len(front := candidates.front(allowed)):
            # These rows are evenly spread by memory, and include the two on either side of the budget.
            places = np.searchsorted(
                memory[front], [*np.linspace(memory[front[0]], memory[front[-1]], FRONT_SEEDS), limit]
            )
            chosen += [front[np.minimum(places, len(front) - 1)], front[np.maximum(places[-1:] - 1, 0)]]

    # A config that is over the budget must give up about as large a share of its speed to get under it.
    promise = np.where(possible, speed / np.maximum(memory / limit, 1), 0)
    # The best config of each group stays. Some knobs rule out one way of saving activation memory, so each
    # way gets its own group. So do the configs that already fit, in case no knob saves more.
    partition = table.groups(name for name, knob in KNOBS.items() if knob.partitions_work)[1]
    columns = (partition, table.recompute_level, table["cpu_offloading_num_layers"] > 0, memory > limit)
    group = np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns])
    best_of_each = first_of_each_group(np.argsort(-promise, kind="stable"), group)
    return np.unique(np.concatenate([*chosen, best_of_each[:PARTITION_SEEDS]]))
