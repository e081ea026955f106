"""Estimates each candidate's chance of running, apart from whether it fits on the GPU."""

from collections.abc import Mapping

import numpy as np

from autotune.knobs.arrays import Floats, Mask
from autotune.records.result import Result
from autotune.space.candidates import Candidates

# The prior rate of random failures, as if this many trials had already failed and run.
PRIOR_FAILED, PRIOR_RAN = 0.7, 5
# The odds that a knob's value never works on this machine, before any trial has had it.
BROKEN_ODDS = 0.05
# This is not zero, so that one misread failure cannot hide the rest of a small space for good.
RULED_OUT = 1e-3


def chance_of_running(candidates: Candidates, results: Mapping[int, Result]) -> Floats:
    host = np.where(_too_much_host_memory(candidates, results), RULED_OUT, 1)
    return host * _free_of_broken_values(candidates, results)


def _too_much_host_memory(candidates: Candidates, results: Mapping[int, Result]) -> Mask:
    # What the predictor leaves out of a process's memory is much the same for every config.
    unexplained = [
        result.host_memory_gib - candidates.host_memory[row]
        for row, result in results.items()
        if result.host_memory_gib
    ]
    expected = candidates.host_memory + (np.median(unexplained) if unexplained else 0)
    over = expected > (candidates.budget.host_memory_gib or np.inf)
    for row, result in results.items():
        if result.failure and result.failure.cause == "host_out_of_memory":
            over |= candidates.host_memory >= candidates.host_memory[row]
    return over


def _free_of_broken_values(candidates: Candidates, results: Mapping[int, Result]) -> Floats:
    """Returns each row's chance of having no knob value that always fails on this machine.

    A failure's suspects are its knob values that no working trial has had. One failure proves little, but
    each further failure with the same suspect multiplies the odds.
    """
    columns = [codes for values, codes in candidates.table.columns.values() if len(values) > 1]
    working = [row for row, result in results.items() if result.ok]
    suspects = [
        [(knob, codes[row]) for knob, codes in enumerate(columns) if codes[row] not in codes[working]]
        for row, result in results.items()
        if result.failure and not result.ran_out_of_memory
    ]
    patternless = PRIOR_FAILED + suspects.count([])
    rate = patternless / (patternless + PRIOR_RAN + len(working))
    odds: dict[tuple[int, int], float] = {}
    for values in suspects:
        otherwise = 1 - (1 - rate) / (1 + BROKEN_ODDS) ** (len(values) - 1)
        for value in values:
            odds[value] = odds.get(value, BROKEN_ODDS) / otherwise
    chance = np.full(len(candidates.table), 1 - rate)
    for (knob, code), against in odds.items():
        chance[columns[knob] == code] *= max((1 + BROKEN_ODDS) / (1 + against), RULED_OUT)
    return chance
