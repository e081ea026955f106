"""Fits the predictor's time constants to published runs, and cross-validates them by source.

    python benchmarks/calibrate.py RUNS.jsonl... [--ordinary INDEPENDENT.jsonl]

The fit starts from round values that are usual for such hardware and software, and is pulled towards them.
Each data set is then predicted by a fit that never saw it. Those errors give the error bands, whose coverage
is again scored on a data set that had no part in them. Allocated memory has no fitted constant.

The runs of ordinary teams are fitted like the others, and scored apart. So is `autotune calibrate` on them.
"""

import argparse
import dataclasses
import math
import sys
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from clusters import FEW, before_and_after, data_sheet, smallest_first
from published import read_runs
from sweeps import any_run_inputs

from autotune.calibration.runs import TimedRun
from autotune.error_model import robust_step
from autotune.errors import InputError
from autotune.knobs.table import ConfigTable
from autotune.predictor.error_bands import COVERAGE, kind_of
from autotune.predictor.kernel_time import Constants
from autotune.predictor.predict import predict_table

SHARED = {
    "memory_efficiency": 0.8,
    "untuned_efficiency": 0.6,
    "nvlink_efficiency": 0.7,
    "send_efficiency": 0.45,
    "network_efficiency": 0.8,
    "spanning_efficiency": 0.55,
    "handoff_s": 2e-3,
    "overlap_cost": 0.25,
    "operator_s": 40e-6,
    "engine_operator_s": 80e-6,
    "epilogue_cost": 0.5,
    "grouped_efficiency": 0.85,
    "all_to_all_efficiency": 0.6,
    "dispatch_efficiency": 0.6,
    "exchange_cost": 0.5,
    "direct_ring_efficiency": 0.5,
    "direct_exchange_efficiency": 0.3,
    "flash_2_flops": 2.3e12,
}
KERNELS = ("matmul_efficiency", "attention_efficiency", "quantized_efficiency")
GPU_FIELDS = (*KERNELS, "host_speed")
# Each generation's rates outgrew its power limit, so it sustains less of them.
GENERATIONS = {
    ("a100", "a800"): (0.87, 0.65),
    ("h100", "h200", "gh200"): (0.7, 0.6, 0.65),
    ("b200",): (0.5, 0.45, 0.55),
    ("gb200",): (0.6, 0.5, 0.6),
    ("b300", "gb300"): (0.6, 0.6, 0.65),
    ("mi325x",): (0.5, 0.35, 0.45),
}


class Unknown(NamedTuple):
    """A shared constant, or a factor in some fields of some chips' GPU types."""

    prior: float
    fields: tuple[str, ...]
    chips: tuple[str, ...] = ()

    def applies_to(self, gpu):
        return not self.chips or gpu.name.split("-")[0] in self.chips


UNKNOWNS = [
    *(Unknown(prior, (name,)) for name, prior in SHARED.items()),
    *(
        Unknown(prior, (kernel,), chips)
        for chips, priors in GENERATIONS.items()
        for kernel, prior in zip(KERNELS, priors, strict=False)
    ),
    # These are H100 chips with more and faster memory in no more power, so they sustain lower clocks.
    Unknown(0.9, KERNELS, ("h200", "gh200")),
    # The processors that a GPU comes with, relative to those of H100 servers: older, Grace, and newer.
    Unknown(0.85, ("host_speed",), ("a100", "a800")),
    Unknown(0.85, ("host_speed",), ("gh200", "gb200", "gb300")),
    Unknown(1.15, ("host_speed",), ("h200", "b200", "b300", "mi325x")),
]
PULL = 0.1  # moving a constant by a fifth costs as much as an error of 2% on a whole data set
NOISE = 0.03  # errors beyond this count in proportion, not squared: some runs' settings are only assumed
WEIGHT = {"dense": 1, "experts or fp8": 0.6}  # the second kind's speed rests on kernels that no flag names
FEW_RUNS = 2  # a data set of this many runs has half the weight of a large one
STEP = 0.02
DRAWS = 8  # the random choices of runs to calibrate on


