"""Finds the winner under each memory budget, for the report's slider and `export --memory-budget`."""

from collections.abc import Iterable, Iterator

from autotune.predictor.predict import predict_configs
from autotune.records.result import Point
from autotune.records.study import BudgetChoice
from autotune.search.problem import SearchProblem
from autotune.space.precision import LEAST_GAIN
from autotune.study.ranking import Ranking


def choices_by_budget(ranking: Ranking, problem: SearchProblem) -> tuple[BudgetChoice, ...]:
    """Returns the best config for each memory budget.

    In a predicted study, each choice is a new study's winner at that budget. Otherwise it is a trial.
    """
    choices: list[BudgetChoice] = []
    for budget_gib, best in _of_trials(ranking) if problem.setup.runs_trials else _of_predictions(problem):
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
    if winner:  # a point that seems both faster and leaner than the winner is a tie, or unconfirmed
        speed, memory = winner.result.speed, winner.result.memory
        points = [p for p in points if p.result.speed < speed or p.result.memory > memory]
        points = [winner, *ranking.leaner_ties, *points]
    for budget_gib in sorted({point.result.memory for point in points}):
        best = _best(ranking, (point for point in points if point.result.memory <= budget_gib))
        # The winner has already beaten, or tied with, all that the study's own budget admits.
        holds = winner and winner.result.memory <= budget_gib and budget.admits(best.result)
        yield budget_gib, winner if winner and holds else best


def _of_predictions(problem: SearchProblem) -> Iterator[tuple[float, Point]]:
    if configs := list(dict.fromkeys(config for _, config in problem.predicted_winners)):
        predictions = predict_configs(problem.setup.job, configs, problem.setup.software)
        points = {c: Point(config=c, result=p.result()) for c, p in zip(configs, predictions, strict=True)}
        yield from ((budget_gib, points[config]) for budget_gib, config in problem.predicted_winners)
