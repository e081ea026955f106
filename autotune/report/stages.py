"""Describes each pipeline stage of a config, for the report's picture of the step."""

import re
from typing import Any

from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.knobs.split import SPLIT_KNOBS, model_chunks
from autotune.predictor.prediction import Prediction

_ENDS = {"E": "embedding", "m": "multi-token prediction", "L": "output and loss"}


def layer_names(job: Job) -> list[str]:
    """Names each distinct layer by its blocks, such as "attention + MLP"."""

    def name(block: object) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", " ", type(block).__name__).lower().replace("mlp", "MLP")

    names = [" + ".join(map(name, layer)) for layer in job.model.distinct_layers]
    # Layers may differ only in a setting, such as their attention window.
    return [
        f"{one}, kind {names[: n + 1].count(one)}" if names.count(one) > 1 else one
        for n, one in enumerate(names)
    ]


def stage_rows(job: Job, config: Config, prediction: Prediction) -> list[dict[str, Any]]:
    """A stage has its model chunks, and a chunk lists each layer's kind and the names of any other parts."""
    model, kinds = job.model, iter(job.model.kind_of_layer)
    split = (getattr(config, name) for name in SPLIT_KNOBS)
    chunks = [
        [next(kinds) if letter == "t" else _ENDS[letter] for letter in chunk]
        for chunk in model_chunks(model.num_layers, model.mtp_num_layers, *split)
    ]
    figures = zip(prediction.stage_allocated_gib, prediction.stage_busy_s, strict=True)
    return [
        {
            "chunks": chunks[stage :: config.pipeline_model_parallel_size],
            "memory": round(max(peaks.values()), 5),
            "seconds": round(busy_s, 5),
        }
        for stage, (peaks, busy_s) in enumerate(figures)
    ]
