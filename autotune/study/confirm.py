"""Confirms a search by repeating the finalists at the real global batch, and then checking the winner."""

from autotune.search.problem import SearchProblem
from autotune.search.simplest import simplified
from autotune.space.candidates import Candidates
from autotune.space.precision import at_full_precision
from autotune.space.simplifying import LEAST_GAIN, MOST_CONCEDED
from autotune.study import resume_check
from autotune.study.checks import pending_checks
from autotune.study.ranking import Ranking, tie_of_single_runs
from autotune.study.scheduler import Scheduler
from autotune.study.trial_spec import TrialSpec, runs_apart

NEARLY_FREE = 0.002  # as a fraction of the speed


def confirm(scheduler: Scheduler, problem: SearchProblem) -> None:
    """Runs trials until the leading config has passed. Each failure promotes another config."""
    first = 1 + max((trial.number for trial in scheduler.trials), default=-1)
    while not scheduler.stopped_because:
        ranking = Ranking(problem, scheduler.trials)
        specs = _full_precision_rival(ranking, problem.candidates) or _simpler_rival(ranking, problem)
        specs = specs or _missing(ranking) or _resume_trials(ranking, first)
        if not specs or ranking.gave_up:
            return
        scheduler.run_all(specs)


def measure_winner_afresh(scheduler: Scheduler, problem: SearchProblem) -> None:
    """Measures the winner in new processes, which is all that a study does under --no-confirm."""
    while not scheduler.stopped_because:
        winner = Ranking(problem, scheduler.trials).winner
        if winner is None or not winner.result.reused_processes:
            return
        scheduler.run_all([TrialSpec(winner.config, "repeat", fresh=True)])


def _full_precision_rival(ranking: Ranking, candidates: Candidates) -> list[TrialSpec]:
    """Returns a trial of a low-precision leader at full precision, or of the best such config that fits."""
    if not ranking.finalists or not ranking.must_pay(ranking.finalists[0].config):
        return []
    row = candidates.table.find(at_full_precision(ranking.finalists[0].config))
    if row is None or not candidates.fits[row]:
        row = candidates.fastest(candidates.fits & candidates.table.full_precision)
    if row is None or candidates.table.config(row) in ranking.by_config:
        return []
    return [TrialSpec(candidates.table.config(row), "search")]


def _simpler_rival(ranking: Ranking, problem: SearchProblem) -> list[TrialSpec]:
    """Returns a trial of the winner without the differences from the baseline that seem to gain nothing.

    If that config has run and did not win, the next try drops only what is predicted to cost almost nothing.
    The short trials alone decide these configs, so that they stay the same while finalists are repeated.
    """
    winner, baseline = ranking.winner, ranking.baseline
    if winner is None or baseline is None or winner.config == baseline.config:
        return []
    own, fastest = (ranking.first_trial(point.config) for point in (winner, ranking.finalists[0]))
    tie = min(max(LEAST_GAIN, tie_of_single_runs(fastest.result.noise or 0)), MOST_CONCEDED)
    left = 1 - (1 - tie) * fastest.result.speed / own.result.speed
    for most in (max(left, NEARLY_FREE), NEARLY_FREE):
        config = simplified(problem.request, problem.candidates, own, baseline.config, tie, most)
        if config not in ranking.by_config and problem.eligible(config):
            return [TrialSpec(config, "search")]
    return []


def _resume_trials(ranking: Ranking, first: int) -> list[TrialSpec]:
    """Returns the next trial of the resume check. Each needs the previous one's checkpoint or result."""
    winner = ranking.winner
    spec = winner and resume_check.next_trial(ranking.setup, ranking.trials, winner.config, first)
    return [spec] if spec else []


def _missing(ranking: Ranking) -> list[TrialSpec]:
    repeats = [point.config for point in ranking.finalists if not ranking.repeats[point.config]]
    # The leader's first repeat starts new processes, since it is the likeliest to win.
    leader = ranking.finalists[0].config if repeats else None
    if leader:  # configs that cannot share its processes run first, so that the checks can reuse them
        repeats.sort(key=lambda config: config == leader or not runs_apart(ranking.setup, config, leader))
    # The second round runs backwards, so that a steady drift of the machine favours nobody.
    repeats = repeats or [config for config in ranking.in_doubt()[::-1] if len(ranking.repeats[config]) < 2]
    if repeats or ranking.winner is None:
        return [TrialSpec(config, "repeat", fresh=config == leader) for config in repeats]
    if not ranking.fresh_speeds(ranking.winner.config):
        return [TrialSpec(ranking.winner.config, "repeat", fresh=True)]
    # The rehearsal ends its processes, so it comes last.
    checks = pending_checks(ranking.setup, ranking.trials, ranking.winner.config, ranking.working_baseline)
    return sorted(checks, key=lambda spec: spec.config == spec.subject and not spec.whole_batch)
