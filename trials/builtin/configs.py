"""Builds Megatron-Core's three config objects from the driver's settings."""

import dataclasses
from importlib.metadata import version
from typing import Any, NamedTuple

import megatron.core.optimizer
import torch
from megatron.core import package_info
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.extensions import transformer_engine
from megatron.core.fusions import fused_bias_geglu
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from ..errors import SetupError
from ..readback import DTYPES

_ACTIVATIONS = {
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "squared_relu": squared_relu,
    "quick_gelu": getattr(fused_bias_geglu, "quick_gelu", None),  # from megatron-core 0.15 on
}
# A release that lacks one of these would build another model without a word.
_NEWER_MODEL_FIELDS = (
    *("attention_output_gate", "experimental_attention_variant", "dsa_kernel_backend", "moe_latent_size"),
    *("mtp_use_repeated_layer", "no_rope_freq"),
)


class MegatronConfigs(NamedTuple):
    transformer: TransformerConfig
    ddp: DistributedDataParallelConfig
    optimizer: OptimizerConfig


def megatron_configs(settings: dict[str, Any]) -> MegatronConfigs:
    """Takes the settings that `autotune.trainers.builtin.settings` makes."""

    def build(holder: Any, fields: dict[str, Any]) -> Any:
        # An older Megatron may lack a knob. That matters only if the knob is in use, and then it raises.
        wanted = field_names(holder) | set(settings["knobs_in_use"])
        return holder(**{name: _decoded(name, value) for name, value in fields.items() if name in wanted})

    if settings["optimizer"]["optimizer"] == "muon":
        _check_muon()
    latent = settings["model"].get("multi_latent_attention")
    holder = MLATransformerConfig if latent else TransformerConfig
    # Only latent attention reads a rope_type.
    in_use = {*settings.get("model_fields_in_use", ()), *filter(settings["model"].get, _NEWER_MODEL_FIELDS)}
    if lacking := in_use - field_names(holder) - {"rope_type"}:
        raise SetupError(
            f"Your run sets {', '.join(sorted(lacking))}, which the transformer's config in megatron-core "
            f"{version('megatron-core')} does not have."
        )
    transformer = build(holder, settings["model"] | settings["transformer"])
    if settings["model"]["position_embedding_type"] == "yarn" and not latent:
        _set_yarn(transformer, settings["model"])
    return MegatronConfigs(
        transformer,
        build(DistributedDataParallelConfig, settings["ddp"]),
        build(OptimizerConfig, settings["optimizer"]),
    )


def has_transformer_engine() -> bool:
    """Transformer Engine's Python package may be installed without its kernels."""
    return transformer_engine.HAVE_TE


def field_names(holder: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(holder)}


def _decoded(name: str, value: Any) -> Any:
    """Turns a name from JSON back into the dtype, function or enum member that it stands for."""
    if name.endswith("_dtype") and name != "moe_router_dtype":
        return DTYPES[value]
    if name == "window_size" and value:
        return tuple(value)
    if name == "activation_func":
        if _ACTIVATIONS[value] is None:
            raise SetupError(f"megatron-core {version('megatron-core')} has no {value} in its gated layers.")
        return _ACTIVATIONS[value]
    return AttnBackend[value] if name == "attention_backend" else value


def _set_yarn(transformer: TransformerConfig, model: dict[str, Any]) -> None:
    """`GPTModel` reads these from its config, although they are no fields of it."""
    if (package_info.MAJOR, package_info.MINOR) < (0, 15):
        raise SetupError(f"YaRN needs megatron-core 0.15 or later, and this is {version('megatron-core')}.")
    vars(transformer).update({name: value for name, value in model.items() if name.startswith("yarn_")})


def _check_muon() -> None:
    usable = getattr(megatron.core.optimizer, "HAVE_EMERGING_OPTIMIZERS", False)
    if not usable or "muon_ns_batch_size" not in field_names(OptimizerConfig):
        raise SetupError(
            "Batched Muon needs megatron-core 0.20.1 with emerging-optimizers 0.3.0. "
            f"Found megatron-core {version('megatron-core')}, without an emerging-optimizers that suits it."
        )
