"""`autotune plan` predicts how many GPUs of which type a run needs, and its days and cost."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from autotune.cli.options import study_flags
from autotune.errors import InputError, NothingFitsError
from autotune.files import write_atomic
from autotune.options import Options
from autotune.planning.plan import Forecast, Option, make_plan
from autotune.report import plan_text
from autotune.report.wording import printable
from autotune.study.trust import require_formulas
from autotune.units import format_gib

EPILOG = """\b
Examples:
  autotune plan --model llama3-70b --tokens 1T --price 2.50 --deadline 30d
  autotune plan --model esm2-15b --gpu-type a100 --gpu-type h100 --gpus 8 --gpus 64
  autotune plan --tokens 300B -- bash train.sh"""


@click.command(epilog=EPILOG, options_metavar="[OPTIONS] [-- YOUR LAUNCH COMMAND]", no_args_is_help=True)
@click.option(
    "--gpus",
    "sizes",
    type=int,
    multiple=True,
    metavar="N",
    help="A count to plan for. Repeatable. [from the fewest that fit]",
)
@click.option("--gpu-type", "gpu_types", multiple=True, metavar="TYPE", help="A name or a file. Repeatable.")
@click.option("--tokens", metavar="COUNT", help="The run's length, like 1T or 300B.")
@click.option(
    "--price", "prices", multiple=True, metavar="[TYPE=]PRICE", help="The price of a GPU-hour. Repeatable."
)
@click.option("--deadline", metavar="TIME", help="Mark the cheapest choice that ends within it, like 30d.")
@study_flags(job_only=True, also=("space", "target"), without=("gpus", "gpu_type"))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option("--report", metavar="FILE", help="Also write a page that charts cost against days.")
@click.pass_obj
def command(launch: tuple[str, ...], as_json: bool, report: str | None, **flags: Any) -> None:
    """Predicts the fewest GPUs that fit, and each count's best config, days and cost. Needs no GPU."""

    asked = {name: flags.pop(name) for name in ("sizes", "gpu_types", "tokens", "prices", "deadline")}
    page = Path(report).expanduser() if report else None
    if page and not asked["tokens"]:
        raise InputError("--report charts cost against days, so it needs --tokens.")
    if page and (page.is_dir() or not page.parent.is_dir()):
        raise InputError(f"--report {report} must name a file in a folder that exists.")
    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("reading the job", total=1)
        plan = make_plan(
            Options(backend="predict", command=launch, **flags),
            **asked,
            vet=require_formulas,
            on_progress=lambda doing, share: bar.update(task, description=printable(doing), completed=share),
        )
    for note in plan.request.all_warnings:
        click.echo(printable(note), err=True)
    click.echo(json.dumps(plan.document(), indent=2) if as_json else printable("\n".join(_lines(plan))))
    if not plan.options:
        raise NothingFitsError("No config fits on any of these GPUs.")
    if page:
        from autotune.report.plan_page import render_plan

        write_atomic(page, render_plan(plan))
        click.echo(f"Wrote {page}", err=True)


def _lines(plan: Forecast) -> Iterator[str]:
    yield from plan_text.about_the_job(plan)
    for name, fewest in plan.fewest_gpus.items():
        yield f"\n{name}: " + (f"the fewest GPUs that fit are {fewest:,}." if fewest else "no count fits.")
        options = [option for option in plan.options if option.job.gpu_type == name]
        yield from _table([_cells(plan, option) for option in options])
        yield from (f"  Not on {out.gpus:,}: {out.reason}" for out in plan.left_out if out.gpu_type == name)
    yield ""
    if answer := plan_text.answer(plan):
        yield ("* " if plan.cheapest_in_time else "") + answer
    yield from plan_text.caveats(plan)


def _cells(plan: Forecast, option: Option) -> dict[str, str]:
    cells = {
        "GPUs": ("* " if option is plan.cheapest_in_time else "") + f"{option.job.gpus:,}",
        "batch": f"{option.job.global_batch_size:,}",
        "tokens/s": f"{option.tokens_per_s * option.job.real_share:,.0f}",
        "per GPU": f"{option.tokens_per_s_per_gpu * option.job.real_share:,.0f}",
        "MFU": f"{option.job.mfu(option.tokens_per_s_per_gpu):.0%}",
        "scaling": f"{plan.scaling_efficiency(option):.0%}",
        "memory": format_gib(option.peak_memory_gib),
        "host": format_gib(option.host_memory_gib),
    }
    if option.days:
        cells |= {"days": plan_text.days(option), "GPU-hours": f"{option.gpu_hours:,.0f}"}
    if option.cost:
        cells["cost"] = f"{option.cost:,.0f}"
    return cells | {"config": str(option.config)}


def _table(rows: list[dict[str, str]]) -> Iterator[str]:
    if not rows:
        return
    rows = [{title: title for title in rows[0]}, *rows]
    widths = {title: max(len(row[title]) for row in rows) for title in rows[0]} | {"config": 0}
    for row in rows:
        yield "".join(f"  {cell:>{widths[title]}}" for title, cell in row.items())
