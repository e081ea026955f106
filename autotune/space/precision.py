"""The conditions under which a config that lowers precision may win. docs/checks.md has the errors."""

import math

from autotune.job.job import Job
from autotune.knobs.arrays import Mask
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.table import ConfigTable
from autotune.space.space import Space

# Lower precision must be this much faster than the best config without it.
LEAST_GAIN = 0.02
# The most micro batches that may be summed in a bf16 buffer. fp16 has three more bits, so it takes 8x more.
BF16_DEPTH = 32
ACCUMULATION = "grad_reduce_in_fp32"


def lowered(config: Config) -> list[str]:
    """Returns the names of the knobs with which the config lowers precision."""
    return [name for name in config.changes() if KNOBS[name].numerics == "lower precision"]


def at_full_precision(config: Config) -> Config:
    return config.but(**{name: KNOBS[name].default for name in lowered(config)})


def safe_depth(job: Job) -> int:
    return 8 * BF16_DEPTH if job.precision == "fp16" else BF16_DEPTH


def shallow_enough(table: ConfigTable, max_depth: float) -> Mask:
    """Returns the rows that sum at most `max_depth` micro batches into 16-bit gradients.

    No knob's rule can say this: the micro batch and the gradients' dtype are on different sides of the space.
    """
    return table[ACCUMULATION] | (table.micro_batches <= max_depth)


def depth_limit(job: Job, space: Space, users: Config | None) -> float:
    """Returns the most micro batches to sum in 16 bits: any number if the user rules out fp32 gradients."""
    if True not in space.values(ACCUMULATION, job):
        return math.inf
    own = users.micro_batches(job) if users and ACCUMULATION in lowered(users) else 0
    return max(own, safe_depth(job))


def lowered_by_user(job: Job, space: Space, users: Config | None) -> tuple[str, ...]:
    """Returns the knobs whose lower precision the user has fixed, or already runs with."""
    return tuple(
        name
        for name, knob in KNOBS.items()
        if knob.numerics == "lower precision"
        and (knob.default not in space.values(name, job) or (users and name in lowered(users)))
    )
