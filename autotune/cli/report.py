"""`autotune report` writes a study's report again."""

from pathlib import Path

import click

from autotune.storage.study_dir import REPORT_FILE, load_study
from autotune.study.outputs import write_report


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def command(folder: Path) -> None:
    """Writes report.html and trials.csv again from the study in DIR.

    The report is one file that opens offline, wherever it is copied.
    """
    write_report(folder, load_study(folder))
    click.echo(folder / REPORT_FILE)
