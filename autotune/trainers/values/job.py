"""A job's precision and optimizer as Megatron's values, in both directions."""

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.models.quantization import usual_fp8_format
from autotune.trainers.values import Values

# For trials. Megatron starts at 2^32 and skips updates until the scale fits, which would take a whole trial.
INITIAL_LOSS_SCALE = 2**10
PRECISION_KEYS = ("bf16", "fp16", "fp8", "fp8_recipe", "fp4", "fp4_recipe")
# Muon can batch its matrices only with these settings.
BATCHED_MUON: Values = {"muon_tp_mode": "layer_sharded", "muon_split_qkv": False}


def precision_values(precision: str) -> Values:
    """Returns the settings for a precision, which is named as `--precision` takes it."""
    if precision in ("bf16", "fp16"):
        return {precision: True}
    if precision == "nvfp4":
        return {"bf16": True, "fp4": "e2m1", "fp4_recipe": "nvfp4"}
    recipe = "tensorwise" if precision == "fp8" else precision.removeprefix("fp8-")
    return {"bf16": True, "fp8": usual_fp8_format(recipe), "fp8_recipe": recipe}


def precision_of(values: Values) -> str:
    """Returns the run's precision, named as `--precision` takes it."""
    if "fp4" in values and "fp8" in values:
        raise InputError("Megatron refuses --fp4-format together with --fp8-format. Keep one.")
    if "fp4" in values:
        return "nvfp4"
    if "fp8" in values:
        recipe = values.get("fp8_recipe", "delayed").lower()
        return {"tensorwise": "fp8", "mxfp8": "mxfp8"}.get(recipe, f"fp8-{recipe}")
    return "fp16" if values.get("fp16") else "bf16"


def optimizer_values(optimizer: str) -> Values:
    return {"optimizer": optimizer} | (BATCHED_MUON if optimizer == "muon" else {})


def optimizer_of(values: Values) -> str:
    return str(values.get("optimizer", "adam")).lower().removeprefix("dist_")


def has_unbatched_muon(values: Values) -> bool:
    """Says whether the run uses Muon without the settings that batching its matrices needs."""
    return optimizer_of(values) == "muon" and any(values.get(k) != v for k, v in BATCHED_MUON.items())


def learning_rate(job: Job) -> float:
    """Returns a rate for trials, which moves the loss from the first step and needs no warm-up.

    Adam's first updates move every weight by the whole rate, so the safe rate falls with width and depth.
    It is lower under masking, where every predicted position has the same input. But in a large model such
    small updates would round away in the bf16 weights, so the rate has a floor that falls more slowly.
    """
    size = job.model.hidden_size * job.model.num_layers
    rate = min(1e-3, max((0.1 if job.model.masked_lm else 0.25) / size, (1e-6 / size) ** 0.5))
    # Adapters are narrow and start at zero, so they need at least the rate of Bridge's LoRA recipes.
    return max(rate, 1e-4) if job.lora else rate
