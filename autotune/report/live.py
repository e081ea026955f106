"""Finds the trials that are running now, from the files that their ranks write."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autotune.knobs.config import Config
from autotune.launch.trial_dir import read_record
from autotune.records.protocol import REQUEST_FILE, Progress, TrialRequest
from autotune.records.study import Study
from autotune.storage.lock import held_since
from autotune.trials.files import progress_path


class RunningTrial(NamedTuple):
    number: int
    config: Config  # Under --measure-on, this is the proxy's config.
    started: float
    progress: str

    def __str__(self) -> str:
        return f"Trial {self.number}: {self.config} ({self.progress})"


def running_trials(study: Study, folder: Path) -> list[RunningTrial]:
    since, found = held_since(folder), []
    if since is None:
        return []
    finished = {trial.number for trial in study.trials}
    for path in sorted((folder / study.setup.trial_folder(0)).parent.glob(f"[0-9]*/{REQUEST_FILE}")):
        with suppress(OSError, ValueError):
            number, started = int(path.parent.name), path.stat().st_mtime
            # An unfinished trial that is older than this driver was killed.
            if number not in finished and started >= since and (request := read_record(TrialRequest, path)):
                found.append(RunningTrial(number, request.config, started, _progress(request, path.parent)))
    return found


def _progress(request: TrialRequest, folder: Path) -> str:
    progress = read_record(Progress, progress_path(folder, 0))
    if progress is None:
        return "starting"
    if progress.phase not in ("warmup", "timed"):
        return _PHASES[progress.phase]
    return f"step {progress.steps_done + 1} of {len(request.warmup_steps) + len(request.timed_steps)}"


_PHASES = {
    "start": "starting",
    "build": "building the model",
    "index": "indexing the data",
    "memory": "measuring memory",
    "profile": "profiling",
    "rehearse": "rehearsing an evaluation and a checkpoint",
    "done": "finishing",
}
