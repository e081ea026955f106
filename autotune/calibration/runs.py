"""Reads timed runs from studies, selftest files and Megatron-LM logs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from autotune.errors import InputError
from autotune.files import read_lines, read_text
from autotune.job.gpus import Gpu
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.logs.step_time import steady_step_s
from autotune.options import Options
from autotune.records.stack import StoredSoftware
from autotune.records.study import Trial
from autotune.request import config_to_predict, resolve
from autotune.schema import Record
from autotune.storage.study_dir import MAX_STUDY_BYTES, STUDY_FILE, load_study


@dataclass(frozen=True)
class TimedRun:
    source: str
    job: Job
    config: Config
    software: Software
    step_time_s: float
    besides_gib: float | None = None  # the device's peak memory minus PyTorch's allocated peak


class _Selftest(Record):
    stack: StoredSoftware
    trials: tuple[Trial, ...]


def is_log(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() != ".json"


def read_trials(path: Path) -> list[TimedRun]:
    """Returns the timed runs in a study's folder, its study.json, or a selftest's file."""
    if path.is_dir() or path.name == STUDY_FILE:
        study = load_study(path if path.is_dir() else path.parent)
        if study.setup.script and study.setup.script.unmodelled:
            raise InputError(
                "This study's model has parts that autotune cannot predict, so it cannot calibrate from it."
            )
        trials = [
            trial.but(job=trial.job or study.setup.job) for trial in (*study.projections, *study.trials)
        ]
        runs = _of_trials(str(path), trials, study.setup.software)
    else:
        selftest = _read_selftest(path)
        runs = _of_trials(str(path), selftest.trials, selftest.stack)
    if not runs:
        raise InputError("No trial in it has a measured step time.")
    return runs


def _read_selftest(path: Path) -> _Selftest:
    try:
        document = json.loads(read_text(path, max_bytes=MAX_STUDY_BYTES))
    except (json.JSONDecodeError, RecursionError):
        document = None
    if not (isinstance(document, dict) and "selftest" in document):
        raise InputError(f"It is neither a {STUDY_FILE} nor the file of `autotune selftest`.")
    return _Selftest.parse({key: document.get(key) for key in _Selftest.model_fields}, path)


def _of_trials(source: str, trials: Iterable[Trial], software: Software) -> list[TimedRun]:
    runs = []
    for trial in trials:
        ran = trial.proxy or trial
        result = ran.result
        is_timed = trial.role != "check" and result.evidence == "measured" and result.ok
        if is_timed and trial.job and result.step_time_s:
            device, allocated = result.peak_memory_gib, result.peak_allocated_gib
            besides_gib = device - allocated if device and allocated else None
            runs.append(TimedRun(source, trial.job, ran.config, software, result.step_time_s, besides_gib))
    return runs


def read_log(path: Path, gpu_type: str, gpus_per_node: int | None) -> TimedRun:
    options = Options(from_file=path, gpu_type=gpu_type, gpus_per_node=gpus_per_node, backend="predict")
    request = resolve(options)
    step_s = steady_step_s(read_lines(path), request.job.global_batch_size)
    config = config_to_predict(request)
    return TimedRun(str(path), request.job, config, request.software, step_s)


def on_gpu(runs: Iterable[TimedRun], gpu: Gpu) -> list[TimedRun]:
    """Pools repeats of each run, and gives them this GPU type's figures. Refuses a run from another GPU."""
    same = defaultdict(list)
    for run in runs:
        own = run.job.gpu
        same_chip = (own.bf16_tflops, own.compute_capability) == (gpu.bf16_tflops, gpu.compute_capability)
        if not (same_chip and math.isclose(own.memory_gib, gpu.memory_gib, rel_tol=0.1)):
            raise InputError(
                f"{run.source} was measured on {own.name}, not on {gpu.name}. Calibrate each type separately."
            )
        job = run.job.but(gpu=gpu, gpu_type=gpu.name, model=run.job.model.but(name="model"))
        same[job, run.config, run.software].append(run)

    def pooled(job: Job, group: list[TimedRun]) -> TimedRun:
        besides = [run.besides_gib for run in group if run.besides_gib is not None]
        seconds = median(run.step_time_s for run in group)
        return replace(group[0], job=job, step_time_s=seconds, besides_gib=max(besides, default=None))

    return [pooled(job, group) for (job, _, _), group in same.items()]
