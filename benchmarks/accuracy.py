"""Scores the predictor on published GPU runs, beside Megatron's memory formula and a flat 45% utilisation.

python benchmarks/accuracy.py RUNS.jsonl [--predictions OUT.jsonl]

Each `memory` and `time` run's `args` go through the reader of `autotune predict --from`.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from baselines import flat_step_time, megatron_bytes
from published import read_runs, run_inputs
from sweeps import any_run_inputs

from autotune.errors import AutotuneError
from autotune.files import write_atomic
from autotune.job.loading import load_model, make_job
from autotune.job.software import Software
from autotune.predictor.error_bands import error_bands
from autotune.predictor.predict import predict_config, predict_configs, predict_table
from autotune.space.legal import legal_configs
from autotune.space.space import load_space
from autotune.units import GIB

LARGE_HIDDEN_SIZE = 4096


class Answer(NamedTuple):
    peak_allocated_bytes: int | None = None
    step_time_s: float | None = None
    fits: bool | None = None
    peak_device_bytes: int | None = None


def answers(run):
    """Ours and the baselines'. Of what was measured, this reads only which rank's memory it was."""
    try:
        scored = {"memory", "time", "device"} & set(run.get("scores") or ())
        job, config, software = run_inputs(run) if scored else any_run_inputs(run)
    except (AutotuneError, AttributeError, KeyError, TypeError, ValueError) as error:
        print(f"No prediction for {run.get('id')}: {error!r}", file=sys.stderr)
        return Answer(), Answer()
    prediction = predict_config(job, config, software)
    stages = [max(peaks.values()) for peaks in prediction.stage_allocated_gib]
    peak = {"first": stages[0], "last": stages[-1]}.get(measured(run, "memory_rank"), max(stages))
    formula, device = megatron_bytes(job, config), prediction.peak_memory_gib
    return (
        Answer(round(peak * GIB), prediction.step_time_s, device <= job.gpu.memory_gib, round(device * GIB)),
        Answer(round(formula), flat_step_time(job), formula <= job.gpu.memory_gib * GIB, round(formula)),
    )


def measured(run, name):
    return (run.get("measured") or {}).get(name)


def errors(answered, tag, name, keep=lambda run: True):
    """Returns an array for each data set, with each run's relative error and the baseline's."""
    rows = {}
    for run, pair in answered:
        truth = measured(run, "oom" if name == "fits" else name)
        if tag in (run.get("scores") or ()) and truth is not None and keep(run):
            guesses = [getattr(answer, name) for answer in pair]
            row = [
                1.0 if x is None else float(x == truth) if name == "fits" else abs(x / truth - 1)
                for x in guesses
            ]
            rows.setdefault(str(run.get("dataset")), []).append(row)
    return {dataset: np.array(rows[dataset]) for dataset in sorted(rows)}


def print_row(label, runs, *pairs):
    cells = "".join(f"{f'{ours:.2%} ({baseline:.1%})':>20}" for ours, baseline in pairs)
    print(f"  {label:<16}{runs:>6}{cells}")


def print_heading(title, *columns):
    print(f"\n{title}\n  {'':<16}{'runs':>6}" + "".join(f"{column:>20}" for column in columns))


def print_scores(answered):
    def memory(keep):
        by_dataset = errors(answered, "memory", "peak_allocated_bytes", keep)
        return np.concatenate([np.empty((0, 2)), *by_dataset.values()])

    if groups := errors(answered, "memory", "peak_allocated_bytes"):
        print_heading(
            "Error of peak allocated bytes (Megatron's formula)", "median", "90th percentile", "mean"
        )
        groups |= {
            "all": memory(lambda run: True),
            "large": memory(
                lambda run: ((run.get("model") or {}).get("hidden_size") or 0) >= LARGE_HIDDEN_SIZE
            ),
            "single stage": memory(
                lambda run: (run.get("config") or {}).get("pipeline_model_parallel_size") == 1
            ),
        }
        for label, rows in groups.items():
            if len(rows):
                print_row(label, len(rows), *np.quantile(rows, [0.5, 0.9], axis=0), rows.mean(axis=0))
    for tag, name, title in (
        ("device", "peak_device_bytes", "Error of the whole device's peak (Megatron's formula)"),
        ("time", "step_time_s", "Error of step time (flat 45% utilisation)"),
        ("fits", "fits", "Wrong verdicts on whether a run fits (Megatron's formula)"),
    ):
        if groups := errors(answered, tag, name):
            print_heading(title, "mean")
            for label, rows in groups.items():
                print_row(label, len(rows), rows.mean(axis=0))
            means = [rows.mean(axis=0) for rows in groups.values()]
            print_row("mean of these", sum(map(len, groups.values())), np.mean(means, axis=0))


def print_bands(answered):
    """Prints how often the memory bands hold. calibrate.py scores the bands for step time."""
    for tag, name in (("memory", "peak_allocated_bytes"), ("device", "peak_device_bytes")):
        ratios, inside = [], []
        for run, (ours, _) in answered:
            if tag in (run.get("scores") or ()) and measured(run, name) and getattr(ours, name):
                ratios.append(measured(run, name) / getattr(ours, name))
                low, high = error_bands(run_inputs(run).job).peak_memory
                inside.append(low <= ratios[-1] <= high)
        if ratios:
            print(
                f"\n{name}: {np.mean(inside):.0%} of {len(ratios)} runs lie in their error band. "
                f"The lowest prediction is off by {1 / max(ratios) - 1:+.1%}."
            )


def print_speed():
    job = make_job(load_model("esm2-15b"), 8)
    table = legal_configs(job, Software(), load_space("default")).table
    configs = [table.config(row) for row in range(0, len(table), 100)]
    print(f"\nConfigs predicted in a second of processor time, for {job}")
    for label, count, work in (
        ("the default space", len(table), lambda: predict_table(table)),
        ("with breakdowns", len(configs), lambda: predict_configs(job, configs, Software())),
    ):
        start = time.process_time()
        work()
        print(f"  {label:<20}{count / (time.process_time() - start):>12,.0f}  ({count:,} configs)")


@click.command(help=__doc__)
@click.argument("runs", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--predictions", type=click.Path(dir_okay=False, path_type=Path), help="Write a line for each run."
)
def main(runs, predictions):
    if predictions and predictions.resolve() == runs.resolve():
        raise click.UsageError("The predictions would overwrite the runs.")
    try:
        answered = [(run, answers(run)) for run in read_runs(runs)]
    except AutotuneError as error:
        raise click.UsageError(str(error)) from None
    if predictions:
        lines = (json.dumps({"id": run.get("id")} | ours._asdict()) + "\n" for run, (ours, _) in answered)
        write_atomic(predictions, "".join(lines))
    print(f"Predicted {sum(ours != Answer() for _, (ours, _) in answered):,} of {len(answered):,} runs.")
    print_scores(answered)
    print_bands(answered)
    print_speed()


if __name__ == "__main__":
    main()
