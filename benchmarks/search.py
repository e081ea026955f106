"""Trials needed to get within 2% of the best, on published sweeps and on simulated machines.

python benchmarks/search.py RUNS.jsonl --orders OUT.jsonl [--compare]

Every sampler starts with the default baseline, as it does in a study.
"""

import argparse
import json
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from published import read_runs
from replay import PredictedOrder, replay
from robustness import report_standins, show_row, show_titles
from sweeps import any_run_inputs, unread_settings

from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import predict_config
from autotune.records.result import Budget, Failure, Result
from autotune.search.optuna_samplers import OPTUNA_SAMPLERS, OptunaSampler
from autotune.search.problem import DEFAULT_TRIALS
from autotune.search.sampler import CandidateSampler, GuidedSampler
from autotune.space.candidates import Candidates

NEAR = 0.98
IN_ORDER = "predicted order"


class Sweep:
    def __init__(self, runs: list[dict]) -> None:
        inputs = [run["inputs"] for run in runs]
        figures = np.array([run["predicted"] for run in runs])
        order = np.argsort(-figures[:, 0], kind="stable")
        # Runs may differ in what no knob of ours says, such as a kernel's version. Like kernels that a space
        # searches, they are told apart by a held knob: one that has no effect here.
        self.runs: dict[Config, dict] = {}
        variants: dict[tuple[str, int], int] = {}
        twins: Counter[tuple[Config, str]] = Counter()
        for index in order:
            config, unread = inputs[index][1], unread_settings(runs[index])
            twins[config, unread] += 1
            variant = variants.setdefault((unread, twins[config, unread]), len(variants))
            self.runs[config.but(wgrad_deferral_limit=variant)] = runs[index]
        job, _, software = inputs[order[0]]
        budget = Budget(memory_gib=job.gpu.memory_gib)  # a published run had the whole card
        self.candidates = Candidates(
            ConfigTable.of(job, software, list(self.runs)), budget, *figures[order].T
        )
        self.speeds = {run["id"]: speed(run) for run in runs}
        self.goal = NEAR * max(self.speeds.values())

    def reveal(self, config: Config) -> Result:
        run = self.runs[config]
        result = Result(evidence="measured", backend="cuda")
        if speed(run):
            return result.but(tokens_per_s_per_gpu=speed(run))
        cause = "out_of_memory" if (run.get("measured") or {}).get("oom") else "crash"
        return result.but(failure=Failure(cause=cause, message=run["id"]))

    def sampler(self, name: str, seed: int) -> CandidateSampler:
        own = {"guided": GuidedSampler, IN_ORDER: PredictedOrder}.get(name)
        return own(self.candidates) if own else OptunaSampler(self.candidates, name, seed, objectives=1)

    def order(self, name: str, seed: int, *, exhaustive: bool = True, whole: bool = False) -> list[str]:
        """The runs that a sampler tries: all of them, or until one is near the best."""
        trials = replay(
            self.candidates,
            self.sampler(name, seed),
            self.reveal,
            trials=len(self.runs) if exhaustive else DEFAULT_TRIALS,
            exhaustive=exhaustive,
            until=lambda trial: not whole and trial.result.speed >= self.goal,
        )
        return [self.runs[trial.config]["id"] for trial in trials]

    def trials_needed(self, order: list[str]) -> int:
        return next(count for count, run in enumerate(order, start=1) if self.speeds[run] >= self.goal)


def with_prediction(run: dict) -> dict:
    inputs = any_run_inputs(run)
    p = predict_config(*inputs)
    figures = (p.tokens_per_s_per_gpu, p.peak_memory_gib, p.host_memory_gib)
    return run | {"inputs": inputs, "predicted": figures}


def speed(run: dict) -> float:
    return (run.get("measured") or {}).get("tokens_per_s_per_gpu") or 0.0


def show(name: str, counts: dict[str, list[int]], datasets: dict[str, str]) -> None:
    every = [count for some in counts.values() for count in some]
    by_dataset = [
        fmean(count for group, some in counts.items() if datasets[group] == dataset for count in some)
        for dataset in dict.fromkeys(datasets.values())
    ]
    figures = (fmean(every), np.percentile(every, 90), max(every), *by_dataset)
    print(f"{name:<16}" + "".join(f"{figure:>12.1f}" for figure in figures), flush=True)


