"""Finds the least that a run has to change after it ran out of memory."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.errors import InputError
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.table import ConfigTable
from autotune.search.request import Request
from autotune.space.candidates import MEMORY_DOUBT, Candidates
from autotune.space.legal import legal_configs
from autotune.space.precision import shallow_enough
from autotune.space.usual import first_under_each_limit


def smallest_changes(request: Request, candidates: Candidates) -> list[tuple[float, Config]]:
    """Returns each answer with the least budget at which it is the answer.

    An answer keeps full precision and validated knobs if it can. It then changes the fewest things, and of
    such configs it is the fastest.
    """
    assert request.baseline
    pool = Candidates.concatenate([candidates, _neighbours(request, request.baseline, candidates)])
    table, own = pool.table, request.baseline
    differs = {name: ~table.equals(name, getattr(own, name)) for name in KNOBS}
    changes, lowers, unproven = (np.zeros(len(table)) for _ in range(3))
    for name, knob in KNOBS.items():
        # A knob that only says how another works, such as how many layers to recompute, is no further change.
        follows = np.any([differs[leader] for leader in knob.leaders], axis=0)
        changes += differs[name] & ~follows
        lowers += differs[name] & (knob.numerics == "lower precision") & ~table.equals(name, knob.default)
        unproven += differs[name] & (not knob.validated) & ~table.equals(name, knob.default)
    order = np.lexsort((-pool.speed, changes, unproven > 0, lowers > 0))
    rows = first_under_each_limit(order[(pool.host_fits & (changes > 0))[order]], pool.memory)
    steps = sorted((float(pool.memory[row]), table.config(row)) for row in rows)
    # The safety margin applies from the least budget under which some config can keep it.
    with_margin = [(gib * (1 + MEMORY_DOUBT), config) for gib, config in steps]
    return [*(step for step in steps if step[0] < with_margin[0][0]), *with_margin]


def _neighbours(request: Request, own: Config, like: Candidates) -> Candidates:
    """Returns every config of the space that changes one knob. Pruning keeps few of those."""
    job, software, space = request.job, request.software, request.space
    tables = [like.table.take(np.arange(0))]
    for name in KNOBS:
        if len(space.values(name, job)) > 1 and not KNOBS[name].leaders:
            knobs: dict[str, Any] = {
                other: space.listing(other)
                if name in (other, *knob.leaders) or knob.balanced
                else (getattr(own, other),)
                for other, knob in KNOBS.items()
            }
            with suppress(InputError):
                tables.append(legal_configs(job, software, replace(space, knobs=knobs), request.rules).table)
    table = ConfigTable.concatenate(tables)
    return Candidates.predict(
        table.take(np.flatnonzero(shallow_enough(table, request.max_depth))), like.budget
    )
