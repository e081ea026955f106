"""Decides whether two commands are the same study, and the same search within it.

Both depend only on what the user asked for, so that a later release reaches the same answer.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.models.first_reading import with_values
from autotune.records.study import Setup, Trial
from autotune.space.space import Space
from autotune.storage import format1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]


def default_folder(setup: Setup) -> Path:
    """Returns the same folder for the same job and software, so that repeating a command resumes it."""
    job = setup.job
    name = f"{job.model.name.split('/')[-1][:60]}-{job.gpus}x{job.gpu_type[:30]}"
    return Path(f"autotune-{re.sub(r'[^a-z0-9._-]+', '-', name.lower())}-{digest(study_identity(setup))[:6]}")


def study_identity(setup: Setup) -> dict[str, Any]:
    """Returns every setting that changes a measurement, by its dotted name. The GPU's data sheet does not."""
    job = setup.job
    described = job.model_dump(
        exclude={"gpu", "model", "correction"}, exclude_defaults=True
    ) | job.model_dump(include=format1.JOB_FIELDS)
    shape = with_values(job.model, job.model.details.first_read)
    if shape.position_embedding_type == "yarn" and not setup.user_arguments:
        shape = shape.but(position_embedding_type="rope")  # as earlier releases read presets and configs
    model = shape.model_dump(exclude={"name", "details"}, exclude_defaults=True) | shape.model_dump(
        include=format1.MODEL_FIELDS
    )
    nested = {
        "model": model,
        "stack": format1.stack_description(job, setup.software),
        "versions": setup.versions,  # DeepEP's and Transformer Engine's among them
    }
    flat = {f"{part}.{name}": value for part, values in nested.items() for name, value in values.items()}
    if script := setup.script:
        flat |= {"script": Path(script.path).name, "script.source": script.digest}
        flat["script.unmodelled"] = script.unmodelled
    return described | flat | {"backend": setup.backend}


def search_id(
    job: Job, budget: str, space: Space, target: str | None, baseline: Config | None, earlier: Iterable[Trial]
) -> str:
    """`budget` is the text that the user typed. Unlike its size in bytes, that is the same on every node."""
    first_release = digest(format1.search_description(job, budget, space, target, baseline))
    if any(trial.search_id == first_release for trial in earlier):
        return first_release
    written = space.name if space.shipped else [space.knobs, space.others]  # a shipped space may gain knobs
    return digest([budget, written, space.fixed, target, baseline and baseline.changes()])
