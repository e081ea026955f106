"""Fits the predictor's time constants to published runs, and cross-validates them by data set.

    python benchmarks/calibrate.py RUNS.jsonl...

The fit starts from round values that are usual for such hardware and software, and is pulled towards them.
Each data set is then predicted by a fit that never saw it. Those errors give the error bands, whose coverage
is again scored on a data set that had no part in them. Allocated memory has no fitted constant.
"""

import dataclasses
import sys
from collections import Counter, defaultdict

import numpy as np
from published import read_runs
from sweeps import any_run_inputs

from autotune.error_model import robust_step
from autotune.knobs.table import ConfigTable
from autotune.predictor.error_bands import COVERAGE, kind_of
from autotune.predictor.kernel_time import Constants
from autotune.predictor.predict import predict_table

SHARED = {
    "memory_efficiency": 0.8,
    "untuned_efficiency": 0.6,
    "nvlink_efficiency": 0.7,
    "network_efficiency": 0.8,
    "spanning_efficiency": 0.55,
    "handoff_s": 1.5e-3,
    "overlap_cost": 0.25,
    "operator_s": 40e-6,
    "engine_operator_s": 80e-6,
    "epilogue_cost": 0.5,
    "grouped_efficiency": 0.85,
    "all_to_all_efficiency": 0.6,
    "dispatch_efficiency": 0.6,
    "exchange_cost": 0.5,
}
KERNELS = ("matmul_efficiency", "attention_efficiency", "quantized_efficiency")
# Each generation's rates outgrew its power limit, so it sustains less of them.
GENERATIONS = {
    "Ampere": (0.87, 0.65, 0.6),
    "Hopper": (0.7, 0.6, 0.65),
    "Blackwell": (0.5, 0.45, 0.55),
    "Grace Blackwell": (0.6, 0.5, 0.6),
    "Blackwell Ultra": (0.6, 0.6, 0.65),
}
PRIOR = SHARED | {
    f"{generation} {kernel}": value
    for generation, values in GENERATIONS.items()
    for kernel, value in zip(KERNELS, values, strict=True)
}
PULL = 0.08  # moving a constant by a quarter costs as much as an error of 2% on a whole data set
NOISE = 0.03  # errors beyond this count in proportion, not squared: some runs' settings are only assumed
WEIGHT = {"dense": 1, "experts or fp8": 0.4}  # the second kind's speed rests on kernels that no flag names
STEP = 0.02


def generation(gpu):
    if gpu.compute_capability > 10:
        return "Blackwell Ultra"
    if gpu.nvlink_domain:
        return "Grace Blackwell"
    return {8: "Ampere", 9: "Hopper", 10: "Blackwell"}[int(gpu.compute_capability)]


