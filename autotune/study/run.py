"""A whole study, from its plan to the files in its folder."""

from contextlib import closing
from typing import Protocol

from autotune.errors import AutotuneError, NothingFitsError
from autotune.records.protocol import Progress
from autotune.records.result import Point
from autotune.records.study import Study, Trial
from autotune.search.optuna_samplers import OptunaSampler
from autotune.search.sampler import CandidateSampler, GuidedSampler
from autotune.search.shortlist import ShortlistSampler
from autotune.storage.journal import Journal
from autotune.storage.study_dir import JOURNAL_FILE, claimed, whole_journal
from autotune.study.confirm import confirm, measure_winner_afresh
from autotune.study.cost import predicted_cost_s
from autotune.study.measurement import RankExecutor
from autotune.study.outputs import write_outputs
from autotune.study.plan import CONFIRMING_TRIALS, StudyPlan
from autotune.study.predict_only import record_predictions
from autotune.study.recommendation import conclude
from autotune.study.scheduler import Scheduler
from autotune.study.search_loop import search
from autotune.study.signals import stopping_on_signals
from autotune.study.trial_spec import TrialSpec

# Confirmation may take up to this share of a time budget from the search.
CONFIRM_SHARE = 0.4


class Watcher(Protocol):
    """Is told what a study does."""

    def resumed(self, trials: list[Trial]) -> None: ...

    def started(self, number: int, role: str, label: str) -> None: ...

    def progressed(self, number: int, progress: Progress) -> None: ...

    def finished(self, trial: Trial) -> None: ...

    def estimated(self, startup_s: float, remaining_s: float) -> None: ...


def run_study(plan: StudyPlan, watcher: Watcher | None = None) -> Study:
    with claimed(plan.folder, plan.setup):
        return _predict(plan) if plan.setup.backend == "predict" else _measure(plan, watcher)


def require_winner(study: Study) -> Point:
    recommendation = study.recommendation
    if recommendation.winner:
        return recommendation.winner
    if recommendation.advice:
        raise NothingFitsError(
            "\n".join(["No config fits.", *(f"  {line}" for line in recommendation.advice)])
        )
    failures = [point.result.failure for point in study.points if point.result.failure]
    first = f" The first error: {failures[0].message}" if failures else ""
    raise AutotuneError(
        f"No trial gave a usable config. The search stopped because {recommendation.stopped_because}.{first}"
    )


def _predict(plan: StudyPlan) -> Study:
    # Predictions cost nothing to redo, and old ones may be another release's.
    (plan.folder / JOURNAL_FILE).unlink(missing_ok=True)
    journal = Journal(plan.folder / JOURNAL_FILE, plan.setup)
    record_predictions(journal, plan.problem.candidates, plan.problem.baseline())
    return _publish(plan, journal.trials, "every config was predicted", final=True)


def _measure(plan: StudyPlan, watcher: Watcher | None) -> Study:
    setup, problem, folder = plan.setup, plan.problem, plan.folder
    journal = whole_journal(folder, setup)
    _publish(plan, journal.trials, reason=None)
    if watcher:
        watcher.resumed(journal.trials)

    def on_start(number: int, spec: TrialSpec) -> None:
        if watcher:
            watcher.started(number, spec.role, str(spec.config))

    def on_finish(trial: Trial) -> None:
        if watcher:
            watcher.finished(trial)
            if len(journal.trials) == 1 and (startup_s := trial.result.startup_s):
                trial_s, confirm_s = predicted_cost_s(plan, startup_s)
                remaining_s = (
                    (min(plan.trials, setup.candidates) - 1) * trial_s + confirm_s
                ) / executor.slots
                watcher.estimated(startup_s, min(remaining_s, scheduler.seconds_left))
        _publish(plan, journal.trials, reason=None)

    executor = RankExecutor(plan, watcher.progressed if watcher else lambda number, progress: None)
    scheduler = Scheduler(
        journal, executor, time_budget_s=plan.time_budget_s, on_start=on_start, on_finish=on_finish
    )
    reserve_s = min(predicted_cost_s(plan)[1] / executor.slots, CONFIRM_SHARE * scheduler.seconds_left)
    with closing(executor), closing(scheduler), stopping_on_signals(scheduler.stop):
        sampler = _sampler(plan, journal.trials)
        reason = search(scheduler, sampler, problem.baseline, trials=plan.trials, reserve_s=reserve_s)
        if plan.confirm:
            confirm(scheduler, problem)
        else:
            measure_winner_afresh(scheduler, problem)
        study = _publish(
            plan, journal.trials, scheduler.stopped_because or reason, final=not scheduler.stopped_because
        )
    if scheduler.broken_by and (failure := scheduler.broken_by.result.failure):
        log = f"\n  Log: {folder / failure.log}" if failure.log else ""
        raise AutotuneError(
            f"The study stopped, since trials cannot run here: {failure.message}{log}\n"
            "  Once that is mended, the same command continues the study and redoes the failed trials.\n"
            "  If one knob is at fault, hold it with --fix; if only checks fail, --no-confirm skips them."
        )
    return study


def _sampler(plan: StudyPlan, earlier: list[Trial]) -> CandidateSampler:
    """What an earlier search measured is evidence too, though this one's pruning may have left it out."""
    problem = plan.problem
    candidates = problem.candidates.including(
        t.config for t in (*problem.projected, *earlier) if t.searched and problem.in_space(t.config)
    )
    if problem.projected:
        return ShortlistSampler(candidates, problem.projected, goes_on=plan.trials > CONFIRMING_TRIALS)
    if plan.sampler == "guided":
        return GuidedSampler(candidates)
    return OptunaSampler(candidates.near_budget(), plan.sampler, plan.setup.seed + len(earlier))


def _publish(plan: StudyPlan, trials: list[Trial], reason: str | None, *, final: bool = False) -> Study:
    """`reason` is why the study stopped, or None while it runs."""
    study = conclude(plan.problem, trials, reason or "", final=final)
    limit = min(plan.trials, plan.setup.candidates)
    if reason is None:
        study = study.but(trial_limit=limit)
    elif not final:
        when = f"after {study.searched} of {limit} trials" if study.searched < limit else "while confirming"
        study = study.but(stopped_early=f"Stopped {when}, since {reason}.")
    write_outputs(plan.folder, study)
    return study
