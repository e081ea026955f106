"""Converts between a stored model and typed values under Megatron's names. Each block converts its own."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InputError
from autotune.models.blocks.registry import BLOCKS
from autotune.models.details import Details
from autotune.models.hybrid import HybridPattern
from autotune.models.settings import Setting, settings_of
from autotune.models.trunk import Trunk

_NOT_IN_MEGATRON: tuple[str, ...] = (
    "family",
    "norm_placement",
    "norm_weights",
    "squared_relu",
    "gate_activation",
)
_NOT_IN_MEGATRON += ("mtp_hybrid_override_pattern",)  # Its hybrid_layer_pattern has those layers too.
_TRUNK = [name for name in Trunk.model_fields if name not in _NOT_IN_MEGATRON]
_DETAILS = ["init_method_std", "rope_scaling_factor", "seq_len_interpolation_factor"]
_DETAILS += ["layernorm_zero_centered_gamma", "no_rope_freq"]
_YARN = [name for name in Details.model_fields if name.startswith("yarn_")]
# The config of latent attention has three of YaRN's settings under names without the prefix.
_LATENT_YARN = {
    name: f"yarn_{name}" for name in ("original_max_position_embeddings", "beta_fast", "beta_slow")
}

MEGATRON_SETTINGS: dict[str, Setting] = {
    **settings_of(Trunk, _TRUNK),
    "position_embedding_type": Setting("word", "learned_absolute"),
    "hidden_dropout": Setting("number", 0.1),
    "mtp_num_layers": Setting("count"),
    "activation_func": Setting("word", "gelu"),
    **{name: setting for block in BLOCKS for name, setting in block.megatron_settings().items()},
    **settings_of(Details, _DETAILS + _YARN),
    **{name: settings_of(Details, _YARN)[field] for name, field in _LATENT_YARN.items()},
}


def to_megatron(trunk: Trunk, details: Details, of_blocks: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: getattr(trunk, name) for name in _TRUNK} | dict(of_blocks)
    activation = trunk.gate_activation if trunk.gated_linear_unit else "gelu"
    values["activation_func"] = "squared_relu" if trunk.squared_relu else activation
    values["mtp_num_layers"] = trunk.mtp_num_layers or None
    values["hybrid_layer_pattern"] = trunk.hybrid and str(trunk.hybrid)
    values |= {name: getattr(details, field) for name, field in _detail_fields(values).items()}
    return {name: values[name] for name in MEGATRON_SETTINGS if name in values}


def from_megatron(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model in its stored form, without the keys that Megatron has no setting for."""
    values = {
        name: setting.default if given.get(name) is None else given[name]
        for name, setting in MEGATRON_SETTINGS.items()
    }
    stored = {name: values[name] for name in _TRUNK if values[name] is not None}
    if values["hybrid_layer_pattern"]:  # It overrides the numbers of layers, and turns on latent attention.
        pattern = HybridPattern.parse(values["hybrid_layer_pattern"])
        stored |= {"hybrid_layer_pattern": pattern.layers, "num_layers": len(pattern.layers)}
        if pattern.depths:
            stored |= {"mtp_hybrid_override_pattern": pattern.prediction, "mtp_num_layers": pattern.depths}
        values["multi_latent_attention"] |= bool({"+", "D"} & set(str(pattern)))
    if values["activation_func"] == "squared_relu":
        stored["squared_relu"] = True
    elif values["gated_linear_unit"]:
        stored["gate_activation"] = values["activation_func"]
    elif values["activation_func"] != "gelu":
        raise InputError(f"The activation {values['activation_func']} is modelled only in a gated MLP.")
    for block in BLOCKS:
        if (fields := block.from_megatron(values)) is not None:
            stored |= {block.section: fields} if block.section else fields
    return stored | {"details": {field: values[name] for name, field in _detail_fields(values).items()}}


def _detail_fields(values: Mapping[str, Any]) -> dict[str, str]:
    """Maps each setting that Megatron reads for this model to its field in `Details`."""
    fields = {name: name for name in _DETAILS}
    if values.get("multi_latent_attention"):
        return fields | _LATENT_YARN
    return fields | {name: name for name in _YARN if values["position_embedding_type"] == "yarn"}
