"""Describes what a study says before it starts: what it will try, and roughly what that costs."""

import shlex

from autotune.records.best import Best
from autotune.records.result import Point, Result
from autotune.report import wording
from autotune.report.terminal import Terminal
from autotune.search.problem import SearchProblem
from autotune.study.checkpoint import checkpoint_gib, checkpoint_s, load_warning, why_no_checkpoint
from autotune.study.cost import (
    STARTUP_S,
    learned_startup_s,
    likely_winner,
    predicted_cost_s,
    predicted_resume_s,
)
from autotune.study.recommendation import predicted_point
from autotune.study.traced_search import MOST_TRACES
from autotune.trainers.resume_notes import harm_warnings, holding_notes
from autotune.units import format_gib, format_seconds

NO_FIGURES = Result(evidence="predicted", backend="predict")


def announce(terminal: Terminal, problem: SearchProblem) -> None:
    setup, candidates = problem.setup, problem.candidates
    for note in (*problem.request.notes(), *problem.request.baseline_notes()):
        terminal.say(note, "yellow")
    terminal.say(f"Job: {setup.job}", "bold")
    if setup.script:
        terminal.say(f"Script: {setup.script.path}, captured from `{shlex.join(setup.script.command)[:100]}`")
    for note in setup.log_notes if setup.runs_trials else ():  # They are also printed with the answer.
        terminal.say(note, "yellow")
    host_gib = setup.budget.host_memory_gib
    host = f", and {format_gib(host_gib)} of host memory per node" if host_gib else ""
    terminal.say(f"Budget: {format_gib(setup.budget.memory_gib)} per GPU{host}")
    if setup.runs_trials:  # A predicted study says the same at once, with its answer.
        announce_holding(terminal, problem)
    weighed = len(candidates.table)
    pruned = f", pruned to {weighed:,} candidates" if weighed < setup.candidates else ""
    fitting = "" if setup.cannot_predict else f", {candidates.fits.sum():,} predicted to fit"
    terminal.say(f"Space: {setup.space}, {setup.candidates:,} legal configs{pruned}{fitting}")
    if setup.evidence == "traced":
        terminal.say(f"Plan: trace your config. If it does not fit, trace up to {MOST_TRACES - 1} others.")
        return
    if not setup.runs_trials:
        terminal.say("Plan: no trials. Every figure below is PREDICTED.")
        return
    if setup.projects:
        terminal.say(
            f"Trials run proxies on {setup.measure_on} of the job's {setup.job.gpus:,} GPUs. Every figure is "
            f"PROJECTED to the whole job, at {setup.job.gpus_per_node} GPUs per node (--gpus-per-node)."
        )
    elif projected := problem.projected:
        terminal.say(f"This confirms the best of {len(projected)} projected configs at full size.")
    terminal.say(f"Trials run in: {problem.request.resources.stack_line}")
    for reason in setup.exclusions:
        if "needs Transformer Engine" in reason:
            terminal.say(f"  Left out: {reason}")
    announce_cost(terminal, problem, problem.request.resources.slots)


def announce_holding(terminal: Terminal, problem: SearchProblem) -> None:
    for note in holding_notes(problem.setup):
        terminal.say(note, "yellow")
    if problem.request.fixed and (users := problem.request.runnable_config(**problem.request.fixed)[0]):
        for warning in harm_warnings(Best.of(problem.setup, Point(config=users, result=NO_FIGURES))):
            terminal.say(f"With your --fix: {warning}", "bold red")


def announce_cost(terminal: Terminal, problem: SearchProblem, slots: int = 1) -> None:
    startup_s = learned_startup_s(problem)
    trials = min(problem.trial_limit, problem.setup.candidates)
    checks = "" if problem.setup.measure_on else " and checks of the winner"
    then = f", then repeats of the finalists{checks}" if problem.request.options.confirm else ""
    terminal.say(f"Plan: up to {trials} short trials, the baseline first{then}.")
    if problem.setup.cannot_predict:
        terminal.say("Cost: unknown, since the step time cannot be predicted. --time-budget limits it.")
        return
    trial_s, confirm_s = predicted_cost_s(problem)
    seconds = min(
        (trials * trial_s + confirm_s) / slots, problem.request.options.seconds("time_budget") or float("inf")
    )
    gpu_hours = seconds * slots * problem.setup.trial_gpus / 3600
    cost = "on CPU ranks" if problem.setup.backend == "cpu" else f"or {gpu_hours:,.1f} GPU-hours"
    terminal.say(
        f"Cost: roughly {format_seconds(seconds)} {cost} (predicted), less if the search stops early."
    )
    launch = f"{format_seconds(startup_s or STARTUP_S[problem.setup.software.device])} per launch"
    terminal.say(f"  That assumes {launch}, {'as measured here' if startup_s else 'which is a guess'}.")
    if problem.request.options.confirm and not problem.setup.measure_on:
        announce_checkpoint(terminal, problem)


def announce_checkpoint(terminal: Terminal, problem: SearchProblem) -> None:
    setup, config = problem.setup, likely_winner(problem)
    size = format_gib(checkpoint_gib(setup.job))
    if why_not := why_no_checkpoint(setup, config):
        terminal.say(f"  The checkpoint of {size} will not be tried. {why_not}")
    else:
        terminal.say(
            f"  It includes about {format_seconds(checkpoint_s(setup.job))} to write and read a checkpoint "
            f"of {size} in the study's folder. --no-checkpoint skips only that."
        )
    if resume_s := predicted_resume_s(setup, config, learned_startup_s(problem)):
        terminal.say(
            f"  It includes about {format_seconds(resume_s)} to save under your config and resume under the "
            "winner, in the study's folder. --no-checkpoint skips that too."
        )
    if warning := load_warning(setup, config):
        terminal.say(warning, "yellow")


def preview(terminal: Terminal, problem: SearchProblem, ran_setup: bool) -> None:
    """Shows the rest of the plan, for `--dry-run`."""
    setup, candidates = problem.setup, problem.candidates
    if not setup.runs_trials:
        announce_holding(terminal, problem)
        proxies = ", with proxies of the job," if setup.measure_on else ""
        terminal.say(f"\nTo measure it on {setup.trial_gpus:,} GPUs{proxies} would take this:")
        announce_cost(terminal, problem)
    row = candidates.fastest(candidates.fits)
    first = {
        "Baseline": problem.baseline(),
        "Predicted best": row is not None and candidates.table.config(row),
    }
    if setup.cannot_predict:
        terminal.say(f"Baseline: {problem.baseline()}")
    for name, config in () if setup.cannot_predict else first.items():
        terminal.say(
            f"{name}: {wording.describe(predicted_point(setup, config)) if config else 'none that fits'}"
        )
    terminal.say("Left out:" if setup.exclusions else "Nothing is left out of the space.")
    for reason in setup.exclusions:
        terminal.say(f"  {reason}")
    exception = ", except by --run-setup" if ran_setup else ""
    terminal.say(f"Dry run: nothing was run or written{exception}.")
