"""Scores the predictor on published runs of hybrids and sparse attention.

python benchmarks/hybrids.py hybrids-and-finetuning.jsonl

One constant is fitted to these runs, the speed of the recurrences' kernels. The last lines score each data
set with the value that the other data sets give.
"""

import sys
from collections import defaultdict
from statistics import mean, median
from unittest.mock import patch

import numpy as np
from published import read_runs, run_inputs

from autotune.errors import InputError
from autotune.models.blocks import mixer
from autotune.predictor.error_bands import _BANDS
from autotune.predictor.predict import predict_configs
from autotune.units import GIB

SPEEDS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def errors_of(run, inputs):
    """Returns the relative error of each figure that the run is scored on, and whether it is said to fit."""
    job, config, software = inputs
    (prediction,) = predict_configs(job, [config], software)  # which, unlike `predict_config`, has no cache
    measured, errors = run["measured"], {}
    if "time" in run["scores"]:
        errors["time"] = prediction.step_time_s / measured["step_time_s"] - 1
    if "memory" in run["scores"]:
        stages = [max(peaks.values()) for peaks in prediction.stage_allocated_gib]
        own = {"first": stages[0], "last": stages[-1]}.get(measured["memory_rank"], max(stages))
        errors["memory"] = own * GIB / measured["peak_allocated_bytes"] - 1
    return errors, prediction.peak_memory_gib <= job.gpu.memory_gib


def cross_validate(timed):
    errors = {}
    for speed in SPEEDS:
        with patch.object(mixer, "RECURRENCE_SPEED", speed):
            errors[speed] = [
                (run["dataset"], abs(errors_of(run, inputs)[0]["time"])) for run, inputs in timed
            ]

    def fitted(without=None):
        return min(SPEEDS, key=lambda speed: mean(e for name, e in errors[speed] if name != without))

    held_out = []
    for dataset in dict.fromkeys(run["dataset"] for run, _ in timed):
        own = [error for name, error in errors[fitted(dataset)] if name == dataset]
        print(
            f"{dataset} held out: a speed of {fitted(dataset)} gives a median time error of {median(own):.1%}"
        )
        held_out += own
    print(f"Each data set held out: {median(held_out):.1%}. All of them fit a speed of {fitted()}.")


def band_coverage(ratios):
    """`ratios` has each timed run's data set, and its measured time over its predicted one."""
    shipped = _BANDS["hybrid"].step_time
    others = {name: np.quantile([r for n, r in ratios if n != name], (0.1, 0.9)) for name, _ in ratios}
    inside = mean(shipped.low <= ratio <= shipped.high for _, ratio in ratios)
    held_out = mean(bool(others[name][0] <= ratio <= others[name][1]) for name, ratio in ratios)
    print(f"The band for time holds {inside:.0%}. One made from the other data sets holds {held_out:.0%}.")


def main(path):
    runs = [run for run in read_runs(path) if run.get("kind") == "hybrid"]
    scored, timed, fitting, unread = defaultdict(list), [], 0, 0
    print(f"{'time':>8}{'memory':>8}  run")
    for run in runs:
        try:
            errors, fits = errors_of(run, inputs := run_inputs(run))
        except InputError as error:
            unread += 1
            print(f"{'not read':>16}  {run['id']}: {error}")
            continue
        fitting += fits
        timed += [(run, inputs)] if "time" in errors else []
        for figure, error in errors.items():
            scored[figure, run["dataset"]].append(error)
            scored[figure, "all"].append(error)
        shown = (f"{errors[figure]:+8.1%}" if figure in errors else " " * 8 for figure in ("time", "memory"))
        print(f"{''.join(shown)}  {run['id']}{'' if fits else ' (said not to fit)'}")
    print(f"\nOf {len(runs)} runs, {len(runs) - unread} are read and {fitting} are said to fit.")
    for (figure, name), own in sorted(scored.items()):
        print(f"{name}: the median {figure} error of {len(own)} runs is {median(map(abs, own)):.1%}")
    band_coverage([(run["dataset"], 1 / (1 + errors_of(run, inputs)[0]["time"])) for run, inputs in timed])
    cross_validate(timed)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
