"""The knobs that trade time for activation memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.job.job import Job
from autotune.knobs import fine_tuning
from autotune.knobs.arrays import Mask
from autotune.knobs.checkpoints import EVERY_FORMAT
from autotune.knobs.experts import OVERLAP
from autotune.knobs.knob import Need, RowValues, Rule, at_default, flag, knob, since_release
from autotune.knobs.split import SPLIT_KNOBS, kinds_of_chunks
from autotune.models.blocks.delta_net import NORM_OUT, GatedDeltaNet
from autotune.models.blocks.experts import Experts
from autotune.models.blocks.latent_attention import LatentAttention
from autotune.models.blocks.mlp import Mlp
from autotune.models.blocks.registry import BLOCKS
from autotune.models.model import Layer

if TYPE_CHECKING:
    from autotune.knobs.table import ConfigTable

FINE_GRAINED = "fine_grained_activation_offloading"
_SHARED: dict[str, Any] = {
    "numerics": "same",
    "group": "passes",
    "holders": ("transformer",),
    "resumes": EVERY_FORMAT,
}
_NO_OFFLOAD_WITH_LORA = (
    "autotune does not tune activation offload with LoRA, since Megatron then refuses to overlap the "
    "adapters' gradient reduction."
)
_FULL_RECOMPUTE = Need("recompute_granularity full", lambda t: t.equals("recompute_granularity", "full"))


def _share_of_layers(name: str) -> RowValues:
    """Returns a count of layers as a fraction of a model chunk, plus 0.5 to set any count apart from none."""
    return lambda t: t[name] / t.chunk_layers + np.where(t[name] > 0, 0.5, 0)


Modules = tuple[str, ...]
RECOMPUTE_MODULES = tuple(dict.fromkeys(module for kind in BLOCKS for module in kind.recompute_modules))
OFFLOAD_MODULES = tuple(dict.fromkeys(module for kind in BLOCKS for module in kind.offload_modules))
# The modules of these blocks are tried only in the combinations below.
_CONSIDERED = {
    module
    for kind in (LatentAttention, Mlp, Experts)
    for module in (*kind.recompute_modules, *kind.offload_modules)
}


def _recompute_choices(job: Job) -> list[Modules]:
    """Returns the combinations of modules that are worth trying, from the cheapest to recompute upwards."""
    model = job.model
    feed_forward: list[Modules] = [("layernorm",), ("mlp",)]
    if model.moe:
        feed_forward = [("moe_act",), ("layernorm", "moe_act"), ("moe",), ("layernorm", "moe")]
        feed_forward += [("mlp",), ("layernorm", "mlp", "moe_act"), ("layernorm", "mlp", "moe")]
        if model.moe.moe_shared_expert_intermediate_size:
            feed_forward.append(("layernorm", "moe_act", "shared_experts"))
    if model.mla:
        cheap = [modules for modules in feed_forward if set(modules) <= {"layernorm", "moe_act"}]
        usual = [*cheap, *(("mla_up_proj", *modules) for modules in [(), *feed_forward])]
    else:
        usual = feed_forward if model.moe else [("mlp",), ("core_attn", "mlp"), ("layernorm",)]
    if model.moe and model.blocks_of(GatedDeltaNet):
        # DeltaNet's output norm costs about as little to recompute as the other norms, so it goes with them.
        usual = [(NORM_OUT, *modules) if "layernorm" in modules else modules for modules in usual]
    elif model.blocks_of(GatedDeltaNet):
        usual.append((NORM_OUT, "mlp"))
    return _offered([("core_attn",), *usual], [block.recompute_modules for block in model.blocks])


def _offload_choices(job: Job) -> list[Modules]:
    core, attention = ("attn_proj", "core_attn"), ("attn_proj", "core_attn", "qkv_linear")
    experts = ("expert_fc1", "moe_act")
    usual = [core, ("expert_fc1",), experts, attention + experts] if job.model.moe else [core, attention]
    return _offered(usual, [block.offload_modules for block in job.model.blocks])


def _offered(usual: list[Modules], of_blocks: list[Modules]) -> list[Modules]:
    """Returns the usual combinations that the model has, and then each module of any other kind of block."""
    available = {module for modules in of_blocks for module in modules}
    choices = [modules for modules in usual if set(modules) <= available]
    choices += [(module,) for module in sorted(available - _CONSIDERED)]
    return [tuple(sorted(modules)) for modules in choices]


def _offloads_a_lone_layer(t: ConfigTable) -> Mask:
    """Returns the rows in which Megatron's offloader would mix up its micro batches.

    It keeps each module's last use in a stage on the GPU. If that is also the first thing that its model
    chunk would offload, the chunk is taken for finished.
    """

    def has_lone_layer(modules: Modules | None, stages: int, *split: Any) -> bool:
        if len(modules or ()) < 2:
            return False
        of_kinds = [_offloaded(layer, modules or ()) for layer in t.model.distinct_layers]
        later: list[set[str]] = [set() for _ in range(stages)]
        for number, kinds in reversed(list(enumerate(kinds_of_chunks(t.model, stages, *split)))):
            uses, seen = [module for kind in kinds for module in of_kinds[kind]], later[number % stages]
            seen.update(uses[1:])
            if uses[1:] and uses[0] not in seen:
                return True
            seen.update(uses)
        return False

    if not t[FINE_GRAINED].any():
        return t[FINE_GRAINED]
    return t.where(("offload_modules", *SPLIT_KNOBS), has_lone_layer)


def _offloaded(layer: Layer, modules: Modules) -> list[str]:
    """Returns those of the modules that the layer has, in the order of its forward pass."""
    return [
        module
        for block in layer
        for module in block.offload_modules
        if module in modules and not (module.endswith("_norm") and block.fusable_norm)
    ]


@dataclass(frozen=True, kw_only=True)
class ActivationKnobs:
    recompute_granularity: str | None = knob(
        None,
        kind="word",
        choices=("selective", "full"),
        values=lambda job: (None, "selective", "full"),
        trades="Drops activations and computes them again in the backward pass: whole layers, or parts.",
        headline=True,
        label="",
        safe_for_any_model=True,
        **_SHARED,
        within_layer=False,
        lean=("full",),
        rules=(
            Rule(
                f"Full recompute cannot be combined with {OVERLAP}.",
                lambda t: t.equals("recompute_granularity", "full") & t[OVERLAP],
            ),
            Rule(
                "In megatron-core 0.18, full recompute fails on multi-token prediction.",
                lambda t: (
                    t.equals("recompute_granularity", "full")
                    & (t.software.old_megatron == (0, 18) and t.model.mtp_num_layers > 0)
                ),
                own_config="warned",
            ),
        ),
    )
    recompute_modules: tuple[str, ...] | None = knob(
        None,
        kind="words",
        choices=RECOMPUTE_MODULES,
        values=_recompute_choices,
        null_means=("core_attn",),
        trades="The parts that selective recompute drops.",
        refines=("recompute_granularity",),
        label="recompute:{}",
        safe_for_any_model=True,
        **_SHARED,
        needs=Need(
            "recompute_granularity selective", lambda t: t.equals("recompute_granularity", "selective")
        ),
        rules=(
            Rule(
                "Selective recompute of the MLP never finishes its backward pass in a model with biases.",
                lambda t: t.recomputes("mlp") & t.model.add_bias_linear,
            ),
            Rule(
                "Recomputing core_attn saves nothing: fused attention never keeps the attention matrix.",
                lambda t: t.equals("recompute_modules", ("core_attn",)) & ~t.runs(lambda k: k.keeps_scores),
                twin={"recompute_granularity": None},
            ),
            Rule(
                "Recomputing core_attn saves nothing: fused attention never keeps the attention matrix.",
                lambda t: (
                    t.equals("recompute_modules", ("core_attn", "mlp")) & ~t.runs(lambda k: k.keeps_scores)
                ),
                twin={"recompute_modules": ("mlp",)},
            ),
            Rule(
                "Recomputing layernorm fails in Megatron without Transformer Engine.",
                lambda t: t.recomputes("layernorm") & (not t.software.transformer_engine),
            ),
            Rule(
                "Recomputing layernorm does nothing: Transformer Engine fuses the norms into the linears.",
                lambda t: (
                    t.equals("recompute_modules", ("layernorm",))
                    & t.runs(lambda k: k.transformer_engine)
                    & all(block.fusable_norm for block in t.model.blocks)
                ),
                twin={"recompute_granularity": None},
            ),
            Rule(
                "Recomputing mla_up_proj needs multi-latent attention.",
                lambda t: t.recomputes("mla_up_proj") & (t.model.mla is None),
            ),
            fine_tuning.RECOMPUTED_FIRST_NORM,
            since_release(f"Recomputing {NORM_OUT}", (0, 19), lambda t: t.recomputes(NORM_OUT)),
            since_release(
                "In fp8 or fp4, recomputing a hybrid's MLP",
                (0, 20),
                lambda t: t.recomputes("mlp") & bool(t.model.hybrid and t.job.quantization),
            ),
            Rule(
                "Recomputing moe_act needs moe_grouped_gemm.",
                lambda t: t.recomputes("moe_act") & ~t["moe_grouped_gemm"],
            ),
            Rule(
                "Delayed fp8 scaling cannot recompute moe_act or layernorm.",
                lambda t: (t.recomputes("moe_act") | t.recomputes("layernorm")) & (t.job.recipe == "delayed"),
            ),
            Rule(
                f"Recomputing moe cannot be combined with {OVERLAP}.",
                lambda t: t.recomputes("moe") & t[OVERLAP],
            ),
            Rule(
                "Recomputing shared_experts cannot be combined with moe_shared_expert_overlap.",
                lambda t: t.recomputes("shared_experts") & t["moe_shared_expert_overlap"],
            ),
        ),
    )
    recompute_method: str | None = knob(
        None,
        kind="word",
        choices=("uniform", "block"),
        values=lambda job: ("uniform", "block"),
        trades="`block` recomputes some layers of each pipeline chunk; `uniform` recomputes all, in groups.",
        refines=("recompute_granularity",),
        label="recompute:{}",
        safe_for_any_model=True,
        **_SHARED,
        within_layer=False,
        lean=("uniform",),
        needs=_FULL_RECOMPUTE,
        rules=(
            Rule(
                "Full recompute needs a recompute_method.",
                lambda t: t.equals("recompute_granularity", "full") & t.equals("recompute_method", None),
            ),
        ),
    )
    recompute_num_layers: int | None = knob(
        None,
        kind="count",
        values=lambda job: range(1, job.model.num_layers + 1),
        trades="Under `block`, how many layers are recomputed. Under `uniform`, the size of a group.",
        refines=("recompute_granularity", "recompute_method"),
        label=":{}",
        **_SHARED,
        within_layer=False,
        safe_for_any_model=True,
        lean=(1,),
        feature=_share_of_layers("recompute_num_layers"),
        needs=_FULL_RECOMPUTE,
        rules=(
            Rule(
                "Full recompute needs recompute_num_layers, from 1 to the layers of a pipeline chunk.",
                lambda t: (
                    t.equals("recompute_granularity", "full")
                    & ((t["recompute_num_layers"] < 1) | (t["recompute_num_layers"] > t.chunk_layers))
                ),
            ),
            Rule(
                "Groups of uniform recompute must divide the layers of a pipeline chunk, except on recent "
                "releases such as 0.20.",
                lambda t: (
                    t.equals("recompute_method", "uniform")
                    & (t.common_chunk_layers % np.maximum(t["recompute_num_layers"], 1) != 0)
                ),
                own_config="warned",
            ),
            Rule(
                "With multi-token prediction, uniform recompute needs groups of one layer.",
                lambda t: (
                    t.equals("recompute_method", "uniform")
                    & (t["recompute_num_layers"] > 1)
                    & (t.model.mtp_num_layers > 0)
                ),
                own_config="warned",
            ),
            Rule(
                "Block recompute of every layer is the same as uniform recompute in groups of one.",
                lambda t: (
                    t.equals("recompute_method", "block") & (t["recompute_num_layers"] == t.chunk_layers)
                ),
                twin={"recompute_method": "uniform", "recompute_num_layers": 1},
            ),
        ),
    )
    cpu_offloading_num_layers: int = knob(
        0,
        kind="count",
        values=lambda job: range(job.model.num_layers),
        trades="Moves layers' activations to pinned host memory, at the cost of copies over the host link.",
        headline=True,
        label="offload-layers:{}",
        **_SHARED,
        within_layer=False,
        validated=False,
        # With no layers to offload, the switch alone would still forbid pipelines and recompute.
        implies=lambda config, precision: {
            "cpu_offloading": config.cpu_offloading_num_layers > 0,
            "cpu_offloading_activations": True,
            "cpu_offloading_weights": False,  # the default before megatron-core 0.15 was True
        },
        feature=_share_of_layers("cpu_offloading_num_layers"),
        needs=Need(
            "pipeline_model_parallel_size 1 and no recompute",
            lambda t: (t.pp == 1) & t.equals("recompute_granularity", None),
        ),
        rules=(
            Rule(
                "Offloading layers to the host needs Transformer Engine.",
                lambda t: (t["cpu_offloading_num_layers"] > 0) & ~t.runs(lambda k: k.transformer_engine),
            ),
            Rule(
                _NO_OFFLOAD_WITH_LORA,
                lambda t: (t["cpu_offloading_num_layers"] > 0) & (t.job.lora is not None),
                twin={"cpu_offloading_num_layers": 0},
            ),
            Rule(
                "Megatron's hybrids ignore cpu_offloading_num_layers.",
                lambda t: (t["cpu_offloading_num_layers"] > 0) & bool(t.model.hybrid),
                own_config="reset",
            ),
            Rule(
                "At least one of the {job.model.num_layers} layers must stay on the GPU.",
                lambda t: t["cpu_offloading_num_layers"] >= t.model.num_layers,
            ),
            Rule(
                "Offloading layers cannot be combined with moe_paged_stash.",
                lambda t: (t["cpu_offloading_num_layers"] > 0) & t["moe_paged_stash"],
            ),
            Rule(
                f"{OVERLAP} bypasses layer offload, which then has no effect.",
                lambda t: (t["cpu_offloading_num_layers"] > 0) & t[OVERLAP],
                twin={"cpu_offloading_num_layers": 0},
            ),
        ),
    )
    fine_grained_activation_offloading: bool = flag(
        False,
        trades="Moves some modules' activations to pinned host memory in every layer, even in a pipeline.",
        label="offload-modules",
        **_SHARED,
        validated=False,
        # Megatron's offloader finds its tensors by the marks that Transformer Engine's older offload sets.
        env=lambda config, job: (
            {"NVTE_CPU_OFFLOAD_V1": "1"} if config.fine_grained_activation_offloading else {}
        ),
        needs=Need(
            "a GPT-style model, Transformer Engine's layers and no cpu_offloading_num_layers",
            lambda t: (
                t.runs(lambda k: k.transformer_engine)
                & (t["cpu_offloading_num_layers"] == 0)
                & (not t.model.masked_lm)
            ),
        ),
        rules=(
            since_release(FINE_GRAINED, (0, 16), lambda t: t[FINE_GRAINED]),
            Rule(
                "Under full recompute, no module keeps anything to offload.",
                lambda t: t[FINE_GRAINED] & t.equals("recompute_granularity", "full"),
                twin={FINE_GRAINED: False},
            ),
            Rule(
                _NO_OFFLOAD_WITH_LORA,
                lambda t: t[FINE_GRAINED] & (t.job.lora is not None),
                twin={FINE_GRAINED: False},
            ),
        ),
        first_round=at_default(FINE_GRAINED),
    )
    offload_modules: tuple[str, ...] | None = knob(
        None,
        kind="words",
        choices=OFFLOAD_MODULES,
        values=_offload_choices,
        enabled_by=(FINE_GRAINED,),
        trades="The modules whose inputs go to the host.",
        label=":{}",
        **_SHARED,
        needs=Need(FINE_GRAINED, lambda t: t[FINE_GRAINED]),
        rules=(
            Rule(
                f"{FINE_GRAINED} needs offload_modules.",
                lambda t: t[FINE_GRAINED] & t.equals("offload_modules", None),
            ),
            Rule(
                "When several modules are offloaded, the first of them in a model chunk must come again "
                "later in that stage. Otherwise Megatron mixes up its micro batches from the second step on.",
                _offloads_a_lone_layer,
                own_config="warned",
            ),
            Rule(
                "Megatron offloads expert_fc1 and moe_act only under moe_grouped_gemm.",
                lambda t: (t.offloads("expert_fc1") | t.offloads("moe_act")) & ~t["moe_grouped_gemm"],
                own_config="warned",
            ),
            Rule(
                "Offloading attn_proj needs core_attn offloaded too, since that keeps the same tensor.",
                lambda t: t.offloads("attn_proj") & ~t.offloads("core_attn"),
            ),
            Rule(
                "Offloading core_attn needs rotary positions: without them the queries, keys and values are "
                "one tensor, which megatron-core 0.21 refuses.",
                lambda t: t.offloads("core_attn") & (not t.model.rotary),
                ran_before=True,
            ),
            Rule(
                "Offloading expert_fc1 or moe_act cannot be combined with recomputing moe, or "
                "with moe_paged_stash.",
                lambda t: (
                    (t.offloads("expert_fc1") | t.offloads("moe_act"))
                    & (t.recomputes("moe") | t["moe_paged_stash"])
                ),
            ),
            Rule(
                "Delayed fp8 scaling cannot offload expert_fc1, whose input then has to be kept in 16 bits.",
                lambda t: t.offloads("expert_fc1") & (t.job.recipe == "delayed"),
                own_config="warned",
            ),
        ),
    )
    create_attention_mask_in_dataloader: bool = flag(
        False,
        held=True,
        trades="Builds an s x s mask for each sample, which a causal kernel does not need.",
        numerics="same",
        group="passes",
        holders=(),
        label="dataloader-mask",
        resumes=EVERY_FORMAT,
        needs=Need("a GPT-style model", lambda t: not t.model.masked_lm),
        rules=(fine_tuning.NO_MASK_WITH_PACKING,),
    )
