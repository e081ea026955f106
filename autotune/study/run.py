"""Runs a planned study, and keeps the files in its folder current."""

from contextlib import closing

from autotune.errors import AutotuneError, NothingFitsError
from autotune.knobs.config import Config
from autotune.launch.start_server import StartServers
from autotune.records.result import Point
from autotune.records.study import Study, Trial
from autotune.report.terminal import TrialLines
from autotune.search.from_log import corrected
from autotune.search.optuna_samplers import OptunaSampler
from autotune.search.problem import CONFIRMING_TRIALS, SearchProblem
from autotune.search.sampler import CandidateSampler, GuidedSampler
from autotune.search.shortlist import ShortlistSampler
from autotune.storage.journal import Journal
from autotune.storage.params import searched_knobs
from autotune.storage.study_dir import JOURNAL_FILE, claimed, whole_journal
from autotune.study.confirm import confirm, measure_winner_afresh
from autotune.study.cost import predicted_cost_s
from autotune.study.executor import Executor
from autotune.study.measured import MeasuredExecutor
from autotune.study.outputs import write_outputs
from autotune.study.predicted import PredictedExecutor
from autotune.study.projected import ProjectedExecutor
from autotune.study.ranking import Ranking
from autotune.study.recommendation import conclude
from autotune.study.scheduler import Scheduler
from autotune.study.search_loop import search
from autotune.study.start_winner import with_started_winner
from autotune.study.traced_search import run_traced_study

# Up to this fraction of a time budget is kept from the search, for confirming its result.
CONFIRM_SHARE = 0.4


def run_study(
    problem: SearchProblem, lines: TrialLines | None = None, servers: StartServers | None = None
) -> Study:
    """`lines` shows the trials' progress. `servers` may have begun their imports already."""
    with closing(servers or StartServers()) as own:
        if problem.setup.evidence == "predicted":
            problem = with_started_winner(problem, lambda each: each.predicted_winner, own)
    if problem.setup.evidence == "traced":
        return run_traced_study(problem, lines)
    with claimed(problem.folder, problem.setup), closing(executor_for(problem, lines)) as executor:
        if executor.listed is None:
            return _run_sampled(problem, executor, lines)
        # These trials cost nothing to redo, and stored ones may come from another release.
        (path := problem.folder / JOURNAL_FILE).unlink(missing_ok=True)
        journal = Journal(path, problem.setup, searched_knobs(problem.candidates.table, problem.baseline()))
        for spec in executor.listed:
            journal.finish(executor.run(journal.start(spec.config), spec))
        return _publish(problem, journal.trials, "every config was predicted", final=True)


def executor_for(problem: SearchProblem, lines: TrialLines | None) -> Executor:
    if problem.setup.evidence == "predicted":
        return PredictedExecutor(problem)
    ranks = MeasuredExecutor(problem, lines.progressed if lines else lambda number, progress: None)
    return ProjectedExecutor(ranks) if problem.setup.evidence == "projected" else ranks


def require_winner(study: Study) -> Point:
    recommendation = study.recommendation
    if recommendation.winner:
        return recommendation.winner
    if recommendation.advice:
        raise NothingFitsError("\n  ".join(["No config fits.", *recommendation.advice]))
    failures = [point.result.failure for point in study.points if point.result.failure]
    first = f" The first error: {failures[0].message}" if failures else ""
    raise AutotuneError(
        f"No trial gave a usable config. The search stopped because {recommendation.stopped_because}.{first}"
    )


