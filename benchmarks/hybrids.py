"""Scores the predictor on published runs of hybrids and sparse attention. No constant was fitted to them.

python benchmarks/hybrids.py hybrids-and-finetuning.jsonl
"""

import sys
from collections import defaultdict
from statistics import median

from published import read_runs, run_inputs

from autotune.errors import InputError
from autotune.predictor.predict import predict_config
from autotune.units import GIB


def errors_of(run):
    """Returns the relative error of each figure that the run is scored on, and whether it is said to fit."""
    job, config, software = run_inputs(run)
    prediction, measured, errors = predict_config(job, config, software), run["measured"], {}
    if "time" in run["scores"]:
        errors["time"] = prediction.step_time_s / measured["step_time_s"] - 1
    if "memory" in run["scores"]:
        stages = [max(peaks.values()) for peaks in prediction.stage_allocated_gib]
        own = {"first": stages[0], "last": stages[-1]}.get(measured["memory_rank"], max(stages))
        errors["memory"] = own * GIB / measured["peak_allocated_bytes"] - 1
    return errors, prediction.peak_memory_gib <= job.gpu.memory_gib


def main(path):
    runs = [run for run in read_runs(path) if run.get("kind") == "hybrid"]
    scored, fitting, unread = defaultdict(list), 0, 0
    print(f"{'time':>8}{'memory':>8}  run")
    for run in runs:
        try:
            errors, fits = errors_of(run)
        except InputError as error:
            unread += 1
            print(f"{'not read':>16}  {run['id']}: {error}")
            continue
        fitting += fits
        for figure, error in errors.items():
            scored[figure, run["dataset"]].append(error)
            scored[figure, "all"].append(error)
        shown = (f"{errors[figure]:+8.1%}" if figure in errors else " " * 8 for figure in ("time", "memory"))
        print(f"{''.join(shown)}  {run['id']}{'' if fits else ' (said not to fit)'}")
    print(f"\nOf {len(runs)} runs, {len(runs) - unread} are read and {fitting} are said to fit.")
    for (figure, name), own in sorted(scored.items()):
        print(f"{name}: the median {figure} error of {len(own)} runs is {median(map(abs, own)):.1%}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
