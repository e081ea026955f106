"""A whole study, from its question to the files in its folder."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Protocol

from autotune.errors import AutotuneError, NothingFitsError
from autotune.protocol import Progress
from autotune.record import Study, Trial
from autotune.result import Point
from autotune.study.confirm import confirm, predicted_confirm_s
from autotune.study.folder import JOURNAL_FILE, claimed
from autotune.study.journal import Journal
from autotune.study.lab import Lab, Order
from autotune.study.measure import RankBench
from autotune.study.outputs import write_outputs
from autotune.study.plan import predicted_wall_s, request_for
from autotune.study.predicted import record_predictions
from autotune.study.request import StudyRequest
from autotune.study.sampler import GuidedSampler
from autotune.study.search import search
from autotune.study.stock import StockSampler
from autotune.study.verdict import conclude

STILL_RUNNING = "its driver was killed, unless it is still running"
# Confirmation may take up to this share of a time budget from the search.
CONFIRM_SHARE = 0.4


class Watcher(Protocol):
    """Hears what a study does."""

    def resumed(self, trials: list[Trial]) -> None: ...

    def started(self, number: int, role: str, label: str) -> None: ...

    def progressed(self, number: int, progress: Progress) -> None: ...

    def finished(self, trial: Trial) -> None: ...


def run_study(request: StudyRequest, watcher: Watcher | None = None) -> Study:
    with claimed(request.folder, request.setup):
        return _predict(request) if request.setup.backend == "predict" else _measure(request, watcher)


def require_winner(study: Study) -> Point:
    verdict = study.verdict
    if verdict.winner:
        return verdict.winner
    if verdict.advice:
        raise NothingFitsError("\n".join(["No config fits.", *(f"  {line}" for line in verdict.advice)]))
    failures = [point.result.failure for point in study.points if point.result.failure]
    first = f" The first error: {failures[0].message}" if failures else ""
    raise AutotuneError(
        f"No trial gave a usable config. The search stopped because {verdict.stopped_because}.{first}"
    )


def predicted_cost_s(request: StudyRequest) -> tuple[float, float]:
    """Seconds of one search trial, and of all the confirmation."""
    field = request.contest.field
    row = field.fastest(field.fits)
    config = field.table.config(field.memory.argmin() if row is None else row)
    trial_s = predicted_wall_s(request_for(request.setup, Order(config, "search")))
    return trial_s, predicted_confirm_s(request.setup, config) * request.confirm


def _predict(request: StudyRequest) -> Study:
    # Predictions cost nothing to redo, and old ones may be another release's.
    (request.folder / JOURNAL_FILE).unlink(missing_ok=True)
    journal = Journal(request.folder / JOURNAL_FILE, request.setup)
    record_predictions(journal, request.contest.field, request.contest.baseline())
    return _publish(request, journal.trials, "every config was predicted", final=True)


def _measure(request: StudyRequest, watcher: Watcher | None) -> Study:
    setup, contest, folder = request.setup, request.contest, request.folder
    journal = Journal(folder / JOURNAL_FILE, setup)
    _publish(request, journal.trials, STILL_RUNNING)
    if watcher:
        watcher.resumed(journal.trials)

    def on_start(number: int, order: Order) -> None:
        if watcher:
            watcher.started(number, order.role, str(order.config))

    def on_finish(trial: Trial) -> None:
        if watcher:
            watcher.finished(trial)
        _publish(request, journal.trials, STILL_RUNNING)

    bench = RankBench(request, watcher.progressed if watcher else lambda number, progress: None)
    lab = Lab(journal, bench, time_budget_s=request.time_budget_s, on_start=on_start, on_finish=on_finish)
    reserve_s = min(predicted_cost_s(request)[1] / bench.slots, CONFIRM_SHARE * lab.seconds_left)
    with closing(lab), _stopping_on_signals(lab.stop):
        sampler = (
            GuidedSampler(contest.field.shortlist())
            if request.sampler == "guided"
            else StockSampler(contest.field.hopeful(), request.sampler, setup.seed + len(journal.trials))
        )
        reason = search(lab, sampler, contest.baseline, trials=request.trials, reserve_s=reserve_s)
        if request.confirm:
            confirm(lab, contest)
        study = _publish(
            request, journal.trials, lab.stopped_because or reason, final=not lab.stopped_because
        )
    if lab.broken_by and (failure := lab.broken_by.result.failure):
        log = f"\n  Log: {folder / failure.log}" if failure.log else ""
        raise AutotuneError(
            f"The study stopped, since trials cannot run here: {failure.message}{log}\n"
            "  Once that is mended, the same command continues the study and redoes the failed trials.\n"
            "  If one knob is at fault, hold it with --fix; if only checks fail, --no-confirm skips them."
        )
    return study


def _publish(request: StudyRequest, trials: list[Trial], reason: str, *, final: bool = False) -> Study:
    study = conclude(request.contest, trials, reason, final=final)
    write_outputs(request.folder, study)
    return study


@contextmanager
def _stopping_on_signals(stop: Callable[[str], None]) -> Iterator[None]:
    """Ctrl-C, SIGTERM and Slurm's early warning end the trials and leave the best so far."""
    names = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    before = {
        name: signal.signal(
            signal.Signals[name],
            lambda number, _: stop(f"it was interrupted by {signal.Signals(number).name}"),
        )
        for name in names
    }
    try:
        yield
    finally:
        for name, handler in before.items():
            signal.signal(signal.Signals[name], handler)
