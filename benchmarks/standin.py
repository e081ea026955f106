"""Simulated machines on which the predictor is wrong, each in its own way. No figure here was measured.

A fault changes the true step time, memory or failures of every legal config. Only `parts` has the form of the
sampler's own prior: the others are thresholds, products and kinks, for which it has no term.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.predictor.predict import time_parts
from autotune.records.result import Budget, Failure, Result
from autotune.space.candidates import Candidates
from autotune.space.legal import legal_configs
from autotune.space.pruning import select_candidates
from autotune.space.space import Space

NOISE = 0.005


@dataclass(frozen=True)
class Problem:
    job: Job
    space: Space
    budget_share: float
    reports_memory: bool  # published sweeps do not

    @cached_property
    def legal(self):
        return legal_configs(self.job, Software(), self.space)

    @cached_property
    def everything(self) -> Candidates:
        """The whole first round, and what the second adds to the candidates."""
        first = Candidates.predict(self.legal.table, self.candidates.budget)
        return Candidates.concatenate([first, self.candidates]).distinct()

    @cached_property
    def candidates(self) -> Candidates:
        return select_candidates(self.legal, Budget(memory_gib=self.budget_share * self.job.gpu.memory_gib))

    @cached_property
    def parts(self) -> list[np.ndarray]:
        return list(time_parts(self.everything.table).values())

    @cached_property
    def partition(self) -> np.ndarray:
        names = (name for name, knob in KNOBS.items() if knob.partitions_work or knob.group == "kernels")
        return self.everything.table.groups(names)[1]

    @cached_property
    def winner(self) -> int:
        return self.everything.fastest(self.everything.fits)


class Machine:
    """A simulated machine, which gives each config a true step time and memory.

    With no fault, it differs from the predictor by about 1% for each layout and micro batch.
    """

    def __init__(self, problem: Problem, faults: list["Fault"], seed: int) -> None:
        self.problem, self.table, self.seed = problem, problem.everything.table, seed
        self.random = np.random.default_rng(seed)
        self.step_s = sum(problem.parts) * self.by_partition(self.factors(0.01))
        self.memory = problem.everything.memory * self.by_partition(self.factors(0.01))
        self.spurious = np.zeros(len(self.table), bool)
        for fault in faults:
            fault(self)
        self.speed = problem.job.tokens_per_s_per_gpu(self.step_s)
        self.fits = (self.memory <= problem.everything.budget.memory_gib) & ~self.spurious

    def factors(self, spread: float) -> Callable[[int], np.ndarray]:
        return lambda count: np.exp(self.random.normal(0, spread, count))

    def by_partition(self, draw: Callable[[int], np.ndarray]) -> np.ndarray:
        return draw(self.problem.partition.max() + 1)[self.problem.partition]

    def side_of(self, row: int) -> np.ndarray:
        """The rows on `row`'s side of a threshold in a random knob, which leaves out some that could win."""
        everything = self.problem.everything
        rivals = everything.fits & (everything.speed > 0.8 * everything.speed[self.problem.winner])
        columns = [
            self.table[name] if KNOBS[name].kind == "count" else column.codes
            for name, column in self.table.columns.items()
            if len(column.values) > 1
        ]
        sides = [side for values in columns for side in (values >= values[row], values <= values[row])]
        sides = [side for side in sides if side[rivals].mean() < 0.9]
        return sides[self.random.integers(len(sides))]

    def reveal(self, config: Config) -> Result:
        row, result = self.table.find(config), Result(evidence="measured", backend="cuda")
        if self.spurious[row] or self.memory[row] > self.problem.job.gpu.memory_gib:
            return result.but(failure=Failure(cause="out_of_memory", message="stand-in"))
        noise = np.random.default_rng([self.seed, row]).normal(0, NOISE)  # the same for every sampler
        return result.but(
            tokens_per_s_per_gpu=float(self.speed[row] * np.exp(noise)),
            peak_memory_gib=float(self.memory[row]) if self.problem.reports_memory else None,
            noise=NOISE,
        )

    def regret(self, config: Config) -> float:
        """Returns how much slower `config` truly is than the best that fits, or 100% if it does not fit."""
        row = self.table.find(config)
        return 1 - self.speed[row] / self.speed[self.fits].max() if self.fits[row] else 1.0


Fault = Callable[[Machine], None]


def parts(machine: Machine) -> None:
    """Each part of a step is off by about 35%."""
    wrong = sum(part * machine.factors(0.35)(1) for part in machine.problem.parts)
    machine.step_s = machine.step_s * wrong / sum(machine.problem.parts)


def cliffs(machine: Machine) -> None:
    """Three corners of the space, each cut by two thresholds, are 10 to 50% slower. One holds the winner."""
    fitting = np.flatnonzero(machine.problem.everything.fits)
    for row in (machine.problem.winner, *machine.random.choice(fitting, 2)):
        machine.step_s[machine.side_of(row) & machine.side_of(row)] *= machine.random.uniform(1.1, 1.5)


def kinks(machine: Machine) -> None:
    """Small kernels starve, a nearly full card slows the allocator, and tensor and pipeline traffic clash."""
    table, random = machine.table, machine.random
    work = table.mbs / table.tp
    starved = np.maximum(np.log2(work[machine.problem.winner] * random.choice([1, 2, 4]) / work), 0)
    crowded = np.maximum(machine.memory / table.job.gpu.memory_gib - 0.7, 0)
    clash = np.log2(table.tp) * np.log2(table.pp)
    for slowdown in (0.1 * starved, crowded, 0.05 * clash):
        machine.step_s *= 1 + random.uniform(0, 1) * slowdown


def spurious(machine: Machine) -> None:
    """Three in ten pairs of a layout and a micro batch run out of memory, whatever their size."""
    machine.spurious = machine.by_partition(lambda count: machine.random.random(count) < 0.3)


def uneven_memory(machine: Machine) -> None:
    """Each layout and micro batch needs about 20% more or less."""
    machine.memory *= machine.by_partition(machine.factors(0.2))


def scaled(machine: Machine, time: float = 1.0, memory: float = 1.0) -> None:
    machine.step_s *= time
    machine.memory *= memory


MACHINES: dict[str, list[Fault]] = {
    "as predicted": [],
    "parts 35% off": [parts],
    "cliffs": [cliffs],
    "kinks": [kinks],
    "spurious out of memory": [spurious],
    "memory 30% higher": [partial(scaled, memory=1.3)],
    "memory 30% lower": [partial(scaled, memory=0.7)],
    "memory uneven": [uneven_memory],
    "all at once": [parts, cliffs, kinks, spurious, uneven_memory],
    "time x4, memory x1.8": [parts, partial(scaled, time=4, memory=1.8)],
    "time x0.3, memory x0.4": [parts, partial(scaled, time=0.3, memory=0.4)],
}
