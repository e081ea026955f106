"""Handles the two objects of a Bridge recipe that overwrite other settings: precision and overlap.

An override must change only the knobs in them. Bridge merges a mapping into an object field by field. But
if the recipe has a preset's name or a null there, the mapping replaces it and the preset's fields are lost.
"""

import json
from typing import Any

from autotune.job.job import Job
from autotune.records.best import Best
from autotune.trainers.bridge.read_fine_tuning import FineTuning
from autotune.trainers.keyed import torch_dtype
from autotune.trainers.values import Values
from autotune.trainers.values.job import precision_of, precision_values

_PRECISION = "megatron.bridge.training.mixed_precision.MixedPrecisionConfig"
_OVERLAP = "megatron.bridge.training.comm_overlap.CommOverlapConfig"
# The sections that the precision object copies each field to. A recipe without one needs them set directly.
_COPIES = {
    "fp8_param": ("model",),
    "fp4_param": ("model",),
    "reuse_grad_buf_for_mxfp8_param_ag": ("ddp", "optimizer"),
}


def for_recipe(keys: dict[str, Any], best: Best, given: Values) -> dict[str, Any]:
    """Completes the knobs' keys, so that merging them keeps the rest of both objects."""
    job, recipe = best.job, _recipe(best.job)
    if recipe is None:
        # A plain 16-bit preset has no fields besides ours, so it may be built anew. A quantized one has.
        # Leaving out `_target_` makes Bridge fail unless the user first turned the name into an object.
        target = {} if job.recipe else {"_target_": _PRECISION}
        return (
            _under("mixed_precision", target | _precision(job, given))
            | {"comm_overlap._target_": _OVERLAP}
            | keys
        )

    own = recipe["mixed_precision"]
    if precision_of(given) != job.precision_name:  # the user asked for another with --precision
        own = own | _precision(job, given)
    if own:
        keys = _under("mixed_precision", {"_target_": _PRECISION} | own) | keys
    else:
        keys = _without_precision_object(keys)
    return keys if recipe["comm_overlap"] else _without_overlap_object(keys, best)


def merge_lines(job: Job) -> list[str]:
    """Returns the Python that applies the export, for the export's header."""
    imports = ["  from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides"]
    merge = '  config = process_config_with_overrides(config, config_filepath="bridge.yaml")'
    if began_from_recipe(job):
        return [*imports, merge]
    return [
        "  from megatron.bridge.training.mixed_precision import get_mixed_precision_config",
        *imports,
        '  config.mixed_precision = get_mixed_precision_config(config.mixed_precision or "bf16_mixed")',
        merge,
        f"Besides the knobs, it sets the sequence length, global batch and precision ({job.precision_name}).",
        "The third line turns a preset's name into an object, so that the merge keeps the preset's fields."
        + (
            " Without it, Bridge stops with \"'dict' object has no attribute 'finalize'\"."
            if job.recipe
            else ""
        ),
    ]


def began_from_recipe(job: Job) -> bool:
    return _recipe(job) is not None


def own_fine_tuning(job: Job) -> FineTuning | None:
    """Returns what the user's recipe has, if the study began from one that fine-tunes."""
    stored = (_recipe(job) or {}).get("fine_tuning")
    return FineTuning.parse(stored) if stored else None


def _recipe(job: Job) -> dict[str, Any] | None:
    """Returns the recipe's stored parts, or None if the study did not begin from a Bridge run."""
    # OmegaConf would evaluate a `${…}`.
    text = job.model.details.recipe
    stored = json.loads(text.replace("${", r"\\${")) if text else {}
    return stored if "mixed_precision" in stored else None  # Otherwise another trainer stored it.


def _under(section: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for name, value in fields.items()}


def _precision(job: Job, given: Values) -> dict[str, Any]:
    """Returns the fields for the job's precision, with the user's own fp8 format if they had one."""
    fields: dict[str, Any] = {"bf16": False, "fp16": False, "fp8": None, "fp4": None}
    fields |= dict.fromkeys(("params_dtype", "pipeline_dtype"), torch_dtype(job.dtype))
    # Another precision's weights do not suit this one. The knobs turn these on again.
    fields |= dict.fromkeys(("fp8_param_gather", "fp4_param_gather", *_COPIES), False)
    fields |= precision_values(job.precision_name)
    if fields["fp8"]:  # Bridge's presets use e4m3 only for mxfp8
        is_own = precision_of(given) == job.precision_name
        fields["fp8"] = given["fp8"] if is_own else "e4m3" if job.recipe == "mxfp8" else "hybrid"
    return fields


def _without_precision_object(keys: dict[str, Any]) -> dict[str, Any]:
    """A new object would overwrite the model's own precision settings with its defaults."""
    copies = {
        f"{section}.{name}": keys[f"mixed_precision.{name}"]
        for name, sections in _COPIES.items()
        for section in sections
        if f"mixed_precision.{name}" in keys
    }
    return {path: value for path, value in keys.items() if not path.startswith("mixed_precision.")} | copies


def _without_overlap_object(keys: dict[str, Any], best: Best) -> dict[str, Any]:
    """A new object would overwrite settings that are no knobs, such as `tp_comm_bootstrap_backend`."""
    own = {path: value for path, value in keys.items() if not path.startswith("comm_overlap.")}
    if "comm_overlap.tp_comm_overlap_cfg" in keys:
        own["model.tp_comm_overlap_cfg"] = None
    if best.config.overlaps_sends:
        return own | {"model.overlap_p2p_comm": True, "model.batch_p2p_comm": False}
    return own | {"model.overlap_p2p_comm": False}