def fitted_inputs(logs, gpu, nudged=None):
    """Returns the constants and the GPU type. `logs` are those of each unknown over its prior."""
    factors = defaultdict(list)
    for unknown, log in zip(UNKNOWNS, logs, strict=True):
        for field in unknown.fields if unknown.applies_to(gpu) else ():
            factors[field].append(unknown.prior * math.exp(log))
    values = {"host_speed": 1.0} | {field: math.prod(own) for field, own in factors.items()}
    if nudged in values:
        values[nudged] *= math.exp(STEP)
    constants = Constants(**{field.name: values[field.name] for field in dataclasses.fields(Constants)})
    return constants, gpu.but(**{field: values[field] for field in GPU_FIELDS if field in values})


def timed_runs(path):
    """Yields each timed run of Megatron and its forks that autotune accepts, with what it reads from it."""
    for run in read_runs(path):
        timed = {"time", "search"} & set(run["scores"]) and run["measured"].get("step_time_s")
        if timed and (run.get("args") or run["config"]["transformer_impl"]):
            try:
                yield run, TimedRun(run["id"], *any_run_inputs(run), run["measured"]["step_time_s"])
            except InputError as error:
                print(f"Left out {run['id']}, which is refused: {error}", file=sys.stderr)


class Runs:
    def __init__(self, paths, ordinary=None):
        read = [(path, *pair) for path in [*paths, ordinary] if path for pair in timed_runs(path)]
        sources, runs, self.timed = zip(*read, strict=True)
        self.ordinary = np.array(sources) == ordinary
        self.measured = np.array([run.step_time_s for run in self.timed])
        self.datasets = np.array([run["dataset"] for run in runs])
        self.scored = np.array(["time" in run["scores"] for run in runs])
        self.kinds = np.array([kind_of(run.job) for run in self.timed])
        groups = list(zip(self.kinds, self.datasets, self.scored, strict=True))
        counts = Counter(groups)
        self.weights = np.array([WEIGHT[group[0]] / (counts[group] + FEW_RUNS) for group in groups])
        self.applies = np.array([[each.applies_to(run.job.gpu) for each in UNKNOWNS] for run in self.timed])
        self.batches = defaultdict(dict)
        for number, run in enumerate(self.timed):
            self.batches[run.job, run.software][number] = run.config

    def log_errors(self, logs, wanted=None, nudged=None, from_data_sheet=False):
        """Returns the logarithm of each run's predicted time over its measured one.

        Only the runs that are `wanted` get a value.
        """
        predicted = np.full(len(self.measured), np.nan)
        for (job, software), configs in self.batches.items():
            if wanted is None or wanted[list(configs)].any():
                constants, gpu = fitted_inputs(logs, job.gpu, nudged)
                own = job.but(gpu=data_sheet(gpu) if from_data_sheet else gpu)
                table = ConfigTable.of(own, software, list(configs.values()))
                predicted[list(configs)] = predict_table(table, constants).step_time_s
        return np.log(predicted / self.measured)

    def fit(self, rounds=2):
        """Gauss-Newton, since each evaluation of the predictor takes a second or so."""
        logs = np.zeros(len(UNKNOWNS))
        for _ in range(rounds):
            self.start, self.errors = logs, self.log_errors(logs)
            # One evaluation moves a field on every GPU type, and so serves all the unknowns of that field.
            moved = {
                name: self.log_errors(logs, nudged=name) - self.errors for name in (*SHARED, *GPU_FIELDS)
            }
            columns = [sum(moved[field] for field in unknown.fields) for unknown in UNKNOWNS]
            self.slopes = np.stack(columns, axis=1) * self.applies / STEP
            logs = self.step(np.ones(len(self.errors), bool))
        return logs

    def step(self, used):
        return robust_step(self.slopes, self.errors, used * np.sqrt(self.weights), self.start, PULL, NOISE)

    def without(self, dataset):
        """Solves the fit's last step again, with a data set left out."""
        return self.step(self.datasets != dataset)

    def held_out_errors(self):
        held_out = np.empty(len(self.measured))
        for dataset in set(self.datasets):
            own = self.datasets == dataset
            held_out[own] = self.log_errors(self.without(dataset), wanted=own)[own]
        return held_out

    def band(self, log_errors, used):
        """The measured time over the predicted, at the two ends. Runs weigh as they do in the fit."""
        ends, weights = [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2], self.weights[used]
        return np.exp(np.quantile(-log_errors[used], ends, weights=weights, method="inverted_cdf"))

    def in_band(self, held_out):
        """Says of each run whether it lies in the band that the other data sets give for its kind of job."""
        inside, ratios = np.zeros(len(held_out), bool), np.exp(-held_out)
        for kind, dataset in set(zip(self.kinds, self.datasets, strict=True)):
            alike, own = self.scored & (self.kinds == kind), self.datasets == dataset
            low, high = self.band(held_out, alike & ~own if (alike & ~own).any() else alike)
            inside |= alike & own & (low <= ratios) & (ratios <= high)
        return inside


