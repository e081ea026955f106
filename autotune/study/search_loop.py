"""Runs the search: the baseline first, then the sampler's proposals until there is a reason to stop."""

from collections.abc import Callable, Sequence
from statistics import median

from autotune.knobs.config import Config
from autotune.records.result import Point
from autotune.records.study import Trial
from autotune.search.baseline import MAX_ATTEMPTS
from autotune.search.sampler import CandidateSampler, Proposal
from autotune.study.scheduler import Scheduler
from autotune.study.trial_spec import TrialSpec
from autotune.units import format_count

# The share of `--trials` kept for the lean side of the front, if the search for speed goes on that long.
FRONT_SHARE = 1 / 3
# A trial this much slower than a config that needs no more memory has lost.
LOSING_MARGIN = 1.25


def search(
    scheduler: Scheduler,
    sampler: CandidateSampler,
    baseline: Callable[[Sequence[Point]], Config | None],
    *,
    trials: int,
    reserve_s: float = 0.0,
    exhaustive: bool = False,
) -> str:
    """Runs the search, and returns why it stopped.

    `reserve_s` is the part of the time budget to leave for confirmation. With `exhaustive`, the search keeps
    seeking speed even when the sampler sees nothing left to gain.
    """

    def start_next() -> str | None:
        done = [trial for trial in scheduler.trials if trial.searched]
        spent = sum(trial.search_id == scheduler.setup.search_id for trial in done) + len(scheduler.running)
        if scheduler.stopped_because:
            return scheduler.stopped_because
        if spent >= trials:
            return f"it reached its limit of {format_count(trials, 'trial', 'trials')}"
        if done and scheduler.seconds_left < median(trial.wall_s for trial in done) + reserve_s:
            return "the time budget left no room for another trial"
        left = trials - spent
        sampler.front_first = not exhaustive and left <= int(trials * FRONT_SHARE)
        usual = baseline(done)
        running = [spec.config for spec in scheduler.running]
        if usual in [*(trial.config for trial in done), *running]:
            usual = None
        # After a baseline ran out of memory, the next one waits for the search, whose trials show what fits.
        may_wait = left >= MAX_ATTEMPTS and not sampler.front_first and _baseline_ran_out(scheduler, done)
        proposal = sampler.propose(done, running) if may_wait or not usual else None
        if usual and not (proposal and proposal.promising):
            scheduler.start(TrialSpec(usual, "baseline"))
            return None
        if proposal is None:
            return "every config has been tried"
        if not (proposal.promising or exhaustive):
            return "no untried config is likely to win"
        scheduler.start(
            TrialSpec(sampler.config(proposal), "search", _losing_step_s(scheduler, done, proposal))
        )
        return None

    while True:
        reason = start_next() if scheduler.has_room else None
        if reason and not scheduler.running:
            return reason
        if reason or not scheduler.has_room:
            scheduler.wait()


def _baseline_ran_out(scheduler: Scheduler, done: list[Trial]) -> bool:
    own = (trial for trial in done if trial.search_id == scheduler.setup.search_id)
    return any(trial.role == "baseline" and trial.result.ran_out_of_memory for trial in own)


def _losing_step_s(scheduler: Scheduler, done: list[Trial], proposal: Proposal) -> float | None:
    leaner = [
        trial.result.speed
        for trial in done
        if scheduler.setup.budget.admits(trial.result) and trial.result.memory <= (proposal.memory_gib or 0)
    ]
    return LOSING_MARGIN * scheduler.setup.job.step_time_s(max(leaner)) if leaner else None
