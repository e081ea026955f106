"""`autotune dashboard` serves a study's report while the study runs."""

import time
from contextlib import suppress
from pathlib import Path

import click

from autotune.report.access import new_token
from autotune.report.dashboard import OPTUNA_PATH, dashboard_server
from autotune.storage.lock import held_since
from autotune.storage.study_dir import STUDY_FILE

POLL_S = 0.2


@click.command(epilog="From your laptop: ssh -L 8080:localhost:8080 THE-NODE, then open the printed address.")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 picks a free port. [8080]")
def command(folder: Path, port: int) -> None:
    """Serves the live report of the study in DIR on loopback, with a link to optuna-dashboard."""
    _wait_for_study(folder)
    token = new_token()
    with dashboard_server(folder, port, token) as server, suppress(KeyboardInterrupt):
        address = f"http://127.0.0.1:{server.server_port}"
        click.echo(f"Serving {address}/?token={token} until Ctrl-C.")
        click.echo(f"optuna-dashboard is at {address}{OPTUNA_PATH}?token={token}")
        server.serve_forever()


def _wait_for_study(folder: Path) -> None:
    """A study that was started at the same time makes its folder only once it has planned its trials."""
    is_expected = not folder.exists() and folder.absolute().parent.is_dir()
    if is_expected or (held_since(folder) and not (folder / STUDY_FILE).exists()):
        click.echo(f"Waiting for a study to begin in {folder}. Ctrl-C stops.")
        while not (folder / STUDY_FILE).exists():
            time.sleep(POLL_S)