def print_scores(runs, title, scored, fitted, held_out):
    print(f"\n{title + ': mean (median) error':<38}{'fitted':>16}{'held out':>16}{'in the band':>14}")
    columns, inside = [np.abs(np.expm1(errors)) for errors in (fitted, held_out)], runs.in_band(held_out)
    datasets = {
        dataset: scored & (runs.datasets == dataset) for dataset in sorted(set(runs.datasets[scored]))
    }
    for label, own in (datasets | {"all runs": scored}).items():
        cells = "".join(
            f"{f'{errors[own].mean():.1%} ({np.median(errors[own]):.1%})':>16}" for errors in columns
        )
        print(f"{label:<32}{own.sum():>6}{cells}{inside[own].mean():>14.0%}")
    means = np.mean([[each[own].mean() for each in (*columns, inside)] for own in datasets.values()], axis=0)
    print(f"{'mean of the data sets':<38}{means[0]:>16.1%}{means[1]:>16.1%}{means[2]:>14.0%}")


def print_bands(runs, fitted, held_out):
    print(f"\n{COVERAGE:.0%} of the steps took this many times the prediction")
    borrowed = runs.log_errors(fitted, from_data_sheet=True)
    for kind in sorted(set(runs.kinds)):
        for label, errors in (("held out", held_out), ("with a typical GPU's efficiencies", borrowed)):
            low, high = runs.band(errors, runs.scored & (runs.kinds == kind))
            print(f"{kind + ', ' + label:<52}{low:.3f} to {high:.3f}")


def print_calibration(runs):
    """Calibrates on a few of a source's runs, starting from a fit that never saw that source."""
    print(f"\nMean error on a source's other runs, before and after calibrating on {FEW}")
    print(f"{'':<20}{'the smallest':>20}{f'{DRAWS} random choices':>20}")
    rows, random = [], np.random.default_rng(0)
    for dataset in sorted(set(runs.datasets[runs.ordinary])):
        own = smallest_first([runs.timed[number] for number in np.flatnonzero(runs.datasets == dataset)])
        if len(own) < FEW + 2:
            continue
        constants, gpu = fitted_inputs(runs.without(dataset), own[0].job.gpu)
        orders = [own, *([own[number] for number in random.permutation(len(own))] for _ in range(DRAWS))]
        with patch("autotune.predictor.rates.predict_table", partial(predict_table, constants=constants)):
            first, *others = (before_and_after(order[:FEW], order[FEW:], gpu) for order in orders)
        rows.append([first, np.mean(others, axis=0)])
        print(f"{dataset:<20}" + "".join("{:>12.1%} ->{:>5.1%}".format(*pair) for pair in rows[-1]))
    if rows:
        print(
            f"{'mean':<20}" + "".join("{:>12.1%} ->{:>5.1%}".format(*pair) for pair in np.mean(rows, axis=0))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--ordinary", help="runs of ordinary teams, which are scored apart")
    options = parser.parse_args()
    runs = Runs(options.runs, options.ordinary)
    fitted = runs.fit()
    for unknown, log in zip(UNKNOWNS, fitted, strict=True):
        name = " ".join([*unknown.chips, "clocks" if unknown.fields == KERNELS else unknown.fields[0]])
        print(f"{name:<44}{unknown.prior:>8.3g} -> {unknown.prior * np.exp(log):.3g}", flush=True)
    errors, held_out = runs.log_errors(fitted), runs.held_out_errors()
    groups = {kind: ~runs.ordinary & (runs.kinds == kind) for kind in sorted(set(runs.kinds))}
    for title, own in (groups | {"ordinary teams": runs.ordinary}).items():
        if (own & runs.scored).any():
            print_scores(runs, title, own & runs.scored, errors, held_out)
    print_bands(runs, fitted, held_out)
    if options.ordinary:
        print_calibration(runs)


if __name__ == "__main__":
    main()
