"""The answer: the winner, what it gains, the safer choices, and what to beware of."""

from collections.abc import Iterator, Sequence

import numpy as np

from autotune.knobs import Config
from autotune.knobs.table import Mask
from autotune.predictor import predict_config
from autotune.record import Setup, Study, Trial, Verdict
from autotune.result import Point
from autotune.study.advice import advise
from autotune.study.checks import lowers_precision
from autotune.study.contest import Contest
from autotune.study.field import Field
from autotune.study.standings import MAX_DISQUALIFIED, MOST_CONCEDED, Standings, moving_parts

# A runner-up is safer for needing this much less memory.
SAFER_MEMORY = 0.05
NEGLIGIBLE_GAIN = 0.005  # predictions have no noise, but are not that fine


def conclude(contest: Contest, trials: Sequence[Trial], stopped_because: str, *, final: bool) -> Study:
    """Only a `final` study says that nothing fits."""
    standings = Standings(contest, trials)
    verdict = _decide(standings, contest.field, stopped_because)
    causes = {point.result.failure and point.result.failure.cause for point in standings.points}
    memory_is_why = not causes or causes & {None, "out_of_memory", "host_out_of_memory"}
    if final and verdict.winner is None and memory_is_why and not standings.fitting:
        verdict = verdict.but(advice=tuple(advise(contest.setup, contest.field, standings.points)))
    ordered = tuple(sorted(trials, key=lambda trial: trial.number))
    return Study(setup=contest.setup, trials=ordered, points=tuple(standings.points), verdict=verdict)


def _decide(standings: Standings, field: Field, stopped_because: str) -> Verdict:
    winner, baseline, checks = standings.winner, standings.baseline, standings.checks()
    verdict = Verdict(
        baseline=baseline,
        noise=standings.noise,
        checks=tuple(checks),
        stopped_because=stopped_because,
        warnings=tuple(_warnings(standings)),
    )
    if winner is None:
        return verdict
    verdict = verdict.but(
        winner=winner,
        runner_up=_runner_up(standings, field, winner),
        full_precision=_full_precision(standings, field) if lowers_precision(winner.config) else None,
        finalists=tuple(standings.finalist_records()),
    )
    if baseline is None or not baseline.result.ok:
        return verdict
    floor = standings.leader.result.speed * (1 - max(standings.noise, NEGLIGIBLE_GAIN))
    holds = baseline in standings.fitting and baseline.result.speed >= floor
    return verdict.but(gain=winner.result.speed / baseline.result.speed - 1, keep_baseline=holds)


def predicted_point(setup: Setup, config: Config) -> Point:
    result = predict_config(setup.job, config, setup.stack).result()
    return Point(config=config, result=result.but(memory_budget_gib=setup.budget.memory_gib))


def _fastest(points: list[Point]) -> Point | None:
    return max(points, key=lambda point: point.result.speed, default=None)


def _fastest_untried(standings: Standings, field: Field, allowed: Mask) -> Point | None:
    """Where no trial has shown such a config: a prediction, less the predictor's error on the winner."""
    winner = standings.winner
    assert winner
    predicted = predicted_point(standings.setup, winner.config).result
    error = winner.result.memory / predicted.memory
    allowed = allowed & field.host_fits & (field.memory * error <= field.budget.memory_gib)
    while (row := field.fastest(allowed)) is not None:
        if field.table.config(row) not in standings.by_config:
            point = predicted_point(standings.setup, field.table.config(row))
            speed = point.result.speed * winner.result.speed / predicted.speed
            scaled = point.result.but(
                tokens_per_s_per_gpu=speed,
                step_time_s=standings.setup.job.step_time_s(speed),
                peak_memory_gib=point.result.memory * error,
            )
            return point.but(result=scaled)
        allowed[row] = False
    return None


def _runner_up(standings: Standings, field: Field, winner: Point) -> Point | None:
    others = [point for point in standings.fitting if point is not winner]
    roomier = [point for point in others if point.result.memory <= winner.result.memory * (1 - SAFER_MEMORY)]
    plainer = [
        point
        for point in others
        if moving_parts(point.config) < moving_parts(winner.config)
        and point.result.memory <= winner.result.memory
    ]
    predicted_gib = predicted_point(standings.setup, winner.config).result.memory
    leaner = _fastest_untried(standings, field, field.memory <= predicted_gib * (1 - SAFER_MEMORY))
    if standings.setup.backend == "predict":
        roomier += filter(None, [leaner])
    simplest = min(others, key=lambda point: moving_parts(point.config), default=None)
    everything = np.ones(len(field.table), bool)
    return (
        _fastest(roomier)
        or _fastest(plainer)
        or leaner
        or simplest
        or _fastest_untried(standings, field, everything)
    )


def _full_precision(standings: Standings, field: Field) -> Point | None:
    tried = [point for point in standings.fitting if not lowers_precision(point.config)]
    untried = _fastest_untried(standings, field, field.full_precision)
    if standings.setup.backend == "predict":
        tried += filter(None, [untried])
    return _fastest(tried) or untried


def _warnings(standings: Standings) -> Iterator[str]:
    setup, winner, baseline = standings.setup, standings.winner, standings.baseline
    for point in standings.by_config.values():
        failure = point.result.failure
        if failure and (failure.cause == "bad_numerics" or point in standings.disqualified):
            yield f"DISQUALIFIED: `{point.config}`. {failure.message}"
    if len(standings.disqualified) >= MAX_DISQUALIFIED:
        yield "So many finalists failed that the checks stopped, with no winner. Find the cause first."
    if setup.backend == "cpu" and winner:
        yield "These speeds were measured on CPU ranks and say nothing about GPUs."
    if baseline and not setup.budget.admits(baseline.result) and baseline.result.ok:
        yield "The baseline is over the memory budget."
    if winner is None:
        return
    if standings.noise > MOST_CONCEDED:
        yield f"Speeds here are noisy: only a gap above {standings.noise:.0%} is sure. Is the machine shared?"
    lean = [point for point in standings.fitting if point.result.memory <= winner.result.memory]
    rival = _fastest([point for point in lean if point not in standings.finalists])
    if standings.finalist_records() and rival and rival.result.speed > winner.result.speed:
        yield (
            f"`{rival.config}` looks faster than the winner in no more memory, but its one short trial "
            "cannot be compared with the finalists' repeats, so it is left off the front."
        )
    if lowers_precision(winner.config):
        yield (
            "The winner accumulates and reduces gradients in bf16, which lowers their precision. "
            "A short study cannot show what that does to a long run."
        )
