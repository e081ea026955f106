"""Published GPU runs, one JSON object a line, read as `autotune predict --from` reads a user's run.

Only a run's settings are read: never its name, its data set or its measurements.
"""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.files import read_text
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.options import Options
from autotune.request import config_to_predict, resolve

Run = dict[str, Any]


class Inputs(NamedTuple):
    job: Job
    config: Config
    software: Software


def read_runs(path: str | Path) -> list[Run]:
    runs = []
    for number, line in enumerate(read_text(Path(path)).split("\n"), start=1):
        if line.strip():
            try:
                runs.append(json.loads(line))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: not JSON ({error}).") from None
            if not isinstance(runs[-1], dict):
                raise InputError(f"{path}, line {number}: a run is a JSON object.")
    return runs


def run_inputs(run: Run) -> Inputs:
    """Reads a run that has `args`. It raises `InputError` wherever the command would refuse it."""
    with tempfile.TemporaryDirectory() as folder:
        request = resolve(run_options(run, Path(folder)))
    return Inputs(request.job, config_to_predict(request), request.software)


def run_options(run: Run, folder: Path, **more: Any) -> Options:
    """The flags that bring the run to autotune. Its command line is written to `folder`."""
    file = folder / "run.txt"
    file.write_text(shlex.join(["python", run.get("script") or "pretrain_gpt.py", *run["args"]]))
    return Options(
        from_file=file,
        gpus=run["num_gpus"],
        gpus_per_node=run.get("gpus_per_node"),
        gpu_type=run.get("gpu_type") or run["gpu"],
        backend="predict",
        **more,
    )
