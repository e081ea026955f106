"""Runs trials, side by side where there is room, and writes each to the journal from one thread."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

from autotune.records.outages import blame_environment, is_outage
from autotune.records.study import Trial
from autotune.storage.journal import Journal
from autotune.study.executor import Executor
from autotune.study.trial_spec import TrialSpec


class Scheduler:
    def __init__(self, journal: Journal, executor: Executor, *, time_budget_s: float | None = None) -> None:
        self.journal, self.setup, self._executor = journal, journal.setup, executor
        self.on_start: Callable[[int, TrialSpec], None] = lambda number, spec: None
        self.on_finish: Callable[[Trial], None] = lambda trial: None
        self._deadline = time.monotonic() + (time_budget_s or float("inf"))
        self._pool = ThreadPoolExecutor(executor.slots)
        self._running: dict[Future[Trial], TrialSpec] = {}
        self._finished_here: list[Trial] = []
        self.stopped_because: str | None = None
        self.broken_by: Trial | None = None

    @property
    def trials(self) -> list[Trial]:
        return self.journal.trials

    @property
    def running(self) -> list[TrialSpec]:
        return list(self._running.values())

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._executor.slots

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def stop(self, reason: str) -> None:
        """Ends the running trials and starts no more. Safe in a signal handler."""
        self.stopped_because = self.stopped_because or reason
        self._executor.cancel()

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Lets Ctrl-C, SIGTERM and Slurm's early warning stop the study with its best result so far."""

        def stop(number: int, _: object) -> None:
            self.stop(f"it was interrupted by {signal.Signals(number).name}")

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                    stack.callback(signal.signal, number, signal.signal(number, stop))
            yield

    def close(self) -> None:
        if self._running:
            self._executor.cancel()
        self._pool.shutdown()

    def start(self, spec: TrialSpec) -> None:
        number = self.journal.start(spec.config)
        self.on_start(number, spec)
        self._running[self._pool.submit(self._run, number, spec)] = spec

    def run_all(self, specs: Iterable[TrialSpec]) -> None:
        for spec in specs:
            while not self.has_room:
                self.wait()
            if not self.stopped_because:
                self.start(spec)
        while self._running:
            self.wait()

    def wait(self) -> None:
        """Blocks until a trial ends, and records it."""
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
            elif not trial.conclusive:  # Slurm ended its step, and is about to end the driver
                self.stop("it was interrupted")
            self.on_finish(trial)

    def _run(self, number: int, spec: TrialSpec) -> Trial:
        started = time.monotonic()
        return self._executor.run(number, spec).but(wall_s=time.monotonic() - started)

    def _in_outage(self) -> bool:
        # An outage may hit only the checks, through their checkpoint folder say, while repeats still run.
        same_role = [trial for trial in self._finished_here if trial.role == self._finished_here[-1].role]
        return is_outage(self._finished_here, self.trials) or is_outage(same_role, self.trials)
