"""Reads the step time of steady training from the iteration lines of a Megatron-LM log."""

import re
from collections.abc import Iterable
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from autotune.errors import InputError

# The first steps compile kernels and fill the allocator.
WARMUP_STEPS = 3
# Every field ends in a bar, so a line that `srun` tore inside a number does not match. Some forks write
# `key=value`, with underscores. Primus adds the running mean after a slash.
ITERATION = re.compile(
    r"iteration[ =:]+(\d+)/\s*\d+ *\|.*?elapsed[ _]time[ _]per[ _]iteration[ _]\(?(m?s)\)? *[:=] *"
    r"(\d+\.?\d*)(?:/[\d.]+)? *\|"
)
_BATCH = re.compile(r"global[ _]batch[ _]size *[:=] *(\d+) *\|")
_LOST_STEPS = re.compile(r"number[ _]of[ _](?:skipped|nan)[ _]iterations *[:=] *[1-9]")
_PAUSE = re.compile(r"validation loss at|Evaluating|saving checkpoint|successfully saved checkpoint")
RESTART = re.compile(r"-{8} end of arguments -{8}")


class _Interval(NamedTuple):
    """The steps between two iteration lines."""

    last_step: int
    step_s: float
    usual: bool  # whether they ran at the job's global batch, with no skipped update
    after_pause: bool


def steady_step_s(lines: Iterable[str], global_batch_size: int) -> float:
    """Returns the median step time of the last launch, leaving out warm-up, evaluations and saves."""
    intervals = _intervals(lines, global_batch_size)
    if len(intervals) < 2:
        raise InputError(
            "It has no iteration line after the first, which includes the warm-up. The last rank prints them."
        )
    later = [pair for pair in pairwise(intervals) if pair[1].usual]
    if not later:
        raise InputError(
            f"It has no steps at the global batch of {global_batch_size} without skipped updates."
        )
    first_step = intervals[0].last_step
    # Each filter is dropped if it would leave nothing, as in a short log or one that saves at every line.
    warm = [own for before, own in later if before.last_step - first_step >= WARMUP_STEPS - 1] or [
        later[-1][1]
    ]
    steady = [own for own in warm if not own.after_pause] or warm
    return median(own.step_s for own in steady)


def _intervals(lines: Iterable[str], global_batch_size: int) -> list[_Interval]:
    intervals: list[_Interval] = []
    paused = False
    for line in lines:
        if "elapsed" in line and (match := ITERATION.search(line)):
            seconds, batch = float(match[3]) / (1000 if match[2] == "ms" else 1), _BATCH.search(line)
            usual = (
                seconds > 0
                and not _LOST_STEPS.search(line)
                and (not batch or int(batch[1]) == global_batch_size)
            )
            intervals.append(_Interval(int(match[1]), seconds, usual, paused))
            paused = False
        elif RESTART.search(line):
            intervals = []
        elif _PAUSE.search(line):
            paused = True
    return intervals
