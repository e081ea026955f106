"""The two objects of a Bridge recipe that overwrite other settings: its precision, and its overlap.

An override must change the knobs in them and nothing else. Bridge merges a mapping into an object field by
field. But a mapping replaces a preset's name or a null, so that all of the preset's fields would be lost.
"""

import json
from typing import Any

from autotune.job.job import Job
from autotune.records.best import Best
from autotune.trainers.adapter import TORCH_DTYPES
from autotune.trainers.arguments import Arguments
from autotune.trainers.megatron_lm.knob_flags import precision_of

_PRECISION = "megatron.bridge.training.mixed_precision.MixedPrecisionConfig"
_OVERLAP = "megatron.bridge.training.comm_overlap.CommOverlapConfig"
# Where the precision object would copy these fields, in a recipe that has none.
_COPIES = {
    "fp8_param": ("model",),
    "fp4_param": ("model",),
    "reuse_grad_buf_for_mxfp8_param_ag": ("ddp", "optimizer"),
}


def for_recipe(keys: dict[str, Any], best: Best) -> dict[str, Any]:
    """Completes the knobs' keys, so that merging them keeps the rest of both objects."""
    job, given, recipe = best.job, Arguments(best.user_arguments), _recipe(best.job)
    if recipe is None:
        # A plain 16-bit preset has no fields besides ours, so it may be built anew. A quantized one has.
        # Without a `_target_`, Bridge stops where the user has not first turned its name into an object.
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
    """The Python that applies the export, for its header."""
    imports = ["  from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides"]
    merge = '  config = process_config_with_overrides(config, config_filepath="bridge.yaml")'
    if _recipe(job) is not None:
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


def _recipe(job: Job) -> dict[str, Any] | None:
    """None unless the study began from the user's Bridge script or config."""
    # OmegaConf would evaluate a `${…}`.
    text = job.model.details.recipe
    return json.loads(text.replace("${", r"\\${")) if text else None


def _under(section: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for name, value in fields.items()}


def _precision(job: Job, given: Arguments) -> dict[str, Any]:
    """The job's precision. The fp8 format is the user's own, or else the one in Bridge's presets."""
    dtype = {"_target_": TORCH_DTYPES[job.dtype], "_call_": False}
    fields = {job.dtype: True, "fp8": None, "fp4": None, "params_dtype": dtype, "pipeline_dtype": dtype}
    fields["fp16" if job.dtype == "bf16" else "bf16"] = False
    # Another precision's weights do not suit this one. The knobs turn these on again.
    fields |= dict.fromkeys(("fp8_param_gather", "fp4_param_gather", *_COPIES), False)
    if job.recipe == "nvfp4":
        return fields | {"fp4": "e2m1", "fp4_recipe": job.recipe}
    if not job.recipe:
        return fields
    is_own = "--fp8-format" in given and precision_of(given) == job.precision_name
    usual = "e4m3" if job.recipe == "mxfp8" else "hybrid"
    return fields | {"fp8": given.text("--fp8-format") if is_own else usual, "fp8_recipe": job.recipe}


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
    if best.config.virtual_pipeline_model_parallel_size and best.config.overlap_p2p_comm:
        return own | {"model.overlap_p2p_comm": True, "model.batch_p2p_comm": False}
    return own | {"model.overlap_p2p_comm": False}
