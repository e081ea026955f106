"""Runs trials, side by side where there is room, and writes each to the journal from one thread."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Protocol

from autotune.knobs import Config
from autotune.predictor import predict_config
from autotune.record import Role, Trial
from autotune.result import Result
from autotune.study.journal import Journal
from autotune.study.outages import blame_environment, is_outage


@dataclass(frozen=True)
class Order:
    config: Config
    role: Role
    give_up_above_s: float | None = None
    subject: Config | None = None  # of a check


class Bench(Protocol):
    """Where trials run: real ranks, or a replay in the benchmarks."""

    slots: int

    def measure(self, number: int, order: Order) -> tuple[Result, str | None]:
        """The result, and the folder that holds the trial's files."""

    def cancel(self) -> None: ...


class Lab:
    def __init__(
        self,
        journal: Journal,
        bench: Bench,
        *,
        time_budget_s: float | None = None,
        on_start: Callable[[int, Order], None] = lambda number, order: None,
        on_finish: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        self.journal, self.setup, self._bench = journal, journal.setup, bench
        self._on_start, self._on_finish = on_start, on_finish
        self._deadline = time.monotonic() + (time_budget_s or float("inf"))
        self._pool = ThreadPoolExecutor(bench.slots)
        self._running: dict[Future[Trial], Order] = {}
        self._finished_here: list[Trial] = []
        self.stopped_because: str | None = None
        self.broken_by: Trial | None = None

    @property
    def trials(self) -> list[Trial]:
        return self.journal.trials

    @property
    def running(self) -> list[Order]:
        return list(self._running.values())

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._bench.slots

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def stop(self, reason: str) -> None:
        """Ends the running trials and starts no more. Safe in a signal handler."""
        self.stopped_because = self.stopped_because or reason
        self._bench.cancel()

    def close(self) -> None:
        if self._running:
            self._bench.cancel()
        self._pool.shutdown()

    def start(self, order: Order, number: int | None = None) -> None:
        """`number` is that of a trial already asked of the study."""
        number = self.journal.start(order.config) if number is None else number
        self._on_start(number, order)
        self._running[self._pool.submit(self._run, number, order)] = order

    def run_all(self, orders: Iterable[Order]) -> None:
        for order in orders:
            while not self.has_room:
                self.wait()
            if not self.stopped_because:
                self.start(order)
        while self._running:
            self.wait()

    def wait(self) -> None:
        """Until a trial ends."""
        done: set[Future[Trial]] = set()
        while not done:
            done = wait(self._running, timeout=0.5, return_when=FIRST_COMPLETED).done
            if self.seconds_left <= 0:
                self.stop("the time budget ran out")
        for future in done:
            del self._running[future]
            trial = future.result()
            self._finished_here.append(trial)
            trial = blame_environment(trial) if self._in_outage() else trial
            self.journal.finish(trial)
            if trial.result.failure and trial.result.failure.cause == "environment":
                self.broken_by = self.broken_by or trial
                self.stop("the environment is broken")
            elif not trial.judged:  # Slurm ended its step, and is about to end the driver
                self.stop("it was interrupted")
            self._on_finish(trial)

    def _run(self, number: int, order: Order) -> Trial:
        started = time.monotonic()
        result, folder = self._bench.measure(number, order)
        return Trial(
            number=number,
            role=order.role,
            config=order.config,
            subject=order.subject,
            result=result,
            predicted=predict_config(self.setup.job, order.config, self.setup.stack).result(),
            folder=folder,
            wall_s=time.monotonic() - started,
            question=self.setup.question,
        )

    def _in_outage(self) -> bool:
        # Checks alone can be broken, by a checkpoint folder say, while the repeats between them run.
        same_role = [trial for trial in self._finished_here if trial.role == self._finished_here[-1].role]
        return is_outage(self._finished_here, self.trials) or is_outage(same_role, self.trials)
