"""Prints the result of `autotune predict --trace`."""

import json
from typing import Any

import click

from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config
from autotune.search.request import Request
from autotune.study.traced import TracedExecutor
from autotune.study.trial_spec import TrialSpec
from autotune.units import format_gib


def show_trace(request: Request, config: Config, document: dict[str, Any] | None) -> None:
    """`document` is the prediction's JSON, if that was asked for. The trace replaces its memory figures."""
    job, budget = request.job, request.budget
    trace = TracedExecutor(request).evaluate(0, TrialSpec(config, "search"))
    prediction = predict_config(job, config, request.software)
    allocated = max(trace.traced_stages.values())
    overhead, headroom = trace.memory - allocated, budget.memory_gib - trace.memory
    for note in trace.notes:
        click.echo(note, err=True)
    if document is not None:
        figures = {
            "evidence": trace.evidence,
            "peak_allocated_gib": allocated,
            "peak_memory_gib": trace.memory,
            "traced_stage_allocated_gib": trace.traced_stages,
            "traced_offloaded_gib": trace.offloaded_gib,
            "predicted_peak_allocated_gib": prediction.peak_allocated_gib,
            "headroom_gib": headroom,
            "fits": headroom >= 0,
        }
        click.echo(json.dumps(document | figures, indent=2))
        return
    click.echo(f"Job     {job}\nConfig  {config}, data-parallel size {config.data_parallel_size(job):,}\n")
    click.secho(f"Traced peak memory: {format_gib(allocated)} allocated per GPU", bold=True)
    for stage, gib in trace.traced_stages.items():
        click.echo(f"  stage {stage:<4}{format_gib(gib):>12}")
    if trace.offloaded_gib:
        click.echo(f"Offloaded to host memory: {format_gib(trace.offloaded_gib)} per GPU")
    click.echo(f"The formulas predict {format_gib(prediction.peak_allocated_gib)}.")
    click.echo(f"The allocator, CUDA and NCCL are predicted to add {format_gib(overhead)}.\n")
    limit = f"the budget of {format_gib(budget.memory_gib)}"
    if headroom < 0:
        click.secho(f"Does not fit: {format_gib(-headroom)} over {limit}.", fg="red", bold=True)
    else:
        click.secho(f"Fits, with {format_gib(headroom)} of headroom under {limit}.", fg="green", bold=True)
