"""`autotune calibrate` writes a GPU-type file that describes the user's own cluster."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from autotune.calibration.fit import LEAST_LEARNED, Calibration, calibrate
from autotune.calibration.runs import TimedRun, is_log, on_gpu, read_log, read_trials
from autotune.errors import InputError
from autotune.files import dump_yaml, write_atomic
from autotune.job.gpus import Gpu, load_gpu
from autotune.job.loading import check_gpu_count
from autotune.predictor.rates import RATES
from autotune.report.wording import printable
from autotune.trainers.draft import comment
from autotune.units import format_count, format_gib, format_seconds

MOST_RUNS, RUNS_SHOWN = 500, 20
POOR_FIT = 0.15
EPILOG = """\b
Example:
  autotune calibrate my-study logs/*.log --gpu-type h100 --out cluster.yaml
  autotune plan --model llama3-70b --gpu-type cluster.yaml"""


@click.command(epilog=EPILOG, no_args_is_help=True)
@click.argument("sources", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="STUDY|LOG...")
@click.option("--gpu-type", metavar="TYPE", help="The GPUs that the runs used. [as in the studies]")
@click.option(
    "--gpus-per-node", type=int, metavar="N", help="For logs, which do not record it. [the GPU type's usual]"
)
@click.option(
    "--out", type=click.Path(path_type=Path), default="cluster.yaml", metavar="FILE", show_default=True
)
def command(sources: tuple[Path, ...], gpu_type: str | None, gpus_per_node: int | None, out: Path) -> None:
    """Fits your cluster's rates to its studies, selftest files and Megatron-LM logs. Needs no GPU.

    It writes a file that --gpu-type takes. With few runs, the rates stay close to those of --gpu-type.
    """
    named, out = load_gpu(gpu_type) if gpu_type else None, out.expanduser()
    if gpus_per_node is not None:
        check_gpu_count(gpus_per_node, "--gpus-per-node")
    _check_out(out)
    runs = _read([path.expanduser() for path in sources], gpu_type, gpus_per_node)
    gpu = named or runs[0].job.gpu
    runs = on_gpu(runs, gpu.but(gpus_per_node=gpus_per_node or gpu.gpus_per_node))
    if len(runs) > MOST_RUNS:
        raise InputError(f"These are {len(runs):,} distinct runs, and the limit is {MOST_RUNS}. Pass fewer.")
    fit = calibrate(runs, runs[0].job.gpu)
    write_atomic(out, _gpu_file(gpu, fit))
    click.echo(
        printable("\n".join([*_run_lines(runs, fit), "", *_rate_lines(gpu, fit), "", *_error_lines(fit)]))
    )
    click.echo(printable(f"Wrote {out}. Use it with --gpu-type {out}."))


def _check_out(out: Path) -> None:
    if out.exists():
        try:
            load_gpu(str(out.absolute()))
        except InputError:
            raise InputError(f"{out} exists, and is not a GPU-type file. Choose another --out.") from None


def _read(sources: Sequence[Path], gpu_type: str | None, gpus_per_node: int | None) -> list[TimedRun]:
    """Reads the runs. A log that cannot be used is named and left out, since most folders have some."""
    for path in sources:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if is_log(path) and not gpu_type:
            raise InputError(f"{path} does not say which GPUs it ran on. Name them, like --gpu-type h100.")
    runs: list[TimedRun] = []
    for path in sources:
        try:
            runs += [read_log(path, str(gpu_type), gpus_per_node)] if is_log(path) else read_trials(path)
        except InputError as error:
            click.echo(printable(f"Left out {path}: {str(error).removeprefix(f'{path}: ')}"), err=True)
    if not runs:
        raise InputError("None of these has a run to calibrate on.")
    return runs


def _run_lines(runs: Sequence[TimedRun], fit: Calibration) -> Iterator[str]:
    yield f"{'measured':>10}{'before':>9}{'after':>9}{'GPUs':>7}  run"
    worst = sorted(range(len(runs)), key=lambda number: -abs(fit.after[number]))[:RUNS_SHOWN]
    for number in sorted(worst):
        run, errors = runs[number], f"{fit.before[number]:>+9.1%}{fit.after[number]:>+9.1%}"
        yield f"{format_seconds(run.step_time_s):>10}{errors}{run.job.gpus:>7,}  {run.source}: {run.config}"
    if len(runs) > RUNS_SHOWN:
        yield f"and {len(runs) - RUNS_SHOWN} runs that fit better."


def _rate_lines(gpu: Gpu, fit: Calibration) -> Iterator[str]:
    yield f"Rates, as a share of {gpu.name}'s:"
    for rate, factor, learned in zip(RATES, fit.rates.factors, fit.rates.learned, strict=True):
        note = "  (these runs barely test it)" if learned < LEAST_LEARNED else ""
        yield f"  {rate.name:<34}{1 / factor:>6.0%}{note}"
    if (more_gib := fit.gpu.extra_memory_gib - gpu.extra_memory_gib) > 0:
        yield f"Each GPU holds {format_gib(more_gib)} more outside its tensors."


def _error_lines(fit: Calibration) -> Iterator[str]:
    count, after = len(fit.before), abs(fit.after).mean()
    yield (
        f"Mean error in step time over {format_count(count, 'run', 'runs')}: "
        f"{abs(fit.before).mean():.1%} before, {after:.1%} after."
    )
    if fit.left_out is not None:
        yield f"With each run left out of its own fit: {abs(fit.left_out).mean():.1%}."
    if after > POOR_FIT:
        yield "No plausible rates explain these runs. Check --gpu-type and --gpus-per-node."


def _gpu_file(start: Gpu, fit: Calibration) -> str:
    """Returns the file's text. It states `multicast`, which would otherwise follow from the fitted speed."""
    source = f"{start.name}, calibrated. {' '.join(_error_lines(fit))}"
    figures = fit.gpu.but(multicast=start.has_multicast, source=source).model_dump(exclude={"name"})
    rounded = {name: float(f"{v:.5g}") if isinstance(v, float) else v for name, v in figures.items()}
    return comment(["Written by `autotune calibrate`, for --gpu-type.", *_error_lines(fit)]) + dump_yaml(
        {"format": 1} | rounded
    )
