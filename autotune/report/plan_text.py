"""The sentences that `autotune plan` shows both in the terminal and on its page."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from autotune.planning.plan import Forecast, Option
from autotune.predictor.assumptions import gpu_caveats
from autotune.predictor.error_bands import COVERAGE, error_bands
from autotune.redaction import redact_argument
from autotune.report.padding import packing_advice

MUCH_HOST_GIB = 128


def about_the_job(plan: Forecast) -> Iterator[str]:
    job = plan.request.job
    active = f", {job.model.active_parameters:,} of them active" if job.model.moe else ""
    yield (
        f"{job.model.name}: {job.model.parameters:,} parameters{active}, sequence {job.seq_length}, "
        f"{job.precision_name}"
    )
    if job.lora:
        yield f"With {job.lora}, {job.trainable_parameters:,} parameters are trained."
    if job.real_share < 1:
        yield f"{1 - job.real_share:.1%} of the tokens are padding. Speeds and --tokens count only real ones."


def answer(plan: Forecast) -> str:
    """Says which option to take. Without a deadline there is no one answer, and this is empty."""
    if best := plan.cheapest_in_time:
        price = f"{best.cost:,.0f}" if best.cost else f"{best.gpu_hours:,.0f} GPU-hours"
        return (
            f"The cheapest within the deadline: {best.job.gpus:,} x {best.job.gpu_type}, "
            f"{days(best)} days, for {price}."
        )
    if plan.deadline_days and plan.options:
        best = max(plan.options, key=lambda option: option.tokens_per_s)
        soonest = f"{best.job.gpus:,} x {best.job.gpu_type}"
        return f"None meets the deadline. The soonest is {soonest}, in {days(best)} days."
    return ""


def caveats(plan: Forecast) -> Iterator[str]:
    if plan.request.budget.host_memory_gib is None and any(
        o.host_memory_gib > MUCH_HOST_GIB for o in plan.options
    ):
        yield "`host` is the host memory needed per node. If yours have less, give --host-memory-budget."
    if checkpoint := plan.request.checkpoint:
        yield (
            f"These configs are for a new run, and may not resume the checkpoint in {checkpoint.folder}. "
            "`autotune` with the same job flags finds one that does."
        )
    if plan.options:
        yield from packing_advice(plan.options[0].job, plan.options[0].config, plan.request.software)
    if plan.tokens:
        yield "The days count only training steps, so add your own evaluation, checkpoints and restarts."
    yield from _band_lines(plan)
    yield "PREDICTED, not measured. `autotune` with the same job flags measures one of these."


def _band_lines(plan: Forecast) -> Iterator[str]:
    """Yields the error bands. Where they differ between GPU types, each line names its types."""
    jobs = {option.job.gpu_type: option.job for option in plan.options}
    types = defaultdict(list)
    for name, job in jobs.items():
        if bands := error_bands(job):
            types[bands.step_time].append(name)
    for (low, high), names in types.items():
        start = f"For {', '.join(names)}: about" if len(types) > 1 else "About"
        yield (
            f"{start} {COVERAGE:.0%} of published runs took from {low:.2f} to {high:.2f} times "
            "their predicted time."
        )
    yield from dict.fromkeys(caveat for job in jobs.values() for caveat in gpu_caveats(job.gpu))


def days(option: Option) -> str:
    count = option.days or 0
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def tuning_command(plan: Forecast, option: Option) -> str:
    """Returns the command that runs a study for this option."""
    request, job = plan.request, option.job
    options = replace(
        request.options,
        gpus=job.gpus,
        gpu_type=plan.gpu_type_flags.get(job.gpu_type, job.gpu_type),
        backend="auto",
        new_run=bool(request.checkpoint or request.options.new_run),
        command=request.script.command
        if request.script
        else tuple(map(redact_argument, request.options.command)),
    )
    return shlex.join(["autotune", *options.shortest_command_line()])
