"""The search: the baseline, then the sampler's proposals until there is a reason to stop."""

from collections.abc import Callable, Sequence
from statistics import median

from autotune.knobs import Config
from autotune.record import Trial
from autotune.result import Point
from autotune.study.lab import Lab, Order
from autotune.study.sampler import FieldSampler, GuidedSampler, Proposal

# The share of `--trials` kept for the lean side of the front, if the search for speed goes on that long.
FRONT_SHARE = 1 / 3
# A trial this much slower than a config that needs no more memory has lost.
LOSING_MARGIN = 1.25


def search(
    lab: Lab,
    sampler: FieldSampler,
    baseline: Callable[[Sequence[Point]], Config | None],
    *,
    trials: int,
    reserve_s: float = 0.0,
    exhaustive: bool = False,
) -> str:
    """Returns why it stopped. `reserve_s` is the part of the time budget to leave for what follows.
    `exhaustive` goes on, for speed alone, when the sampler sees nothing left to gain."""
    lab.journal.study.sampler = sampler

    def start_next() -> str | None:
        done = [trial for trial in lab.trials if trial.searched]
        spent = sum(trial.question == lab.setup.question for trial in done) + len(lab.running)
        if lab.stopped_because:
            return lab.stopped_because
        if spent >= trials:
            return f"it reached its limit of {trials} trial{'s' * (trials > 1)}"
        if done and lab.seconds_left < median(trial.wall_s for trial in done) + reserve_s:
            return "the time budget left no room for another trial"
        first = baseline(done)
        if first and first not in [*(t.config for t in done), *(order.config for order in lab.running)]:
            lab.start(Order(first, "baseline"))
            return None
        if isinstance(sampler, GuidedSampler):
            sampler.front_first = not exhaustive and trials - spent <= int(trials * FRONT_SHARE)
        proposal = sampler.propose(lab.journal.study)
        if proposal is None:
            return "every config has been tried"
        if not (proposal.promising or exhaustive):
            return "no untried config is likely to win"
        number, config = lab.journal.ask()
        lab.start(Order(config, "search", _losing_step_s(lab, done, proposal)), number)
        return None

    while True:
        reason = start_next() if lab.has_room else None
        if reason and not lab.running:
            return reason
        if reason or not lab.has_room:
            lab.wait()


def _losing_step_s(lab: Lab, done: list[Trial], proposal: Proposal) -> float | None:
    leaner = [
        trial.result.speed
        for trial in done
        if lab.setup.budget.admits(trial.result) and trial.result.memory <= (proposal.memory_gib or 0)
    ]
    return LOSING_MARGIN * lab.setup.job.step_time_s(max(leaner)) if leaner else None
