"""Finds a space's best configs in a fraction of a study's time, for questions about many jobs.

A rough search of every layout picks a few, and only those get the study's own search. So the answer is a
config of the space, but can be a little slower than the study's.
"""

from dataclasses import replace

import numpy as np

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import knob_names, knobs_in
from autotune.knobs.table import ConfigTable
from autotune.records.result import Budget
from autotune.space.candidates import Candidates
from autotune.space.dominance import first_of_each_group
from autotune.space.legal import legal_configs
from autotune.space.pruning import first_round, select_candidates
from autotune.space.rules import ExtraRules
from autotune.space.space import AUTO, Space

FASTEST_LAYOUTS, LEANEST_LAYOUTS = 8, 4
CANDIDATES = 500


def quick_candidates(
    job: Job, software: Software, space: Space, rules: ExtraRules, budget: Budget, max_depth: float
) -> Candidates:
    try:
        rough = legal_configs(job, software, _rough(space), rules)
        layouts = _best_layouts(first_round(rough, budget, CANDIDATES, max_depth))
    except InputError:  # a fixed knob may need a value that the rough space lacks
        layouts = None
    legal = legal_configs(job, software, space, rules, layouts)
    return select_candidates(legal, budget, CANDIDATES, max_depth)


def _rough(space: Space) -> Space:
    """Narrows each knob that only fine-tunes a layout to its default and its lowest-memory value."""
    ends = {
        knob.name: (knob.default, *knob.lean)
        for knob in knobs_in("passes", "optimizer")
        if space.listing(knob.name) == AUTO
        and not (knob.kind == "flag" or knob.partitions_work or knob.first_round or knob.lean == AUTO)
    }
    return replace(space, knobs={**space.knobs, **ends})


def _best_layouts(rough: Candidates) -> ConfigTable:
    names = knob_names("kernels", "layout")
    layout, limit = rough.table.groups(names)[1], max(rough.budget.memory_gib, rough.memory.min())
    # A config over the budget must give up speed to fit: little with offload, and more with recompute.
    over = np.maximum(rough.memory / limit, 1)
    orders = [(np.argsort(over**cost / rough.speed), FASTEST_LAYOUTS) for cost in (0.2, 1, 10)]
    rows = []
    for order, count in [*orders, (np.argsort(rough.memory), LEANEST_LAYOUTS)]:
        rows += first_of_each_group(order, layout)[:count].tolist()
    chosen = rough.table.only(names).take(np.array(rows))
    return chosen.take(chosen.groups(names)[0])
