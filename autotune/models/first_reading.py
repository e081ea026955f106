"""The values that earlier releases misread from a Hugging Face config. None of them affects any cost.

A study's folder is named after a digest of its model. These values keep that name, so the study resumes.
Nothing else may use them.
"""

from typing import Any

from autotune.models.config_keys import Json
from autotune.models.model import Model


def first_reading(config: Json, kind: str, model: Model) -> tuple[tuple[str, Any], ...]:
    """Returns the misread values, by their dotted names. `config` must have no nulls."""
    if model.family != "llama":
        return ()
    rope = config | config.get("rope_parameters", {})
    values = {
        "rotary_base": rope.get("rope_theta", 10_000),
        "rotary_percent": rope.get("partial_rotary_factor", 1.0),
        "layernorm_epsilon": config.get("rms_norm_eps", 1e-6),
    }
    if kind == "gpt_oss":
        values["activation_func_clamp_value"] = 7.0
        values |= {"moe.moe_aux_loss_coeff": 0.0, "moe.moe_router_load_balancing_type": "none"}
    if model.mla:
        is_v2 = kind == "deepseek_v2"
        values |= {
            "moe.moe_aux_loss_coeff": config.get("router_aux_loss_coef", 1e-3) if is_v2 else 1e-4,
            "moe.moe_router_load_balancing_type": "seq_aux_loss",
            "moe.moe_router_score_function": "softmax" if is_v2 else "sigmoid",
            "moe.moe_router_enable_expert_bias": not is_v2,
            "moe.moe_router_pre_softmax": True,
            "moe.moe_router_topk_scaling_factor": config.get("routed_scaling_factor"),
        }
    earlier = with_values(model, tuple(values.items()))
    return tuple(
        (name, _field(earlier, name)) for name in values if _field(earlier, name) != _field(model, name)
    )


def with_values(model: Model, values: tuple[tuple[str, Any], ...]) -> Model:
    fields = model.model_dump()
    for name, value in values:
        part, _, field = name.rpartition(".")
        (fields[part] if part else fields)[field] = value
    return Model.parse(fields) if values else model


def _field(model: Model, name: str) -> Any:
    part, _, field = name.rpartition(".")
    return getattr(getattr(model, part) if part else model, field)
