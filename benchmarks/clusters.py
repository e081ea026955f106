"""Calibrates on the smallest few runs of each published cluster, and predicts its other runs.

python benchmarks/clusters.py RUNS.jsonl... [--few 4]

A cluster is one data set's runs on one GPU type. The fit is that of `autotune calibrate`.
"""

import argparse
import sys
from collections import defaultdict

import numpy as np
from published import read_runs, run_inputs

from autotune.calibration.fit import calibrate
from autotune.calibration.runs import TimedRun, on_gpu
from autotune.errors import InputError
from autotune.job.gpus import Gpu
from autotune.knobs.table import ConfigTable
from autotune.predictor.rates import RATES, step_time_s

FEW = 4


def timed(run: dict) -> TimedRun:
    job, config, software = run_inputs(run)
    seconds = run["measured"]["step_time_s"]
    return TimedRun(source=run["id"], job=job, config=config, software=software, step_time_s=seconds)


def mean_error(runs: list[TimedRun], gpu: Gpu) -> float:
    tables = (ConfigTable.of(run.job.but(gpu=gpu), run.software, [run.config]) for run in runs)
    predicted = np.concatenate([step_time_s(table, np.ones(len(RATES))) for table in tables])
    return float(np.abs(predicted / [run.step_time_s for run in runs] - 1).mean())


def smallest_first(runs: list[TimedRun]) -> list[TimedRun]:
    return sorted(runs, key=lambda run: (run.job.gpus, run.job.model.parameters))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--few", type=int, default=FEW)
    options = parser.parse_args()
    clusters = defaultdict(list)
    for run in (run for path in options.runs for run in read_runs(path) if "time" in run["scores"]):
        try:
            own = timed(run)
        except InputError as error:
            print(f"Left out {run['id']}, which is refused: {error}", file=sys.stderr)
            continue
        clusters[run["dataset"], own.job.gpu].append(own)

    print(f"Mean error on the other runs, before and after calibrating on the {options.few} smallest")
    starts = f"{'from the shipped type':>24}{'from the data sheet':>24}"
    print(f"{'cluster':<26}{'seen to':>8}{'others':>7}{'up to':>7}{starts}")
    rows = []
    for (dataset, shipped), runs in sorted(clusters.items(), key=lambda item: (item[0][0], item[0][1].name)):
        if len(runs) < options.few + 2:
            continue
        ordered = smallest_first(runs)
        few, others = ordered[: options.few], ordered[options.few :]
        rows.append([before_and_after(few, others, gpu) for gpu in (shipped, data_sheet(shipped))])
        sizes = f"{few[-1].job.gpus:>8}{len(others):>7}{others[-1].job.gpus:>7}"
        print(f"{dataset + ', ' + shipped.name:<26}{sizes}{cells(rows[-1])}", flush=True)
    print(f"{'mean of the clusters':<48}{cells(np.mean(rows, axis=0))}")
    print("* a quarter less than before, or under 5%")


def data_sheet(gpu: Gpu) -> Gpu:
    """Returns the GPU as a user would describe it, without the efficiencies fitted to these runs."""
    fitted = [name for name in Gpu.model_fields if "efficiency" in name or name == "host_speed"]
    return gpu.but(**{name: Gpu.model_fields[name].default for name in fitted})


def before_and_after(few: list[TimedRun], others: list[TimedRun], gpu: Gpu) -> tuple[float, float]:
    return mean_error(others, gpu), mean_error(others, calibrate(on_gpu(few, gpu), gpu).gpu)


def cells(pairs) -> str:
    return "".join(
        f"{before:>14.1%} ->{after:>6.1%}{'*' if after <= 0.75 * before or after < 0.05 else ' '}"
        for before, after in pairs
    )


if __name__ == "__main__":
    main()
