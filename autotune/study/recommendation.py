"""Draws a study's conclusion: the winner, its gain, the safer choices and the warnings."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from autotune.job.software import STANDIN_KERNELS
from autotune.knobs.arrays import Mask
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.assumptions import assumptions, measured_routing
from autotune.predictor.predict import predict_config
from autotune.records.result import NEGLIGIBLE_GAIN, Point
from autotune.records.study import Recommendation, Setup, Study, Trial
from autotune.search.problem import SearchProblem
from autotune.space.candidates import MEMORY_DOUBT, Candidates
from autotune.space.precision import ACCUMULATION, lowered, safe_depth
from autotune.space.preferences import risky_features
from autotune.space.simplifying import MOST_CONCEDED
from autotune.study.budgets import choices_by_budget
from autotune.study.checkpoint import load_warning
from autotune.study.nothing_fits import advise
from autotune.study.ranking import LEANER, Ranking

# The safer choice needs at most this much more host memory than the winner.
MORE_HOST_MEMORY = 0.25


def conclude(problem: SearchProblem, trials: Sequence[Trial], stopped_because: str, *, final: bool) -> Study:
    """Returns the study as it stands. Only a `final` study says that nothing fits."""
    ranking = Ranking(problem, trials)
    recommendation = _decide(ranking, problem.candidates, stopped_because)
    recommendation = recommendation.but(faster=_faster(ranking, problem))
    recommendation = recommendation.but(by_budget=choices_by_budget(ranking, problem), starts=problem.starts)
    causes = {point.result.failure and point.result.failure.cause for point in ranking.points}
    memory_is_why = not causes or causes & {None, "out_of_memory", "host_out_of_memory"}
    if final and recommendation.winner is None and memory_is_why and not ranking.fitting:
        recommendation = recommendation.but(
            advice=tuple(advise(problem, ranking.points)),
            leanest=_leanest(problem, ranking.points),
        )
    ordered = tuple(sorted(trials, key=lambda trial: trial.number))
    return Study(
        setup=problem.setup,
        trials=ordered,
        projections=problem.projections,
        points=tuple(ranking.points),
        recommendation=recommendation,
    )


def _leanest(problem: SearchProblem, points: Sequence[Point]) -> Point:
    candidates = problem.candidates
    untried = predicted_point(problem.setup, candidates.table.config(candidates.memory.argmin()))
    return min((point for point in points if point.result.ok), key=lambda p: p.result.memory, default=untried)


def _faster(ranking: Ranking, problem: SearchProblem) -> Point | None:
    """After a run that ran out of memory, the smallest change wins, and the fastest config comes second."""
    if not (problem.setup.ran_out_of_memory and ranking.winner):
        return None
    fastest = (
        ranking.leader
        if problem.setup.runs_trials
        else ranking.by_config.get(problem.fastest or ranking.winner.config)
    )
    least = ranking.winner.result.speed * (1 + max(ranking.noise, NEGLIGIBLE_GAIN))
    return fastest if fastest and fastest.result.speed >= least else None


def _decide(ranking: Ranking, candidates: Candidates, stopped_because: str) -> Recommendation:
    winner, baseline, checks = ranking.winner, ranking.baseline, ranking.checks()
    recommendation = Recommendation(
        baseline=baseline,
        noise=ranking.noise,
        checks=tuple(checks),
        stopped_because=stopped_because,
        warnings=tuple(_warnings(ranking)),
    )
    if winner is None:
        return recommendation
    recommendation = recommendation.but(
        warnings=(
            *recommendation.warnings,
            *_conceded(ranking, candidates, winner),
            *_margin(ranking.setup, winner),
        ),
        winner=winner,
        runner_up=_safer(ranking, candidates, winner),
        full_precision=_full_precision(ranking, candidates) if winner.config.lowers_precision else None,
        leaner_ties=tuple(point.config for point in ranking.leaner_ties),
        finalists=tuple(ranking.finalist_records()),
    )
    if baseline is None or not baseline.result.ok:
        return recommendation
    holds = winner.config == baseline.config
    # A user is never told to keep their config and then given another.
    if ranking.setup.runs_trials and not ranking.setup.baseline_is_users:
        holds |= baseline in ranking.fitting and ranking.tied_or_better(baseline, ranking.leader)
    return recommendation.but(gain=winner.result.speed / baseline.result.speed - 1, keep_baseline=holds)


def _conceded(ranking: Ranking, candidates: Candidates, winner: Point) -> Iterator[str]:
    """Yields a sentence on the speed that was given up for a simpler config."""
    if ranking.setup.ran_out_of_memory:
        return
    rivals = ranking.passed_over
    if not ranking.setup.runs_trials:
        rivals += filter(None, [_fastest_untried(ranking, candidates, candidates.fits)])
    fastest = _fastest(rivals)
    if fastest and (gain := fastest.result.speed / winner.result.speed - 1) >= NEGLIGIBLE_GAIN:
        cost = "its further differences from the baseline"
        if ranking.must_pay(fastest.config) and not ranking.must_pay(winner.config):
            cost = "its lower precision"
        elif unproven := set(fastest.config.unvalidated) - set(winner.config.unvalidated):
            cost = f"{' and '.join(sorted(unproven))}, which no GPU run has validated"
        yield f"`{fastest.config}` is {gain:.1%} faster, which is too little to justify {cost}."


def _margin(setup: Setup, winner: Point) -> Iterator[str]:
    if winner.result.evidence != "predicted":
        return
    margin = f"the safety margin of {MEMORY_DOUBT:.0%} under the budget"
    if winner.result.memory * (1 + MEMORY_DOUBT) <= setup.budget.memory_gib * (1 + 1e-9):
        yield (
            f"The winner keeps {margin}, which is wider than the usual error in predicted memory. "
            "Any faster config inside that margin was passed over."
        )
    else:
        yield f"The winner does not keep {margin}, so it may exceed the budget if the prediction is low."


def predicted_point(setup: Setup, config: Config) -> Point:
    result = predict_config(setup.job, config, setup.software).result()
    return Point(config=config, result=result.but(memory_budget_gib=setup.budget.memory_gib))


def _fastest(points: list[Point]) -> Point | None:
    return max(points, key=lambda point: point.result.speed, default=None)


def _fastest_untried(ranking: Ranking, candidates: Candidates, allowed: Mask) -> Point | None:
    """Returns the fastest allowed untried config, corrected by the predictor's error on the winner."""
    winner = ranking.winner
    assert winner
    if ranking.setup.cannot_predict:
        return None
    predicted = predicted_point(ranking.setup, winner.config).result
    error = winner.result.memory / predicted.memory
    allowed = allowed & candidates.host_fits & (candidates.memory * error <= candidates.budget.memory_gib)
    while (row := candidates.fastest(allowed)) is not None:
        if candidates.table.config(row) not in ranking.by_config:
            point = predicted_point(ranking.setup, candidates.table.config(row))
            speed = point.result.speed * winner.result.speed / predicted.speed
            scaled = point.result.but(
                tokens_per_s_per_gpu=speed,
                step_time_s=ranking.setup.job.step_time_s(speed),
                peak_memory_gib=point.result.memory * error,
                time_s={},
            )
            return point.but(result=scaled)
        allowed[row] = False
    return None


