"""Starts a winner that no trial has run at full size. If Megatron refuses it, it gives way to the next."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from autotune.cluster.interpreter import choose_interpreter
from autotune.errors import InputError
from autotune.knobs.config import Config, knobs_in
from autotune.knobs.knob import Rule, spell_value
from autotune.launch.start_server import StartServers, why_not_wanted
from autotune.records.protocol import TrialRequest
from autotune.records.start import Start
from autotune.search.problem import SearchProblem, prepare
from autotune.search.request import Request
from autotune.space.rules import release_held, violations
from autotune.study.start import Starter

MOST_REFUSED = 3  # After this many, the fault is unlikely to be a knob's.


def with_started_winner(
    problem: SearchProblem, winner_of: Callable[[SearchProblem], Config | None], servers: StartServers
) -> SearchProblem:
    """Returns the problem with its `starts`, and without the values that Megatron refused."""
    if (winner := winner_of(problem)) is None:
        return problem
    if reason := why_not_wanted():
        return replace(problem, starts=(Start(config=winner, status="not started", reason=reason),))
    start, refused = _starting(problem.request, servers), list[Start]()
    while True:
        outcome = start(winner)
        if outcome.status != "refused" or len(refused) == MOST_REFUSED:
            break
        # A user's own config is known to run, so its refusal says more about the stand-ins than about it.
        if winner == problem.request.baseline or not (knob := _blamed(problem.request, winner, start)):
            outcome = outcome.but(status="not started")
            break
        narrower = _without(problem, knob, getattr(winner, knob))
        if narrower is None or (successor := winner_of(narrower)) in (None, winner):
            break
        refused.append(outcome.but(blamed=knob))
        problem, winner = narrower, successor
    return replace(problem, starts=(*refused, outcome))


def _starting(request: Request, servers: StartServers) -> Callable[[Config], Start]:
    script = request.program
    python = script.python if script else request.resources.python
    if script is None and request.resources.backend == "predict":
        python = choose_interpreter(request.options.python).python
    starter = Starter(servers, python, script)
    trial = TrialRequest(
        job=request.job,
        config=Config(),
        software=request.software,
        script=request.script,
        user_arguments=request.user_arguments,
        warmup_steps=(),
        timed_steps=(),
    )
    return cache(lambda config: starter.start(trial.but(config=config)))


def _blamed(request: Request, config: Config, start: Callable[[Config], Start]) -> str | None:
    """Resets the config's knobs one after another, and returns the one after which Megatron starts it.

    It returns None if even the plainest config does not start, since no knob is then known to be at fault.
    """
    job, software, path = request.job, request.software, list[tuple[str, Config]]()
    for knob in reversed(knobs_in()):
        if knob.name in config.changes():
            plainer, _ = release_held(
                job, software, config.but(**{knob.name: knob.default}), resettable="all"
            )
            if not violations(job, software, plainer):
                path.append((knob.name, config := plainer))
    if not path or start(path[-1][1]).status != "started":
        return None
    return path[bisect_left(path, True, key=lambda step: start(step[1]).status == "started")][0]


def _without(problem: SearchProblem, knob: str, value: object) -> SearchProblem | None:
    """Returns the problem without this value of the knob, or None if no config is then left."""
    if problem.setup.runs_trials:  # Its trials have run, so only those that may win change.
        return replace(problem, in_space=lambda c: problem.in_space(c) and getattr(c, knob) != value)
    rule = Rule(
        f"Megatron refused the winner with {knob}={spell_value(value)}.", lambda t: t.equals(knob, value)
    )
    request = replace(problem.request, extra_rules=(*problem.request.extra_rules, {knob: [rule]}))
    try:
        return replace(
            prepare(request, problem.earlier), folder=problem.folder, projections=problem.projections
        )
    except InputError:
        return None
