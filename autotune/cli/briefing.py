"""What a study says before it starts: what it will try, and roughly what that costs."""

from autotune.report import wording
from autotune.report.terminal import Terminal
from autotune.study.request import StudyRequest
from autotune.study.run import predicted_cost_s
from autotune.study.verdict import predicted_point
from autotune.units import format_gib, format_seconds


def announce(terminal: Terminal, request: StudyRequest) -> None:
    setup, field = request.setup, request.contest.field
    for note in request.question.notes:
        terminal.say(note, "yellow")
    terminal.say(f"Job: {setup.job}", "bold")
    host_gib = setup.budget.host_memory_gib
    host = f", {format_gib(host_gib)} of host memory a node" if host_gib else ""
    terminal.say(f"Budget: {format_gib(setup.budget.memory_gib)} a GPU{host}")
    terminal.say(
        f"Space: {setup.space}, {setup.candidates:,} legal configs, {field.fits.sum():,} predicted to fit"
    )
    if setup.backend == "predict":
        terminal.say("Plan: no trials. Every figure below is PREDICTED.")
        return
    for reason in setup.exclusions:
        if "needs Transformer Engine" in reason:
            terminal.say(f"  Left out: {reason}")
    announce_cost(terminal, request, request.question.machine.slots)


def announce_cost(terminal: Terminal, request: StudyRequest, slots: int = 1) -> None:
    trials = min(request.trials, request.setup.candidates)
    then = ", then repeats of the finalists and checks of the winner" * request.confirm
    terminal.say(f"Plan: up to {trials} short trials, the baseline first{then}.")
    trial_s, confirm_s = predicted_cost_s(request)
    seconds = min((trials * trial_s + confirm_s) / slots, request.time_budget_s or float("inf"))
    gpu_hours = seconds * slots * request.setup.job.gpus / 3600
    cost = "on CPU ranks" if request.setup.backend == "cpu" else f"or {gpu_hours:,.1f} GPU-hours"
    terminal.say(
        f"Cost: roughly {format_seconds(seconds)} {cost} (predicted), less if the search stops early."
    )


def preview(terminal: Terminal, request: StudyRequest) -> None:
    """For `--dry-run`."""
    setup, field = request.setup, request.contest.field
    if setup.backend == "predict":
        terminal.say("\nMeasured on those GPUs instead:")
        announce_cost(terminal, request)
    row = field.fastest(field.fits)
    first = {
        "Baseline": request.contest.baseline(),
        "Predicted best": row is not None and field.table.config(row),
    }
    for name, config in first.items():
        terminal.say(
            f"{name}: {wording.describe(predicted_point(setup, config)) if config else 'none that fits'}"
        )
    terminal.say("Left out:" if setup.exclusions else "Nothing is left out of the space.")
    for reason in setup.exclusions:
        terminal.say(f"  {reason}")
    terminal.say("Dry run: nothing was run or written.")
