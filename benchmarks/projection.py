"""A study for 512 GPUs measured on 8, on simulated clusters that differ from their GPU type.

python benchmarks/projection.py [--model llama3-70b] [--seeds 6]

No figure here was measured. Each cluster has its own rates, the network's too, and errors that belong to a
rank's shapes, so that a proxy shows them. At full size its steps also wait for stragglers, for which the
predictor has no term and which no proxy shows.
"""

import argparse
import math
import zlib
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import numpy as np

from autotune.job.job import Job
from autotune.knobs.table import ConfigTable
from autotune.options import Options
from autotune.predictor.predict import predict_table, update_costs
from autotune.predictor.rates import RATES, step_time_s
from autotune.records.protocol import TrialRequest
from autotune.records.result import Failure, Result
from autotune.records.study import Study
from autotune.request import resolve
from autotune.search.problem import SearchProblem, prepare
from autotune.storage.journal import Journal
from autotune.study.confirm import confirm
from autotune.study.executor import Executor
from autotune.study.projected import ProjectedExecutor
from autotune.study.recommendation import conclude
from autotune.study.run import sampler_for
from autotune.study.scheduler import Scheduler
from autotune.study.search_loop import search
from autotune.study.trial_spec import TrialSpec, request_for
from autotune.trainers.builtin.adapter import trial_rules
from autotune.units import GIB

GPUS, MEASURE_ON = 512, 8
LAUNCH_S = 90.0
NOISE = 0.005


class Cluster(Executor):
    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, np.random.default_rng(seed)
        # Half as wide again as the projection assumes, and slower on average.
        self.factors = np.exp([self.random.normal(0.1, 1.5 * rate.spread) for rate in RATES])
        self.activations = np.exp(self.random.normal(0.03, 0.08))
        self.overhead_gib = self.random.uniform(0, 3)
        self.stragglers = self.random.uniform(0, 0.01)  # for each doubling of the nodes

    def truth(self, table: ConfigTable) -> tuple[np.ndarray, np.ndarray]:
        """Each row's step time and peak GiB."""
        job = table.job
        shapes = np.column_stack([table.tp, table.mbs, table["tp_comm_overlap"], job.seq_length // table.cp])
        distinct, shape = np.unique(shapes, axis=0, return_inverse=True)
        seeds = [[self.seed, zlib.crc32(each.tobytes())] for each in distinct]
        own = np.exp([np.random.default_rng(seed).normal(0, 0.04) for seed in seeds])[shape]
        waiting = 1 + self.stragglers * math.log2(job.nodes) * (1 + np.log2(table.pp) / 4)
        predicted = predict_table(table)
        state = update_costs(table).state_bytes.max(axis=0) / GIB
        passing = np.maximum(predicted.peak_allocated_gib - state, 0)
        peak = predicted.peak_memory_gib + (self.activations - 1) * passing + self.overhead_gib
        self.allocated = predicted.peak_allocated_gib + (self.activations - 1) * passing
        return step_time_s(table, self.factors) * own * waiting, peak

    def study(self, problem: SearchProblem) -> tuple[Study, float]:
        """And its GPU-hours. The checks are left out, at either size."""
        self.setup, self.gpu_hours = problem.setup, 0.0
        executor = ProjectedExecutor(self) if problem.setup.projects else self
        with closing(Scheduler(Journal(None, problem.setup), executor)) as scheduler:
            reason = search(scheduler, sampler_for(problem, []), problem.baseline, trials=problem.trial_limit)
            confirm(scheduler, problem)
        return conclude(problem, scheduler.trials, reason, final=False), self.gpu_hours

    def evaluate(self, number: int, spec: TrialSpec) -> Result:
        result = Result(evidence="measured", backend="cuda", losses=(3.0, 2.0), grad_norms=(3.0, 2.0))
        if spec.subject:
            return result
        request = request_for(self.setup, spec)
        job = request.job
        (seconds,), (gib,) = self.truth(ConfigTable.of(job, self.setup.software, [request.config]))
        self.gpu_hours += job.gpus * LAUNCH_S / 3600
        if gib > job.gpu.memory_gib:
            return result.but(failure=Failure(cause="out_of_memory", message="simulated"))
        self.gpu_hours += job.gpus * _steps(job, request) * seconds / 3600
        seconds *= math.exp(self.random.normal(0, NOISE))
        figures = {"peak_memory_gib": float(gib), "peak_allocated_gib": float(self.allocated[0])}
        speed = job.tokens_per_s_per_gpu(float(seconds))
        return result.but(step_time_s=float(seconds), tokens_per_s_per_gpu=speed, noise=NOISE, **figures)


def _steps(job: Job, request: TrialRequest) -> float:
    return (sum(request.warmup_steps) + sum(request.timed_steps)) / request.config.micro_batches(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama3-70b")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    options = Options(arguments.model, GPUS, gpu_type="h100", backend="predict", host_memory_budget="1TiB")
    request = resolve(options)
    request = replace(
        request, resources=replace(request.resources, backend="cuda"), extra_rules=(trial_rules(),)
    )
    whole = prepare(request)
    small = prepare(request.with_options(measure_on=MEASURE_ON))
    table, job = whole.candidates.table, request.job

    titles = ("predicted", "projected", "confirmed", "full size", "speed off", "band", "memory off", "band")
    print(f"{job}, simulated. Regret of each kind of winner, the projection's errors, and GPU-hours.")
    print("seed" + "".join(f"{title:>11}" for title in (*titles, "projected", "confirming", "full size")))
    rows, held = [], []
    for seed in range(arguments.seeds):
        cluster = Cluster(seed)
        seconds, gib = cluster.truth(table)
        fits = (gib <= request.budget.memory_gib) & whole.candidates.host_fits
        projected, hours = cluster.study(small)
        confirmed, confirming_hours = cluster.study(replace(whole, projections=projected.trials))
        direct, direct_hours = cluster.study(whole)
        with_margin = whole.candidates.with_margin()
        winners = [table.config(with_margin.fastest(with_margin.fits))]
        winners += [study.recommendation.winner.config for study in (projected, confirmed, direct)]
        # A simplified winner need not be among the candidates.
        own = zip(*cluster.truth(ConfigTable.of(job, table.software, winners)), strict=True)
        best_s, budget_gib = seconds[fits].min(), request.budget.memory_gib
        regrets = [1 - best_s / step_s if peak <= budget_gib else 1.0 for step_s, peak in own]

        def errors(point, cluster=cluster):
            (step_s,), (peak,) = cluster.truth(ConfigTable.of(job, table.software, [point.config]))
            result = point.result
            off = abs(result.step_time_s / step_s - 1), abs(result.memory / peak - 1)
            return off[0], result.projection.speed_band, off[1], result.projection.memory_band

        ran = [errors(point) for point in projected.points if point.result.ok]
        held += [(speed <= speed_band, memory <= band) for speed, speed_band, memory, band in ran]
        rows.append(
            [*regrets, *errors(projected.recommendation.winner), hours, confirming_hours, direct_hours]
        )
        show(str(seed), rows[-1])
    show("mean", np.mean(rows, axis=0))
    show("most", np.max(rows, axis=0))
    speed, memory = (fmean(each) for each in zip(*held, strict=True))
    print(
        f"Of {len(held)} projections, the band holds the speed in {speed:.0%} and the memory in {memory:.0%}."
    )


def show(name: str, row: list[float]) -> None:
    cells = [*(f"{share:.1%}" for share in row[:-3]), *(f"{hours:.1f}" for hours in row[-3:])]
    print(f"{name:<4}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
