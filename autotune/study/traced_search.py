"""Looks for a config that fits by tracing, for a model that the formulas cannot predict.

A trace has no speed, so the answer is the user's own config if it fits, and otherwise a near one that does.
The formulas only choose what to trace next.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from autotune.errors import AutotuneError
from autotune.knobs.config import KNOBS, Config, knob_names
from autotune.records.result import Failure, Point, Result
from autotune.records.study import Recommendation, Study, Trial
from autotune.report.terminal import TrialLines
from autotune.search.problem import SearchProblem
from autotune.space.candidates import Candidates
from autotune.storage.journal import Journal
from autotune.storage.params import searched_knobs
from autotune.storage.study_dir import JOURNAL_FILE, claimed
from autotune.study.nothing_fits import advise
from autotune.study.outputs import write_outputs
from autotune.study.recommendation import unchecked_layout
from autotune.study.traced import TracedExecutor
from autotune.study.trial_spec import TrialSpec

MOST_TRACES = 10
# Of the configs that the formulas put this near the fastest, the one with the fewest changes is traced.
NEAR_FASTEST = 0.9


def run_traced_study(problem: SearchProblem, lines: TrialLines | None) -> Study:
    setup = problem.setup
    with claimed(problem.folder, setup):
        trials = list(_traces(problem, lines))
        (path := problem.folder / JOURNAL_FILE).unlink(missing_ok=True)
        journal = Journal(path, setup, searched_knobs(problem.candidates.table, trials[0].config))
        for trial in trials:
            journal.start(trial.config)
            journal.finish(trial)
        points = tuple(Point(config=trial.config, result=trial.result) for trial in trials)
        study = Study(
            setup=setup,
            trials=tuple(trials),
            points=tuple(point for point in points if problem.eligible(point.config)),
            recommendation=_recommend(problem, points),
        )
        write_outputs(problem.folder, study)
    return study


def _traces(problem: SearchProblem, lines: TrialLines | None) -> Iterator[Trial]:
    """Traces the baseline, and then other configs until one fits."""
    executor, baseline = TracedExecutor(problem.request), problem.baseline()
    assert baseline  # a script always has one
    traced: dict[Config, Result] = {}
    spec: TrialSpec | None = TrialSpec(baseline, "baseline")
    while spec and len(traced) < MOST_TRACES:
        number, started = len(traced), time.monotonic()
        if lines:
            lines.started(number, spec.role, str(spec.config))
        traced[spec.config] = result = _trace(executor, number, spec)
        trial = Trial(
            number=number,
            role=spec.role,
            config=spec.config,
            result=result,
            predicted=Result(evidence="predicted", backend="predict"),
            wall_s=time.monotonic() - started,
            search_id=problem.setup.search_id,
        )
        if lines:
            lines.finished(trial)
        yield trial
        if problem.eligible(spec.config) and problem.setup.budget.admits(result):
            return
        config = next_to_trace(problem.candidates, baseline, traced)
        spec = TrialSpec(config, "search") if config else None


def _trace(executor: TracedExecutor, number: int, spec: TrialSpec) -> Result:
    """A failure of the user's own config ends the study, since no other would fare better."""
    try:
        trace = executor.evaluate(number, spec)
    except AutotuneError as error:
        if spec.role == "baseline":
            raise
        failure = Failure(cause="invalid_config", message=str(error).splitlines()[-1].strip())
        return Result(evidence="traced", backend="predict", failure=failure)
    figures = trace.model_dump(include=set(Result.model_fields))
    return Result(**figures).but(memory_budget_gib=executor.setup.budget.memory_gib)


def next_to_trace(candidates: Candidates, baseline: Config, traced: dict[Config, Result]) -> Config | None:
    """Returns the simplest fast config that is likely to fit, or else the leanest of another layout."""
    offered = len(candidates.table)
    candidates = candidates.including(traced)
    table = candidates.table
    rows = {config: row for config in traced if (row := table.find(config)) is not None}
    layout = table.groups(knob_names("layout"))[1]
    errors = {rows[c]: got.memory / candidates.memory[rows[c]] for c, got in traced.items() if got.ok}
    # A layout's own latest trace corrects its memory. The other layouts go by the latest trace of all.
    error = np.full(len(table), [*errors.values()][-1])
    for row, factor in errors.items():
        error[layout == layout[row]] = factor
    memory = error * candidates.memory
    refused = layout[[rows[config] for config, result in traced.items() if not result.ok]]
    untried = (np.arange(len(table)) < offered) & candidates.host_fits & ~np.isin(layout, refused)
    untried[list(rows.values())] = False
    fitting = untried & (memory <= candidates.budget.memory_gib)
    if (exact := fitting & table.full_precision).any():
        fitting = exact
    if fitting.any():
        near = np.flatnonzero(fitting & (candidates.speed >= NEAR_FASTEST * candidates.speed[fitting].max()))
        nearest = table.take(near)
        changes = np.sum([~nearest.equals(name, getattr(baseline, name)) for name in KNOBS], axis=0)
        return table.config(int(near[np.lexsort((-candidates.speed[near], changes))[0]]))
    # Nothing seems to fit, but the formulas may be wrong about that, so each layout's leanest is tried.
    leanest = np.array([np.flatnonzero(layout == one)[memory[layout == one].argmin()] for one in set(layout)])
    leanest = leanest[untried[leanest]]
    return table.config(leanest[memory[leanest].argmin()]) if len(leanest) else None


def _recommend(problem: SearchProblem, points: Sequence[Point]) -> Recommendation:
    baseline, last = points[0], points[-1]
    if not (problem.eligible(last.config) and problem.setup.budget.admits(last.result)):
        advice = tuple(advise(problem, points))
        return Recommendation(baseline=baseline, advice=advice, stopped_because="no traced config fits")
    precision = last.config.precision_warnings(problem.setup.job)
    return Recommendation(
        winner=last,
        baseline=baseline,
        keep_baseline=last is baseline,
        stopped_because="a traced config fits",
        warnings=(*unchecked_layout(problem.setup, last, baseline), *precision),
    )
