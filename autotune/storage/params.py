"""Translates configs and results into Optuna's parameters, objectives and constraints."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.study import StudyDirection

from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import spell_value
from autotune.knobs.table import ConfigTable
from autotune.records.result import Budget, Result

DIRECTIONS = (StudyDirection.MAXIMIZE, StudyDirection.MINIMIZE)
OBJECTIVES = ("tokens/s/GPU", "peak memory (GiB)")
RECORD = "autotune"  # the user attribute that holds the whole `Trial`, once it has finished
CONFIG = "config"  # the user attribute that holds every knob that is not at its default

Distributions = Mapping[str, BaseDistribution]


def searched_knobs(candidates: ConfigTable, baseline: Config | None = None) -> Distributions:
    """Returns a distribution for each knob on which the candidates differ."""
    distributions = {}
    for name, (values, codes) in candidates.columns.items():
        used = [values[code] for code in np.flatnonzero(np.bincount(codes))]
        if len(used) > 1:
            used += [getattr(baseline, name)] if baseline else []
            distributions[name] = distribution_of(name, used, candidates.job)
    return distributions


def distribution_of(name: str, values: Iterable[Any], job: Job) -> BaseDistribution:
    """A count's range covers `values`, with 0 for null. Any other knob is categorical.

    Optuna lets a study widen a range but not add a choice, so the choices include all the knob's usual ones.
    """
    knob = KNOBS[name]
    if knob.kind == "count":
        counts = [int(value or 0) for value in values]
        return IntDistribution(min(counts), max(counts))
    words = map(spell_value, [knob.default, *knob.values(job), *values])
    return CategoricalDistribution(list(dict.fromkeys(words)))


def parameters(config: Config, distributions: Distributions) -> dict[str, Any]:
    """Returns the `params` and `distributions` arguments of `optuna.create_trial`.

    A count outside its range widens the range. Any other value that is not among the choices is left out.
    """
    values, used = {}, dict(distributions)
    for name, distribution in distributions.items():
        value = getattr(config, name)
        if isinstance(distribution, IntDistribution):
            values[name] = count = value or 0
            used[name] = IntDistribution(min(distribution.low, count), max(distribution.high, count))
        elif isinstance(distribution, CategoricalDistribution):
            choices = {spell_value(choice): choice for choice in distribution.choices}
            if spell_value(value) in choices:
                values[name] = choices[spell_value(value)]
    return {"params": values, "distributions": {name: used[name] for name in values}}


def objectives(result: Result, job: Job) -> tuple[float, float]:
    """A failed trial counts as having no speed and filling the GPU."""
    return result.speed, result.peak_memory_gib or job.gpu.memory_gib


def constraints(result: Result, budget: Budget) -> dict[str, float]:
    """A constraint is met when its value is zero or less."""
    host_gib = (result.host_memory_gib or 0) - budget.host_memory_gib if budget.host_memory_gib else 0.0
    return {
        "GiB over the GPU budget": (result.peak_memory_gib or 0) - budget.memory_gib,
        "GiB over the host budget": host_gib,
        "failed": float(not result.ok),
    }
