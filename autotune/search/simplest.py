"""Finds the simplest config that earns its gain, as far as predictions can tell."""

from dataclasses import replace
from functools import partial

import numpy as np

from autotune.knobs.arrays import Floats, Mask
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import load_peak_gib
from autotune.records.pareto import front_rows
from autotune.records.result import Point
from autotune.search.request import Request
from autotune.space import precision
from autotune.space.candidates import MEMORY_DOUBT, PROJECTED_MEMORY_DOUBT, Candidates
from autotune.space.simplifying import LEAST_GAIN, ByLimit, Simplifier
from autotune.space.usual import usual_by_limit
from autotune.trainers.registry import adapter_of

UNVALIDATED_GAIN = 0.03  # the least predicted gain for which an unvalidated knob wins without a trial
ROUNDING = 1 + 1e-12  # so that a config fits the budget that was computed from it


def predicted_winner(request: Request, candidates: Candidates) -> Candidates | None:
    """Returns the one config that wins under the candidates' own budget, or None if none fits."""
    limit = candidates.budget.memory_gib
    return _winners(request, candidates, limit, limit).configs if candidates.fits.any() else None


def winners_by_budget(
    request: Request, candidates: Candidates, own: Config | None
) -> list[tuple[float, Config]]:
    """Returns each winner with the least budget at which it wins. The user's `own` config competes too."""
    card_gib, leanest = request.job.gpu.memory_gib, candidates.least_memory
    steps: dict[float, tuple[Config, float]] = {}  # each winner, with the speed that would tie with it
    if leanest <= card_gib:
        limits, winners = _winners(request, candidates, leanest, card_gib)
        ties = winners.speed * np.minimum(1 - LEAST_GAIN, 1 / _hurdle(request, winners.table))
        # The safety margin applies from the least budget under which some config can keep it.
        with_margin = ROUNDING * (1 + MEMORY_DOUBT) * limits
        for budgets in (limits[limits < with_margin[0]], with_margin[with_margin <= card_gib]):
            steps |= {gib: (winners.table.config(row), ties[row]) for row, gib in enumerate(budgets.tolist())}
    choices = {gib: config for gib, (config, _) in steps.items()}
    if own and (theirs := _predicted(candidates, own)).host_fits[0]:
        # The user's own run is known to fit, so it needs no margin.
        own_gib = float(theirs.memory[0])
        steps[own_gib] = next((steps[gib] for gib in reversed(steps) if gib <= own_gib), (own, 0.0))
        choices |= {gib: own for gib, (_, tie) in steps.items() if gib >= own_gib and theirs.speed[0] > tie}
    return sorted(choices.items())


def simplified(
    request: Request, candidates: Candidates, tried: Point, baseline: Config, least_gain: float, most: float
) -> Config:
    """Walks a config that ran back toward the baseline. Its measured memory corrects the predictions."""
    start = _predicted(candidates, tried.config)
    room = candidates.budget.memory_gib / (1 + PROJECTED_MEMORY_DOUBT) / tried.result.memory
    limits = start.memory * max(room, 1)
    simplifier = replace(_simplifier(request), least_gain=least_gain, most_conceded=most)
    goal = ConfigTable.of(request.job, request.software, [baseline])
    return simplifier.simplify(ByLimit(limits, start), goal, ROUNDING * limits[0]).configs.table.config(0)


def _winners(request: Request, candidates: Candidates, least_gib: float, most_gib: float) -> ByLimit:
    """Returns the winners under this range of limits. Some candidate must fit the tightest."""
    table, memory = candidates.table, candidates.memory
    possible = candidates.host_fits & (memory <= most_gib)
    fastest = front_rows(candidates.speed / _hurdle(request, table), memory, possible)
    changes: Floats
    if request.baseline:
        changes, baselines = np.zeros(1), ConfigTable.of(request.job, request.software, [request.baseline])
    else:
        changes, usual = usual_by_limit(candidates, possible)
        baselines = table.take(usual)
    limits = np.unique(np.maximum([*memory[fastest], *changes], least_gib))
    starts = candidates.take(fastest[np.searchsorted(memory[fastest], limits, side="right") - 1])
    goals = baselines.take(np.searchsorted(changes, limits, side="right") - 1)
    return _simplifier(request).simplify(ByLimit(limits, starts), goals, np.nextafter(most_gib, np.inf))


def _predicted(candidates: Candidates, config: Config) -> Candidates:
    table = ConfigTable.of(candidates.table.job, candidates.table.software, [config])
    return Candidates.predict(table, candidates.budget)


def _simplifier(request: Request) -> Simplifier:
    def allowed(table: ConfigTable) -> Mask:
        shallow = precision.shallow_enough(table, request.max_depth)
        if not adapter_of(request.target).doubles_moments_on_load:
            return shallow
        return shallow & (load_peak_gib(table) <= request.job.gpu.memory_gib)

    return Simplifier(
        space=request.space, rules=request.rules, hurdle=partial(_hurdle, request), allowed=allowed
    )


def _hurdle(request: Request, table: ConfigTable) -> Floats:
    """Lower precision and each unvalidated knob must earn a gain, unless the user already runs with them."""
    own, chosen = request.baseline.unvalidated if request.baseline else (), request.lowered_by_user
    unvalidated, lowers = np.zeros(len(table)), np.zeros(len(table), bool)
    for name, knob in KNOBS.items():
        if not knob.validated and name not in own:
            unvalidated += ~table.equals(name, knob.default)
        if knob.numerics == "lower precision" and name not in chosen:
            lowers |= ~table.equals(name, knob.default)
    return np.asarray((1 + UNVALIDATED_GAIN) ** unvalidated * (1 + precision.LEAST_GAIN * lowers))