def altered(
    runs: list[dict], seed: int, *, failing: float = 0.0, memory: float = 1.0, kernels: int = 1
) -> Sweep:
    """A random two thirds of a published sweep: real errors of the predictor, around another winner.

    A share of the runs is `failing` for no reason, `memory` scales the predicted memory, and each run comes
    in several `kernels` that the predictor cannot tell apart, each 8% slower than the last.
    """
    random = np.random.default_rng(seed)
    copies = [
        run
        | {
            "id": f"{run['id']}/{kernel}",
            "config": (run.get("config") or {}) | {"kernel": kernel},
            "measured": {"tokens_per_s_per_gpu": speed(run) * 0.92**kernel},
        }
        for kernel in random.permutation(kernels)
        for run in runs
    ]
    kept = [run for run in copies if random.random() < 2 / 3]
    sweep = Sweep([run | {"measured": {"oom": True}} if random.random() < failing else run for run in kept])
    sweep.candidates = replace(sweep.candidates, memory=memory * sweep.candidates.memory)
    return sweep


ALTERATIONS = {
    "as published": {},
    "spurious out of memory": {"failing": 0.3},
    "memory 30% higher": {"memory": 1 / 1.3},
    "memory 30% lower": {"memory": 1 / 0.7},
    "three unknown kernels": {"kernels": 3, "failing": 0.15},
}


def report_altered(groups: list[list[dict]], seeds: int) -> None:
    show_titles(f"Trials until one is within 2% of the best: two thirds of each sweep, {seeds} seeds")
    for name, changes in ALTERATIONS.items():
        sweeps = [
            altered(runs, seed * len(groups) + number, **changes)
            for seed in range(seeds)
            for number, runs in enumerate(groups)
        ]
        counts = ([s.trials_needed(s.order(each, 0)) for s in sweeps] for each in ("guided", IN_ORDER))
        show_row(name, counts, ".1f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path)
    parser.add_argument("--orders", type=Path, help="where to write the guided sampler's orders")
    parser.add_argument("--compare", action="store_true", help="add random, TPE, NSGA-II and GP")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--no-standin", action="store_true", help="skip the altered sweeps and simulated machines"
    )
    options = parser.parse_args()

    groups = defaultdict(list)
    for run in read_runs(options.runs):
        if "search" in (run.get("scores") or ()):
            groups[run["group"]].append(with_prediction(run))
    if not groups:
        parser.error(f"{options.runs} has no run tagged `search`")
    sweeps = {group: Sweep(runs) for group, runs in groups.items()}
    datasets = {group: str(runs[0].get("dataset")) for group, runs in groups.items()}

    # The guided sampler draws no random numbers, so every seed gives the same order.
    orders = {group: sweep.order("guided", 0, whole=True) for group, sweep in sweeps.items()}
    if options.orders:
        lines = [{"group": g, "seed": s, "tried": orders[g]} for g in orders for s in range(options.seeds)]
        options.orders.write_text("".join(json.dumps(line) + "\n" for line in lines))

    print(f"Trials until one is within 2% of the best, over {len(sweeps)} sweeps")
    print(
        " " * 16
        + "".join(f"{title:>12}" for title in ("mean", "90th", "worst", *dict.fromkeys(datasets.values())))
    )
    show("guided", {group: [sweeps[group].trials_needed(orders[group])] for group in sweeps}, datasets)
    show(IN_ORDER, {g: [s.trials_needed(s.order(IN_ORDER, 0))] for g, s in sweeps.items()}, datasets)
    for name in OPTUNA_SAMPLERS if options.compare else ():
        counts = {
            group: [sweep.trials_needed(sweep.order(name, seed)) for seed in range(options.seeds)]
            for group, sweep in sweeps.items()
        }
        show(name, counts, datasets)

    alone = {group: sweep.order("guided", 0, exhaustive=False, whole=True) for group, sweep in sweeps.items()}
    shares = [
        max((sweeps[group].speeds[run] for run in order), default=0)
        / (max(sweeps[group].speeds.values()) or 1)
        for group, order in alone.items()
    ]
    print(
        f"Left to stop by itself, the guided sampler takes {fmean(map(len, alone.values())):.1f} trials, "
        f"and is within 2% in {sum(share >= NEAR for share in shares)} of {len(shares)} sweeps "
        f"(worst: {1 - min(shares):.1%} short)."
    )
    if not options.no_standin:
        report_altered(list(groups.values()), options.seeds)
        report_standins(options.seeds)


if __name__ == "__main__":
    main()
