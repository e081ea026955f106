"""`autotune predict` says whether one config fits, and how fast it runs."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import click

from autotune.cli.options import GroupedCommand, study_flags
from autotune.knobs.config import Config
from autotune.options import Options
from autotune.predictor.assumptions import assumptions, likely_range
from autotune.predictor.predict import predict_config
from autotune.predictor.prediction import Prediction
from autotune.report.padding import packing_advice, real_speed
from autotune.report.prediction import died_under, headroom_gib, prediction_document
from autotune.request import config_to_predict, resolve
from autotune.search.request import Request
from autotune.space.rules import refused_now
from autotune.units import format_gib, format_seconds

BAR_WIDTH = 30
SMALLEST_SHARE = 0.005  # Smaller parts are added up and shown as one.


@click.command(cls=GroupedCommand, options_metavar="[OPTIONS] [-- YOUR LAUNCH COMMAND]")
@study_flags(job_only=True, also=("baseline",))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option("--trace", is_flag=True, help="Take memory from the real code, run on meta tensors.")
@click.pass_obj
def command(launch: tuple[str, ...], as_json: bool, trace: bool, **job_flags: Any) -> None:
    """Predicts the memory and step time of one config. Needs no GPU.

    Knobs that --fix, --baseline and --from leave open take Megatron-LM's defaults, with micro batch 1 and the
    distributed optimizer. The exit status is 0 whether or not the config fits.
    """
    request = resolve(Options(backend="predict", command=launch, **job_flags))
    if request.cannot_predict:
        from autotune.study.trust import check_formulas

        request = check_formulas(request)
    config = config_to_predict(request)
    for note in (*request.notes(**request.fixed), *refused_now(request.job, request.software, config)):
        click.echo(note, err=True)
    if trace or request.cannot_predict:
        _show_trace(request, config, as_json)
    elif as_json:
        click.echo(json.dumps(prediction_document(request, config), indent=2))
    else:
        click.echo("\n".join(_lines(request, config, predict_config(request.job, config, request.software))))


def _lines(request: Request, config: Config, prediction: Prediction) -> Iterator[str]:
    job, stages = request.job, prediction.stage_allocated_gib
    active = f", {job.model.active_parameters:,} of them active" if job.model.moe else ""
    more = (
        f", and {job.model.mtp_parameters:,} for multi-token prediction" if job.model.mtp_num_layers else ""
    )
    trained = f", and {job.trainable_parameters:,} trainable ones in the adapters" if job.lora else ""
    yield f"Job     {job}, {job.model.parameters:,} parameters{active}{more}{trained}"
    yield f"Config  {config.label(Config())}, data-parallel size {config.data_parallel_size(job):,}"
    yield ""
    place = f"stage {prediction.peak_stage}'s" if len(stages) > 1 else "the"
    phase = prediction.peak_phase + ("" if prediction.peak_phase.endswith("step") else " pass")
    yield _bold(
        f"Predicted peak memory: {format_gib(prediction.peak_memory_gib)} per GPU, in {place} {phase}"
    )
    yield from _bars(prediction.memory_gib, format_gib)
    yield ""
    yield f"  {'Most allocated in':<18}" + "".join(f"{phase:>16}" for phase in stages[0])
    for number in range(len(stages)) if len(stages) <= 8 else (0, 1, len(stages) - 2, len(stages) - 1):
        peaks = "".join(f"{format_gib(peak):>16}" for peak in stages[number].values())
        yield f"  {f'stage {number}':<18}{peaks}"
    yield ""
    yield _bold(
        f"Predicted step time: {format_seconds(prediction.step_time_s)}, "
        f"{prediction.tokens_per_s_per_gpu:,.0f} tokens/s/GPU, MFU "
        f"{job.mfu(prediction.tokens_per_s_per_gpu):.0%}"
    )
    if real := real_speed(job, prediction.tokens_per_s_per_gpu):
        yield _bold(real)
    yield from _bars(prediction.time_s, format_seconds)
    yield ""
    yield from likely_range(job, prediction.result())
    yield from assumptions(job, config)
    yield from packing_advice(job, config, request.software)
    yield from request.log.sentences() if request.log else ()
    headroom = headroom_gib(request, prediction.peak_memory_gib)
    host_over = prediction.host_memory_gib - (request.budget.host_memory_gib or math.inf)
    yield _verdict(request, config, headroom, host_over)
    yield f"It needs about {format_gib(prediction.host_memory_gib)} of host memory per node."
    if died_under(request, config):
        yield "To find the smallest change that fits, run `autotune --backend predict` with the same flags."
    elif headroom < 0 or host_over > 0:
        yield "To search for a config that fits, run `autotune --backend predict` with the same job flags."


def _show_trace(request: Request, config: Config, as_json: bool) -> None:
    from autotune.study.one_config import trace_config, traced_document

    job, trace = request.job, trace_config(request, config)
    allocated = max(trace.traced_stages.values())
    for note in trace.notes:
        click.echo(note, err=True)
    if as_json:
        click.echo(json.dumps(traced_document(request, config, trace), indent=2))
        return
    click.echo(f"Job     {job}")
    click.echo(f"Config  {config.label(Config())}, data-parallel size {config.data_parallel_size(job):,}\n")
    click.secho(f"Traced peak memory: {format_gib(allocated)} allocated per GPU", bold=True)
    for stage, gib in trace.traced_stages.items():
        click.echo(f"  stage {stage:<4}{format_gib(gib):>12}")
    if trace.offloaded_gib:
        click.echo(f"Offloaded to host memory: {format_gib(trace.offloaded_gib)} per GPU")
    if request.cannot_predict:
        click.echo("The step time cannot be predicted. A study on GPUs measures it.")
    else:
        predicted = predict_config(job, config, request.software).peak_allocated_gib
        click.echo(f"The formulas predict {format_gib(predicted)}.")
    click.echo(f"The allocator, CUDA and NCCL are predicted to add {format_gib(trace.memory - allocated)}.\n")
    click.echo(_verdict(request, config, headroom_gib(request, trace.memory)))


def _verdict(request: Request, config: Config, headroom: float, host_over: float = 0.0) -> str:
    if died_under(request, config):
        return _bold("Does not fit: its log ends in an out-of-memory error.", "red")
    budget, card = request.budget, request.job.gpu.memory_gib
    limit = f"the budget of {format_gib(budget.memory_gib)} (the GPU has {format_gib(card)})"
    if headroom < 0:
        return _bold(f"Does not fit: {format_gib(-headroom)} over {limit}.", "red")
    if host_over > 0:
        return _bold(f"Does not fit: {format_gib(host_over)} over the host memory budget.", "red")
    return _bold(f"Fits, with {format_gib(headroom)} of headroom under {limit}.", "green")


def _bars(parts: dict[str, float], spell: Callable[[float], str]) -> Iterator[str]:
    whole = sum(parts.values())
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    shown = [part for part in ranked if part[1] >= SMALLEST_SHARE * whole]
    rest = ranked[len(shown) :]
    shown += rest if len(rest) < 2 else [("the rest", sum(amount for _, amount in rest))]
    for label, amount in shown:
        bar = "#" * round(BAR_WIDTH * amount / ranked[0][1])
        yield f"  {label:<28}{spell(amount):>12}{amount / whole:>6.0%}  {bar}".rstrip()


def _bold(text: str, colour: str | None = None) -> str:
    return click.style(text, fg=colour, bold=True)
