"""Finds the winner under each memory budget, for the report's slider and `export --memory-budget`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from autotune.predictor.predict import predict_configs
from autotune.records.result import Point
from autotune.records.study import BudgetChoice
from autotune.space.candidates import MEMORY_DOUBT, Candidates
from autotune.space.precision import LEAST_GAIN
from autotune.study.ranking import Ranking

ROUNDING = 1 + 1e-12  # so that a config fits the budget that was computed from it


def choices_by_budget(ranking: Ranking, predicted: Candidates | None) -> tuple[BudgetChoice, ...]:
    """With `predicted`, each choice is a new study's winner at that budget. Without, it is a trial."""
    choices: list[BudgetChoice] = []
    for budget_gib, best in _of_predictions(ranking, predicted) if predicted else _of_trials(ranking):
        if budget_gib <= ranking.setup.job.gpu.memory_gib and (
            not choices or choices[-1].config != best.config
        ):
            choices.append(BudgetChoice(least_budget_gib=budget_gib, config=best.config, result=best.result))
    return tuple(choices)


def _best(ranking: Ranking, points: Iterable[Point]) -> Point:
    """Returns the fastest point. One that lowers precision has to gain enough to count as faster."""
    return max(points, key=lambda p: p.result.speed / (1 + LEAST_GAIN * ranking.must_pay(p.config)))


def _of_trials(ranking: Ranking) -> Iterator[tuple[float, Point]]:
    budget, winner = ranking.setup.budget, ranking.winner
    points = [point for point in ranking.points if budget.but(memory_gib=float("inf")).admits(point.result)]
    if winner:  # a point that seems both faster and leaner than the winner was never confirmed
        speed, memory = winner.result.speed, winner.result.memory
        points = [winner, *(p for p in points if p.result.speed < speed or p.result.memory > memory)]
    for budget_gib in sorted({point.result.memory for point in points}):
        best = _best(ranking, (point for point in points if point.result.memory <= budget_gib))
        # The winner has already beaten, or tied with, all that the study's own budget admits.
        holds = winner and winner.result.memory <= budget_gib and budget.admits(best.result)
        yield budget_gib, winner if winner and holds else best


def _of_predictions(ranking: Ranking, every: Candidates) -> Iterator[tuple[float, Point]]:
    """A winner lies on one of four fronts: with or without lower precision, and unvalidated knobs."""
    setup = ranking.setup
    possible = every.host_fits & (every.memory <= setup.job.gpu.memory_gib)
    exact = every.table.full_precision
    kinds = (possible, possible & exact, possible & every.validated, possible & exact & every.validated)
    if not possible.any():
        return
    fronts = every.take(np.unique(np.concatenate([every.front(kind) for kind in kinds])))
    configs = [fronts.table.config(row) for row in range(len(fronts.table))]
    predictions = predict_configs(setup.job, configs, setup.software)
    points = {c: Point(config=c, result=p.result()) for c, p in zip(configs, predictions, strict=True)}
    # The user's own run is known to fit, so it needs no margin.
    own = [point for point in ranking.points if setup.baseline_is_users and point is ranking.baseline]
    steps = [*fronts.memory, *(1 + MEMORY_DOUBT) * fronts.memory, *(point.result.memory for point in own)]
    for budget_gib in (ROUNDING * np.unique(steps)).tolist():
        within = replace(fronts, budget=setup.budget.but(memory_gib=budget_gib))
        within = within.with_margin().without_marginal_gains()
        rows = (within.fastest(fits) for fits in (within.fits, within.fits & within.table.full_precision))
        rivals = [points[within.table.config(row)] for row in rows if row is not None]
        yield budget_gib, _best(ranking, [*(p for p in own if p.result.memory <= budget_gib), *rivals])