def _run_sampled(problem: SearchProblem, executor: Executor, lines: TrialLines | None) -> Study:
    setup, options = problem.setup, problem.request.options
    knobs = searched_knobs(problem.candidates.table, problem.baseline())
    journal = whole_journal(problem.folder, setup, knobs)
    _publish(problem, journal.trials, reason=None)
    scheduler = Scheduler(journal, executor, time_budget_s=options.seconds("time_budget"))

    def on_finish(trial: Trial) -> None:
        if lines:
            lines.finished(trial)
            is_first = len(journal.trials) == 1
            if is_first and (startup_s := trial.result.startup_s) and not setup.cannot_predict:
                trial_s, confirm_s = predicted_cost_s(problem, startup_s)
                left_s = (min(problem.trial_limit, setup.candidates) - 1) * trial_s + confirm_s
                lines.estimated(startup_s, min(left_s / executor.slots, scheduler.seconds_left))
        _publish(problem, journal.trials, reason=None)

    scheduler.on_finish = on_finish
    if lines:
        lines.resumed(journal.trials)
        scheduler.on_start = lambda number, spec: lines.started(number, spec.role, str(spec.config))
    reserve_s = min(predicted_cost_s(problem)[1] / executor.slots, CONFIRM_SHARE * scheduler.seconds_left)
    with closing(scheduler), scheduler.stopping_on_signals():
        if setup.ran_out_of_memory and not problem.earlier:  # The baseline shows how much a trial misses.
            search(scheduler, sampler_for(problem, []), problem.baseline, trials=1)
            problem = problem.with_budget(corrected(problem.request, journal.trials).budget)
        sampler = sampler_for(problem, journal.trials)
        reason = search(scheduler, sampler, problem.baseline, trials=problem.trial_limit, reserve_s=reserve_s)
        if options.confirm:
            confirm(scheduler, problem)
        else:
            measure_winner_afresh(scheduler, problem)
        stopped = scheduler.stopped_because
        if setup.projects and not stopped:
            problem = _with_started_projection(problem, journal.trials)
        study = _publish(problem, journal.trials, stopped or reason, final=not stopped)
    if scheduler.broken_by and (failure := scheduler.broken_by.result.failure):
        log = f"\n  Log: {problem.folder / failure.log}" if failure.log else ""
        raise AutotuneError(
            f"The study stopped, since trials cannot run here: {failure.message}{log}\n"
            "  Once that is fixed, the same command continues the study and redoes the failed trials.\n"
            "  If one knob is at fault, hold it with --fix; if only checks fail, --no-confirm skips them."
        )
    return study


def _with_started_projection(problem: SearchProblem, trials: list[Trial]) -> SearchProblem:
    """A proxy has other parallel sizes than the winner, so Megatron has not seen the winner itself."""

    def winner_of(each: SearchProblem) -> Config | None:
        winner = Ranking(each, trials).winner
        return winner.config if winner else None

    with closing(StartServers()) as servers:
        return with_started_winner(problem, winner_of, servers)


def sampler_for(problem: SearchProblem, earlier: list[Trial]) -> CandidateSampler:
    """Configs that earlier searches ran become candidates, even if this search's pruning dropped them."""
    candidates = problem.candidates.including(
        t.config for t in (*problem.projected, *earlier) if t.searched and problem.in_space(t.config)
    )
    if problem.projected:
        return ShortlistSampler(
            candidates, problem.projected, goes_on=problem.trial_limit > CONFIRMING_TRIALS
        )
    if (name := problem.request.options.sampler.lower()) == "guided":
        config = problem.predicted_winner if problem.setup.ran_out_of_memory else problem.fastest
        return GuidedSampler(candidates, config if config and problem.in_space(config) else None)
    return OptunaSampler(candidates.near_budget(), name, problem.setup.seed + len(earlier))


def _publish(
    problem: SearchProblem, trials: list[Trial], reason: str | None, *, final: bool = False
) -> Study:
    """Writes the study's files. `reason` is why the study stopped, or None while it runs."""
    study = conclude(problem, trials, reason or "", final=final)
    limit = min(problem.trial_limit, problem.setup.candidates)
    if reason is None:
        study = study.but(trial_limit=limit)
    elif not final:
        when = f"after {study.searched} of {limit} trials" if study.searched < limit else "while confirming"
        study = study.but(stopped_early=f"Stopped {when}, since {reason}.")
    write_outputs(problem.folder, study)
    return study
