"""`autotune export` writes a study's answer in the form that a trainer takes."""

from pathlib import Path

import click

from autotune.cli.options import choice
from autotune.errors import InputError
from autotune.records.best import BEST_FILE, FRONT_FILE
from autotune.storage.choose import choose
from autotune.trainers.export import export, script_changes, write_export
from autotune.trainers.registry import TRAINERS


@click.command()
@click.argument("study", metavar="BEST.YAML|DIR", type=click.Path(path_type=Path))
@click.option("--to", required=True, type=choice(*TRAINERS), help="A trainer, or `best` for a best.yaml.")
@click.option(
    "--point", metavar="N", help="A point of the front, from 1, or baseline, safer, faster, fp32 or trial-N."
)
@click.option("--memory-budget", metavar="SIZE", help="Take the fastest point that fits, like 60GiB or 75%.")
@click.option("-o", "--out", metavar="FILE|DIR/", help="Write it to this file, or into this folder. [stdout]")
def command(study: Path, to: str, point: str | None, memory_budget: str | None, out: str | None) -> None:
    """Prints a tuned config as a trainer takes it. Runs no trials.

    \b
    Examples:
      autotune export best.yaml --to megatron-lm > megatron-lm.sh
      autotune export DIR --to bridge --memory-budget 60GiB
      autotune export DIR --to best --point 3 --out lean.yaml
    """
    if point is not None and memory_budget is not None:
        raise InputError("Give --point or --memory-budget, not both.")
    study = study.expanduser()
    best, caveats = choose(study, point, memory_budget)
    exported = export(best, to, caveats=caveats)

    if out is None or out == "-":
        click.echo(exported.text, nl=False)
        if names := ", ".join(file.name for file in exported.companions):
            click.echo(f"It needs these files: {names}. Use --out to have them written beside it.", err=True)
    else:
        file = _destination(out, study, TRAINERS[to].filename)
        write_export(file, exported)
        click.echo(f"Wrote {file}", err=True)
    if exported.diff:
        click.echo(f"Changes to your arguments:\n{script_changes(best, exported)}", err=True)
    for warning in exported.warnings:
        click.echo(f"Warning: {warning}", err=True)


def _destination(typed: str, study: Path, usual_name: str) -> Path:
    """A name that ends in a slash is a folder, which is made if it is not there."""
    out = Path(typed).expanduser()
    if typed.endswith("/"):
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {typed}: {error.strerror}.") from None
    file = out / usual_name if out.is_dir() else out
    folder = study if study.is_dir() else study.parent
    if file.resolve() in {path.resolve() for path in (study, folder / BEST_FILE, folder / FRONT_FILE)}:
        raise InputError(f"{file} is the study's own record. Give --out another name.")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {file}: there is no folder {file.parent}.")
    if file.exists() and not file.is_file():
        raise InputError(f"Cannot write {file}: it is not a plain file.")
    return file