def _safer(ranking: Ranking, candidates: Candidates, winner: Point) -> Point | None:
    """Returns the fastest config with more headroom and fewer risky features, on the winner's evidence."""
    job, software = ranking.setup.job, ranking.setup.software
    own = risky_features(ConfigTable.of(job, software, [winner.config]))
    unavoidable = risky_features(candidates.table).all(axis=1, keepdims=True)  # as under --fix

    def less_risky(table: ConfigTable) -> Mask:
        theirs = risky_features(table)
        drops_one = (own & ~theirs).any(axis=0) | ~(own & ~unavoidable).any()
        return np.asarray(drops_one & ~(theirs & ~own).any(axis=0))

    # Memory that only moved to the host is no safer there.
    gpu_limit = winner.result.memory * (1 - LEANER)
    host_limit = (winner.result.host_memory_gib or 0) * (1 + MORE_HOST_MEMORY)
    tried = ConfigTable.of(job, software, [point.config for point in ranking.fitting])
    safer = [
        point
        for point in compress(ranking.fitting, less_risky(tried))
        if point.result.memory <= gpu_limit and (point.result.host_memory_gib or 0) <= host_limit
    ]
    if not ranking.setup.runs_trials:
        roomier = (candidates.memory <= gpu_limit) & (candidates.host_memory <= host_limit)
        safer += filter(None, [_fastest_untried(ranking, candidates, roomier & less_risky(candidates.table))])
    return _fastest(safer)


