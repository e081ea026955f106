"""`autotune rerun` runs one trial of a study again."""

import sys
import tempfile
from pathlib import Path

import click

from autotune.capture.run import capture
from autotune.capture.script import script_program
from autotune.cluster.packages import Interpreter
from autotune.cluster.selection import select_resources
from autotune.errors import InputError
from autotune.files import read_mapping, write_atomic
from autotune.launch.program import Program, trial_program
from autotune.launch.rank_group import run_ranks
from autotune.records.protocol import REQUEST_FILE, TrialRequest
from autotune.redaction import REDACTED
from autotune.trainers.rank_plan import write_request


@click.command()
@click.argument("trial_folder", type=click.Path(path_type=Path))
def command(trial_folder: Path) -> None:
    """Runs one trial of a study again, alone, and shows its output.

    TRIAL_FOLDER is like STUDY/trials/0003. The new files go into a new folder inside it, and the study does
    not change.
    """
    file = trial_folder / REQUEST_FILE
    if not file.is_file():
        raise InputError(
            f"{trial_folder} has no {REQUEST_FILE}. Give the folder of a trial, like STUDY/trials/0001."
        )
    request = TrialRequest.parse(read_mapping(file), file).but(stay=False)
    job = request.job
    # Every node can reach the original folder, so the new one goes there.
    again = Path(tempfile.mkdtemp(prefix="rerun-", dir=trial_folder)).absolute()
    write_request(again, request)
    write_atomic(again / "gpu.json", job.gpu.model_dump_json())
    resources = select_resources(
        request.software.device,
        job.gpus,
        str(again / "gpu.json"),
        job.gpus_per_node,
        Interpreter(request.python),
    )
    click.echo(f"Running {request.config} for {job}.")
    status = run_ranks(resources, job.gpus, trial_program(request, again, _script(request)), [again])
    click.echo(f"The trial {'failed' if status else 'succeeded'}. Its files are in {again}.")
    sys.exit(status)


def _script(request: TrialRequest) -> Program | None:
    """Captures the user's command again, because a trial does not store its environment."""
    if request.script is None:
        return None
    if any(REDACTED in word for word in request.script.command):
        raise InputError(f"The command had a secret. Write it in place of {REDACTED} in {REQUEST_FILE}.")
    return script_program(
        capture(request.script.command, cwd=request.script.cwd, python=request.python, gpus=request.job.gpus)
    )
