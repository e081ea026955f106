"""Extrapolates from short steps to a step of the whole global batch."""

from collections.abc import Sequence
from statistics import median


def fit_step_time(steps: Sequence[tuple[int, float]], micro_batches: int) -> tuple[float, float, float]:
    """Returns the time of a step of `micro_batches`, its fixed part, and the time of one micro batch.

    `steps` holds (micro batches, seconds) at one or two step lengths. With one, the parts cannot be told
    apart and everything counts as per micro batch. Medians keep a stalled step from bending the line.
    """
    short, long = min(steps)[0], max(steps)[0]
    short_s, long_s = (median(seconds for count, seconds in steps if count == n) for n in (short, long))
    slope = long_s / long
    if long > short and long_s > short_s:
        slope = min(slope, (long_s - short_s) / (long - short))
    per_step = long_s - slope * long
    return per_step + slope * micro_batches, per_step, slope