def _full_precision(ranking: Ranking, candidates: Candidates) -> Point | None:
    tried = [point for point in ranking.fitting if not point.config.lowers_precision]
    untried = _fastest_untried(ranking, candidates, candidates.table.full_precision)
    if untried and untried.result.evidence == ranking.setup.evidence:
        tried.append(untried)
    return _fastest(tried) or untried


def unchecked_layout(setup: Setup, winner: Point, baseline: Point | None) -> Iterator[str]:
    """Unknown layers draw other initial weights under another layout, so losses cannot be compared."""
    changes = winner.config.changes(baseline.config) if baseline and setup.model_is_unknown else ()
    if moved := [name for name in changes if KNOBS[name].splits]:
        yield (
            f"The winner changes your {' and '.join(moved)}. autotune does not know all your layers, so it "
            "cannot check that they train alike in both layouts. Compare the first losses with your run's."
        )


def _warnings(ranking: Ranking) -> Iterator[str]:
    setup, winner, baseline = ranking.setup, ranking.winner, ranking.baseline
    for point in ranking.by_config.values():
        failure = point.result.failure
        if failure and (failure.cause == "bad_numerics" or point in ranking.disqualified):
            yield f"DISQUALIFIED: `{point.config}`. {failure.message}"
    if ranking.falls_back:
        yield "So many finalists failed that the study fell back to the baseline."
    if ranking.gave_up:
        yield "So many finalists failed that the checks stopped, with no winner. Find the cause first."
    if winner and winner.result.backend == "cpu":
        yield "These speeds were measured on CPU ranks and say nothing about GPUs."
        if setup.software.standin_kernels:
            yield STANDIN_KERNELS
    is_over = baseline and baseline.result.ok and not setup.budget.admits(baseline.result)
    if is_over and not setup.ran_out_of_memory:
        yield "The baseline is over the memory budget."
    if winner is None:
        return
    yield from unchecked_layout(setup, winner, baseline)
    if not setup.cannot_predict and (warning := load_warning(setup, winner.config)):
        yield warning
    if ranking.noise > MOST_CONCEDED:
        yield (
            f"Repeats vary a lot here, so differences under {ranking.noise:.0%} count as ties. "
            "Is the machine shared?"
        )
    lean = [point for point in ranking.fitting if point.result.memory <= winner.result.memory]
    rival = _fastest([point for point in lean if point not in ranking.finalists])
    if ranking.finalist_records() and rival and rival.result.speed > winner.result.speed:
        yield (
            f"`{rival.config}` looks faster than the winner in no more memory, but its one short trial "
            "cannot be compared with the finalists' repeats, so it is left off the front."
        )
    if winner.result.evidence == "predicted":
        yield from assumptions(setup.job, winner.config)
    yield from measured_routing(setup.job, winner.config, setup.software, winner.result.routing_imbalance)
    for warning in winner.config.precision_warnings(setup.job):
        yield f"The winner lowers precision. {warning} A short study cannot show the effect on a long run."
    depth = winner.config.micro_batches(setup.job)
    if ACCUMULATION in lowered(winner.config) and depth > safe_depth(setup.job):
        yield (
            f"As you chose, the winner adds {depth} micro batches into 16-bit gradients. "
            f"Above {safe_depth(setup.job)}, rounding takes a growing part of the gradient (docs/checks.md)."
        )
