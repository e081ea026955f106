"""Explains why nothing fits: by how much, and which change to the command would help."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from autotune.errors import InputError
from autotune.job.gpus import load_gpu
from autotune.knobs.knob import spell_value
from autotune.options import DEFAULT_BUDGET
from autotune.planning.sizing import Sizes, Sizing
from autotune.predictor.predict import predict_config
from autotune.records.result import Point
from autotune.search.baseline import BACK_OFF
from autotune.search.problem import SearchProblem
from autotune.search.request import Request
from autotune.space.candidates import Candidates
from autotune.space.precision import ACCUMULATION
from autotune.units import format_gib

_LARGER_GPUS = ("a100-80gb", "h100-80gb", "h200-141gb", "b200-180gb", "b300-288gb")
LEAST_SEQ_LENGTH = 128
LARGEST_PARTS = 4


def advise(problem: SearchProblem, points: Sequence[Point]) -> Iterator[str]:
    ran = [point for point in points if point.result.evidence != "predicted"]
    if out_of_memory := sum(point.result.ran_out_of_memory for point in ran):
        yield f"{out_of_memory} of {len(ran)} trials ran out of GPU memory."
    log = problem.request.log
    if log and log.error and log.error.place == "host" and not log.config.offloads:
        yield problem.setup.log_notes[-1]
        return
    if problem.setup.cannot_predict:
        if any(point.result.ok for point in ran):
            yield from _budgets(problem, problem.candidates, ran)
        yield "This model cannot be predicted, so a config that was not tried may still fit."
        return
    factor = _memory_factor(problem, ran)
    candidates = replace(problem.candidates, memory=factor * problem.candidates.memory)
    yield from _budgets(problem, candidates, ran)
    tried = [row for point in ran if (row := candidates.table.find(point.config)) is not None]
    if np.delete(candidates.fits, tried).any():
        yield "Some untried configs are predicted to fit. Run again with more --trials."
    else:  # the user's --baseline need not be legal under another command
        yield from _other_commands(Sizing(problem.request.with_options(baseline=None), factor))


def _memory_factor(problem: SearchProblem, ran: Sequence[Point]) -> float:
    """Returns measured over predicted memory for the leanest trial. A failure gives a lower bound."""
    setup = problem.setup

    def predicted(point: Point) -> float:
        return predict_config(setup.job, point.config, setup.software).peak_memory_gib

    if measured := [point for point in ran if point.result.peak_memory_gib]:
        leanest = min(measured, key=lambda point: point.result.memory)
        return leanest.result.memory / predicted(leanest)
    failed = [predicted(point) for point in ran if point.result.ran_out_of_memory]
    return max(1.0, setup.job.gpu.memory_gib / BACK_OFF / min(failed)) if failed else 1.0


def _budgets(problem: SearchProblem, candidates: Candidates, ran: Sequence[Point]) -> Iterator[str]:
    """Describes the leanest known config, and the budgets that it would need."""
    budget, card_gib = problem.setup.budget, problem.setup.job.gpu.memory_gib
    if leanest := min((p for p in ran if p.result.ok), key=lambda p: p.result.memory, default=None):
        config, gib, host_gib = leanest.config, leanest.result.memory, leanest.result.host_memory_gib or 0
        evidence = leanest.result.evidence
        needs = "is projected to need" if evidence == "projected" else f"was {evidence} at"
    else:
        # If only the host budget is in the way, show the config that needs the least host memory.
        on_gpu = candidates.memory <= budget.memory_gib
        keys = (candidates.host_memory, ~on_gpu) if on_gpu.any() else (~candidates.host_fits,)
        row = np.lexsort((candidates.memory, *keys))[0]
        config, gib, host_gib = (
            candidates.table.config(row),
            candidates.memory[row],
            candidates.host_memory[row],
        )
        needs = "is predicted to need"
    flags = []
    if gib > budget.memory_gib:
        flags.append(f"--memory-budget {_rounded_up(gib, card_gib)}")
        yield (
            f"The leanest config, `{config}`, {needs} {format_gib(gib)}: "
            f"{format_gib(gib - budget.memory_gib)} over the budget of {format_gib(budget.memory_gib)}."
            + _host_need(host_gib)
        )
        if not problem.setup.cannot_predict:
            parts = predict_config(problem.setup.job, config, problem.setup.software).memory_gib
            largest = sorted(parts, key=parts.__getitem__, reverse=True)[:LARGEST_PARTS]
            listed = ", ".join(f"{name} {format_gib(parts[name])}" for name in largest)
            yield f"As predicted, most of its memory goes to: {listed}."
    if budget.host_memory_gib and host_gib > budget.host_memory_gib:
        flags.append(f"--host-memory-budget {_rounded_up(host_gib)}")
        yield (
            f"`{config}` {needs} {format_gib(host_gib)} of host memory per node, "
            f"{format_gib(host_gib - budget.host_memory_gib)} over the host budget. "
            "Raise --host-memory-budget."
        )
    if flags and gib <= card_gib:
        yield f"It would fit with {' '.join(flags)}."


def _host_need(gib: float) -> str:
    return f" It needs {format_gib(gib)} of host memory per node." if gib else ""


def _least_host_need(sizing: Sizing) -> str:
    """A remedy may fit only by offloading, which the nodes may have no room for."""
    return _host_need(sizing.candidates.host_memory[sizing.candidates.fits].min())


def _rounded_up(gib: float, most: float = math.inf) -> str:
    """Formats a budget with a little room, since a new budget leads to slightly different configs."""
    return f"{math.ceil(min(1.005 * gib, most) * 1024)}MiB"


def _other_commands(own: Sizing) -> Iterator[str]:
    """Yields a sentence for each change to the command that is predicted to make the job fit."""
    job = own.request.job
    relaxed = {change: replace(own, request=wider) for change, wider in _relaxations(own.request)}
    enough = [change for change, sizing in relaxed.items() if sizing.fits]
    yield from (f"It is predicted to fit {change}.{_least_host_need(relaxed[change])}" for change in enough)
    deep = replace(own, request=replace(own.request, fixed={ACCUMULATION: False} | own.request.fixed))
    if not enough and ACCUMULATION not in own.request.space.fixed and deep.fits:
        yield (
            f"It is predicted to fit with --fix {ACCUMULATION}=false. But adding up more than "
            f"{own.request.max_depth} micro batches in 16 bits loses a part of the gradient."
        )
    if fewest := (sizes := Sizes(own, job.gpu)).fewest():
        yield f"It is predicted to fit on --gpus {fewest}, and on no fewer.{_least_host_need(sizes[fewest])}"
    else:
        yield "No number of these GPUs is predicted to fit, under this budget and search."
        if not enough:
            yield from _with_nothing_held(own)
    with suppress(InputError):
        yield from _larger_gpu(own)
    yield from _shorter_sequence(own)


def _relaxations(request: Request) -> Iterator[tuple[str, Request]]:
    for name, value in request.fixed.items():
        others = {other: kept for other, kept in request.fixed.items() if other != name}
        yield f"without --fix {name}={spell_value(value)}", replace(request, fixed=others)
    if len(request.fixed) > 1:
        yield "without any --fix", replace(request, fixed={})
    if request.checkpoint:
        if resaved := request.checkpoint.resaved():
            change = "once your checkpoint is saved again in a format that reshards (docs/resuming.md)"
            yield change, replace(request, checkpoint=resaved)
        change = "with --new-run, under a config that cannot resume your checkpoint"
        yield change, replace(request, checkpoint=None)
    if request.options.space != "default":
        yield "with --space default", request.with_options(space="default")
    if request.options.target:
        yield "without --target", request.with_options(target=None)


def _with_nothing_held(own: Sizing) -> Iterator[str]:
    request, job, options = own.request, own.request.job, own.request.options
    budget = request.budget.but(memory_gib=job.budget_gib(DEFAULT_BUDGET))
    if options.host_memory_budget:
        budget = budget.but(host_memory_gib=None)
    free = replace(request, fixed={}, budget=budget).with_options(
        space="default", target=None, memory_budget=None
    )
    given = {
        "--fix": request.fixed,
        "--space": options.space != "default",
        "--target": options.target,
        "--memory-budget": options.memory_budget,
        "--host-memory-budget": options.host_memory_budget,
    }
    if any(given.values()) and (fewest := Sizes(replace(own, request=free), job.gpu).fewest()):
        dropped = " and ".join(flag for flag, value in given.items() if value)
        yield f"It is predicted to fit on --gpus {fewest} without {dropped}."


def _larger_gpu(own: Sizing) -> Iterator[str]:
    job = own.request.job
    for gpu in map(load_gpu, _LARGER_GPUS if own.request.software.device == "cuda" else ()):
        capable = (
            gpu.memory_gib > job.gpu.memory_gib + 1 and gpu.compute_capability >= job.gpu.compute_capability
        )
        if capable and (larger := own.but(gpu=gpu)).fits:
            yield f"It is predicted to fit on --gpu-type {gpu.name}.{_least_host_need(larger)}"
            return


def _shorter_sequence(own: Sizing) -> Iterator[str]:
    length, before = own.request.job.seq_length, own.least_gib
    while (length := length // 2) >= LEAST_SEQ_LENGTH:
        shorter = own.but(seq_length=length)
        if shorter.fits:
            yield f"It is predicted to fit at --seq-length {length}, which changes the training run."
        # Each further halving saves half as much as the last.
        if shorter.fits or not 2 * shorter.least_gib - before <= own.request.budget.memory_gib:
            return
        before = shorter.least_gib