class Runs:
    """The timed runs of Megatron and its forks."""

    def __init__(self, paths):
        runs = [
            run
            for path in paths
            for run in read_runs(path)
            if {"time", "search"} & set(run["scores"])
            and run["measured"].get("step_time_s")
            and (run.get("args") or run["config"]["transformer_impl"])
        ]
        inputs = [any_run_inputs(run) for run in runs]
        self.measured = np.array([run["measured"]["step_time_s"] for run in runs])
        self.datasets = np.array([run["dataset"] for run in runs])
        self.scored = np.array(["time" in run["scores"] for run in runs])
        self.kinds = np.array([kind_of(job) for job, _, _ in inputs])
        self.generations = np.array([generation(job.gpu) for job, _, _ in inputs])
        groups = list(zip(self.kinds, self.datasets, self.scored, strict=True))
        counts = Counter(groups)
        self.weights = np.array([WEIGHT[group[0]] / counts[group] for group in groups])
        self.batches = defaultdict(dict)
        for number, (job, config, software) in enumerate(inputs):
            self.batches[job, software][number] = config

    def log_errors(self, logs, wanted=None):
        """`logs` are those of each constant over its prior. Only the runs that are `wanted` get a value."""
        values = dict(zip(PRIOR, np.exp(logs) * list(PRIOR.values()), strict=True))
        constants = Constants(**{field.name: values[field.name] for field in dataclasses.fields(Constants)})
        predicted = np.full(len(self.measured), np.nan)
        for (job, software), configs in self.batches.items():
            if wanted is None or wanted[list(configs)].any():
                gpu = job.gpu.but(**{kernel: values[f"{generation(job.gpu)} {kernel}"] for kernel in KERNELS})
                table = ConfigTable.of(job.but(gpu=gpu), software, list(configs.values()))
                predicted[list(configs)] = predict_table(table, constants).step_time_s
        return np.log(predicted / self.measured)

    def fit(self, rounds=2):
        """Gauss-Newton, since each evaluation of the predictor takes a second or so."""
        logs = np.zeros(len(PRIOR))
        for _ in range(rounds):
            errors = self.log_errors(logs)
            self.slopes = self._slopes(logs, errors)
            logs = self.step(logs, errors, np.ones(len(errors), bool))
        return logs

    def _slopes(self, logs, errors):
        """A run has one generation, so one evaluation moves a kernel's efficiency on all of them."""
        moved = {
            name: self.log_errors(logs + STEP * np.array([own.split()[-1] == name for own in PRIOR])) - errors
            for name in (*SHARED, *KERNELS)
        }
        columns = [moved[name] for name in SHARED]
        columns += [moved[kernel] * (self.generations == own) for own in GENERATIONS for kernel in KERNELS]
        return np.stack(columns, axis=1) / STEP

    def step(self, logs, errors, used):
        return robust_step(self.slopes, errors, used * np.sqrt(self.weights), logs, PULL, NOISE)

    def held_out_errors(self, fitted, errors):
        """Scores each data set after one more step of the fit, in which that set is left out."""
        held_out = np.empty(len(errors))
        for dataset in set(self.datasets):
            own = self.datasets == dataset
            held_out[own] = self.log_errors(self.step(fitted, errors, ~own), wanted=own)[own]
        return held_out

    def band(self, log_errors, used):
        """The measured time over the predicted, at the two ends. Each data set weighs the same."""
        ends, weights = [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2], self.weights[used]
        return np.exp(np.quantile(-log_errors[used], ends, weights=weights, method="inverted_cdf"))


def print_scores(runs, kind, fitted, held_out):
    print(f"\n{kind + ': mean (median) error':<38}{'fitted':>16}{'held out':>16}{'in the band':>14}")
    scored, rows = runs.scored & (runs.kinds == kind), []
    columns = [np.abs(np.expm1(errors)) for errors in (fitted, held_out)]
    for dataset in sorted(set(runs.datasets[scored])):
        own = scored & (runs.datasets == dataset)
        low, high = runs.band(held_out, scored & ~own if (scored & ~own).any() else own)
        inside = np.mean((low <= np.exp(-held_out[own])) & (np.exp(-held_out[own]) <= high))
        rows.append([*(errors[own].mean() for errors in columns), inside])
        cells = (f"{errors[own].mean():.1%} ({np.median(errors[own]):.1%})" for errors in columns)
        print(f"{dataset:<32}{own.sum():>6}" + "".join(f"{cell:>16}" for cell in cells) + f"{inside:>14.0%}")
    means = np.mean(rows, axis=0)
    print(f"{'mean of the data sets':<38}{means[0]:>16.1%}{means[1]:>16.1%}{means[2]:>14.0%}")
    print(
        f"{'median of all runs':<38}" + "".join(f"{np.median(errors[scored]):>16.1%}" for errors in columns)
    )
    low, high = runs.band(held_out, scored)
    print(f"{COVERAGE:.0%} of the steps took from {low:.3f} to {high:.3f} times the held-out prediction.")


def main(paths):
    runs = Runs(paths)
    fitted = runs.fit()
    for (name, prior), log in zip(PRIOR.items(), fitted, strict=True):
        print(f"{name:<40}{prior:>8.3g} -> {prior * np.exp(log):.3g}", flush=True)
    errors = runs.log_errors(fitted)
    held_out = runs.held_out_errors(fitted, errors)
    for kind in sorted(set(runs.kinds)):
        print_scores(runs, kind, errors, held_out)


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
