"""Writes trials.csv, which has a row for each trial."""

import csv
import io
from typing import Any

from autotune.knobs.config import KNOBS
from autotune.knobs.knob import spell_value
from autotune.records.study import Study
from autotune.report.wording import has_mfu, outcome, printable

_FIGURES = (
    "evidence",
    "backend",
    "device",
    "tokens_per_s_per_gpu",
    "step_time_s",
    "peak_memory_gib",
    "peak_allocated_gib",
    "host_memory_gib",
    "noise",
    "extrapolated",
    "updates_applied",
)
_PREDICTED = ("tokens_per_s_per_gpu", "peak_memory_gib")


def trials_csv(study: Study) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    predicted = [f"predicted_{name}" for name in _PREDICTED]
    last = ["wall_s", "error", "folder", "mfu"]
    writer.writerow(["number", "model", "role", "outcome", *_FIGURES, *predicted, *KNOBS, *last])
    for trial in study.trials:
        # A check trains another batch without dropout, so its speed and memory are not the job's.
        result = trial.result
        hidden = _FIGURES[3:-1] if trial.role == "check" else ()
        cells = [trial.number, study.setup.job.model.name, trial.role, outcome(result, study.setup.budget)]
        cells += [None if name in hidden else getattr(result, name) for name in _FIGURES]
        cells += [None if study.setup.cannot_predict else getattr(trial.predicted, n) for n in _PREDICTED]
        cells += [None if value is None else spell_value(value) for value in vars(trial.config).values()]
        cells += [trial.wall_s, result.failure and result.failure.message, trial.folder]
        cells.append(study.setup.job.mfu(result.speed) if has_mfu(study, result) and not hidden else None)
        writer.writerow(map(_cell, cells))
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return spell_value(value)
    if isinstance(value, float):
        return f"{value:.7g}"
    if not isinstance(value, str):
        return value
    text = " ".join(printable(value).split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text  # Excel would run it as a formula.
