"""The knobs of CUDA graphs, which replay recorded kernels in place of launching each from Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.job.job import Job
from autotune.knobs.activations import FINE_GRAINED
from autotune.knobs.arrays import Mask
from autotune.knobs.experts import CAPACITY, DISPATCHER, OVERLAP, pads
from autotune.knobs.knob import Need, Rule, at_default, knob, word
from autotune.knobs.split import SPLIT_KNOBS, layers_of_chunks
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.mamba import Mamba
from autotune.models.blocks.mlp import Mlp

if TYPE_CHECKING:
    from autotune.knobs.config import Config
    from autotune.knobs.table import ConfigTable

IMPL, MODULES = "cuda_graph_impl", "cuda_graph_modules"


def _module_choices(job: Job) -> list[tuple[str, ...] | None]:
    """The experts get a different number of tokens each time, so no graph can hold them."""
    router = ("moe_preprocess", "moe_router")
    mixers = ("attn", "mamba") if job.model.blocks_of(Mamba) else ("attn",)
    return [(*mixers, *router), router] if job.model.moe else [None]


def _by_layer(t: ConfigTable) -> Mask:
    return t.equals(IMPL, "local") | t.equals(IMPL, "transformer_engine")


def _named(t: ConfigTable, module: str) -> Mask:
    return t.map(MODULES, lambda modules: module in (modules or ()))


def _replays_dropout(t: ConfigTable) -> Mask:
    drops_scores = any(block.attention_dropout for block in t.model.blocks_of(Attention))
    attention = t.recomputes("core_attn") & t.graphs("attn") & drops_scores
    hidden = (t.recomputes("mlp") & t.graphs("mlp")) | (t.recomputes("moe") & t.graphs("moe"))
    return attention | (hidden & (t.model.hidden_dropout > 0))


def _unquantizes_prediction(t: ConfigTable) -> Mask | bool:
    """Returns the rows in which CUDA graphs take multi-token prediction out of fp8 or fp4.

    Transformer Engine wraps each class of layer as it records, and unwraps a subclass wrongly if its
    parent came first. Expert layers outside the graphs, as multi-token prediction's are, then run in bf16.
    """
    if not ((hybrid := t.model.hybrid) and t.model.mtp_num_layers and t.job.quantization):
        return False

    def attends_first(stages: int, *split: Any) -> bool:
        last_stage = layers_of_chunks(t.model, stages, *split)[stages - 1 :: stages]
        letters = "".join(hybrid.layers[own.start : own.stop] for own in last_stage)
        return 0 <= letters.find("*") < letters.find("E")

    graphs_both = t.equals(IMPL, "transformer_engine") & t.graphs("attn") & t.graphs("moe_router")
    return graphs_both & t.where(SPLIT_KNOBS, attends_first)


def _has_attention_biases(t: ConfigTable) -> bool:
    return t.model.add_bias_linear or any(block.add_qkv_bias for block in t.model.blocks_of(Attention))


def _unregistered_buffers(config: Config, job: Job) -> dict[str, str]:
    """Megatron-LM requires this variable if the allocator uses expandable segments."""
    return {"NCCL_GRAPH_REGISTER": "0"} if config.cuda_graph_impl == "transformer_engine" else {}


def _with_graphs(config: Config, precision: str) -> dict[str, Any]:
    implied = {} if config.cuda_graph_impl == "none" else {"use_te_rng_tracker": True}
    if config.cuda_graph_impl == "full_iteration":  # the check waits for the GPU, which no graph can record
        implied["check_for_nan_in_loss_and_grad"] = False
    return implied


@dataclass(frozen=True, kw_only=True)
class GraphKnobs:
    cuda_graph_impl: str = word(
        "none",
        ("none", "transformer_engine", "local", "full_iteration"),
        # A graph of the whole iteration turns off the check for NaNs, so only the user may choose it.
        values=lambda job: ("none", "transformer_engine"),
        trades="Records the kernels of each layer, or of the whole iteration, as CUDA graphs. That saves "
        "launch time, but a graph's memory stays allocated.",
        outlives_trial=("transformer_engine", "local", "full_iteration"),  # Graphs are kept in globals.
        numerics="same",
        group="passes",
        holders=("transformer",),
        label="graphs:{}",
        no_standin=("local", "full_iteration"),
        env=_unregistered_buffers,
        implies=_with_graphs,
        in_training_loop=True,
        speed_only=True,
        validated=False,
        needs=Need(
            "a GPU, Transformer Engine and a GPT-style model",
            lambda t: t.runs(lambda k: k.fused and not k.on_cpu) & (not t.model.masked_lm),
        ),
        rules=(
            Rule(
                "Graphs of layers cannot be combined with full recompute or with offloading layers.",
                lambda t: (
                    _by_layer(t)
                    & (t.equals("recompute_granularity", "full") | (t["cpu_offloading_num_layers"] > 0))
                ),
            ),
            Rule(
                f"A graph of the whole iteration needs the experts' inputs padded, or {CAPACITY}.",
                lambda t: (
                    t.equals(IMPL, "full_iteration") & (t[CAPACITY] == 0) & bool(t.model.moe and not pads(t))
                ),
            ),
            Rule(
                "autotune does not tune CUDA graphs with Megatron-FSDP or with Megatron's local layers.",
                lambda t: (
                    ~t.equals(IMPL, "none")
                    & (t["use_megatron_fsdp"] | ~t.runs(lambda k: k.transformer_engine))
                ),
                twin={IMPL: "none"},
            ),
            Rule(
                "autotune combines fine-grained offload only with cuda_graph_impl=transformer_engine.",
                lambda t: t[FINE_GRAINED] & (t.equals(IMPL, "local") | t.equals(IMPL, "full_iteration")),
                twin={IMPL: "none"},
            ),
        ),
        first_round=at_default(IMPL, "none"),
    )
    cuda_graph_modules: tuple[str, ...] | None = knob(
        None,
        kind="words",
        choices=("attn", "mlp", "moe", "moe_router", "moe_preprocess", "mamba"),
        values=_module_choices,
        enabled_by=(IMPL,),
        trades="The parts of a layer that its graph records. Null means the whole layer.",
        numerics="same",
        group="passes",
        holders=("transformer",),
        label=":{}",
        in_training_loop=True,
        speed_only=True,
        needs=Need("graphs of layers", _by_layer),
        rules=(
            Rule(
                "A graph of moe needs the experts' inputs padded to capacity, and cannot be listed with "
                "moe_router.",
                lambda t: _named(t, "moe") & (_named(t, "moe_router") | (not pads(t))),
            ),
            Rule(
                "Transformer Engine's graph of a whole layer holds its experts too. It needs their inputs "
                f"padded to capacity, and cannot be combined with {OVERLAP}.",
                lambda t: (
                    t.equals(IMPL, "transformer_engine")
                    & t.equals(MODULES, None)
                    & (t[OVERLAP] | bool(t.model.moe and not pads(t)))
                ),
                own_config="warned",
            ),
            Rule(
                "A graph of the alltoall dispatcher's moe_preprocess cannot be combined with "
                "moe_shared_expert_overlap or moe_router_padding_for_quantization.",
                lambda t: (
                    _named(t, "moe_preprocess")
                    & t.equals(DISPATCHER, "alltoall")
                    & (t["moe_shared_expert_overlap"] | t["moe_router_padding_for_quantization"])
                ),
                own_config="warned",
            ),
            Rule(
                "A graph of moe_router needs a mixture of experts. A graph of moe_preprocess needs "
                "moe_router too.",
                lambda t: (
                    (_named(t, "moe_router") & (t.model.moe is None))
                    | (_named(t, "moe_preprocess") & ~_named(t, "moe_router") & ~t.equals(IMPL, "local"))
                ),
            ),
            Rule(
                "A graph of mlp needs a layer without experts.",
                lambda t: _named(t, "mlp") & bool(t.model.moe and not t.model.blocks_of(Mlp)),
            ),
            Rule(
                "A graph cannot record the alltoall dispatcher's moe_preprocess if the experts have a "
                "capacity but no padding.",
                lambda t: (
                    _named(t, "moe_preprocess")
                    & t.equals(DISPATCHER, "alltoall")
                    & bool(t.model.moe and t.model.moe.moe_expert_capacity_factor and not pads(t))
                ),
            ),
            Rule(
                "Transformer Engine's graph of moe_router cannot be combined with recomputing moe.",
                lambda t: (
                    t.equals(IMPL, "transformer_engine") & _named(t, "moe_router") & t.recomputes("moe")
                ),
            ),
            Rule(
                "If a hybrid's last stage has attention before its first experts, graphs of both take "
                "multi-token prediction out of fp8 or fp4.",
                _unquantizes_prediction,
                own_config="warned",
            ),
            Rule("A graph cannot recompute a module that has dropout.", _replays_dropout),
            Rule(
                f"Transformer Engine's graphs of mlp and moe cannot be combined with {OVERLAP}.",
                lambda t: (
                    t.equals(IMPL, "transformer_engine") & (_named(t, "mlp") | _named(t, "moe")) & t[OVERLAP]
                ),
            ),
            Rule(
                "A graph of moe cannot be combined with fine-grained offload.",
                lambda t: _named(t, "moe") & t[FINE_GRAINED],
            ),
            Rule(
                "With CUDA graphs, delay_wgrad_compute needs gradient accumulation fusion, and attention "
                "without biases.",
                lambda t: (
                    t["delay_wgrad_compute"]
                    & ~t.equals(MODULES, None)
                    & (
                        ~t.runs(lambda k: k.accumulation_fusion)
                        | (_named(t, "attn") & (_has_attention_biases(t)))
                    )
                ),
                twin={"delay_wgrad_compute": False},
            ),
        ),
    )
