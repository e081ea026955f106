"""A study with no trials: the predictor's own front."""

import numpy as np

from autotune.knobs import Config
from autotune.predictor import predict_configs
from autotune.record import Trial
from autotune.study.field import Field, Rows
from autotune.study.journal import Journal

# The predicted front has thousands of points, most of them a hair apart.
FRONT_POINTS = 16
# When nothing fits the card, the front is shown up to this multiple of the leanest config.
NEAR_LEANEST = 1.5


def record_predictions(journal: Journal, field: Field, baseline: Config | None) -> None:
    setup = journal.setup
    front = field.front(field.host_fits)
    memory = field.memory[front]
    inside = front[memory <= setup.budget.memory_gib]
    beyond = front[(memory > setup.budget.memory_gib) & (memory <= setup.job.gpu.memory_gib)]
    rows = [*_spread(field, inside, FRONT_POINTS), *_spread(field, beyond, FRONT_POINTS // 4)]
    shown = rows or list(_spread(field, front[memory <= NEAR_LEANEST * field.memory.min()], FRONT_POINTS))
    configs = list(dict.fromkeys(filter(None, [baseline, *map(field.table.config, shown)])))
    for config, prediction in zip(configs, predict_configs(setup.job, configs, setup.stack), strict=True):
        trial = Trial(
            number=journal.start(config),
            role="baseline" if config == baseline else "search",
            config=config,
            result=prediction.result(),
            predicted=prediction.result(),
            question=setup.question,
        )
        journal.finish(trial)


def _spread(field: Field, front: Rows, count: int) -> Rows:
    """Points evenly spaced along the curve, both ends among them."""
    if len(front) <= count:
        return front
    length = sum(
        (axis - axis[0]) / (axis[-1] - axis[0]) for axis in (field.memory[front], field.speed[front])
    )
    return front[np.unique(np.minimum(np.searchsorted(length, np.linspace(0, 2, count)), len(front) - 1))]
