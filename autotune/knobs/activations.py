"""The knobs that trade time for activation memory."""

from dataclasses import dataclass

import numpy as np

from autotune.knobs.knob import Need, Rule, knob
from autotune.knobs.spelling import Derived, Keys, Option, Spelling


def _offload_keys(place: str) -> Keys:
    """The switch follows the count: on with no layers, it still forbids pipelines and recompute."""
    return [
        Derived(f"{place}.cpu_offloading", lambda c, job: c.cpu_offloading_num_layers > 0),
        f"{place}.*",
        Derived(f"{place}.cpu_offloading_activations", lambda c, job: True),
        Derived(f"{place}.cpu_offloading_weights", lambda c, job: False),
    ]


@dataclass(frozen=True, kw_only=True)
class ActivationKnobs:
    recompute_granularity: str | None = knob(
        None,
        kind="word",
        choices=("selective", "full"),
        values=lambda job: (None, "selective", "full"),
        trades="Drops activations and computes them again in the backward pass: whole layers, or parts.",
        numerics="same",
        holders=("transformer",),
        label="",
        spelling=Spelling(
            megatron_lm=Option(
                "--recompute-granularity", rivals=("--recompute-activations", "--checkpoint-activations")
            ),
            bridge=["model.*"],
            nemo2=["model.config.*"],
            nemo1=["model.activations_checkpoint_granularity"],
        ),
    )
    recompute_modules: tuple[str, ...] | None = knob(
        None,
        kind="words",
        choices=("core_attn", "layernorm", "mlp"),
        values=lambda job: (("core_attn",), ("mlp",), ("core_attn", "mlp"), ("layernorm",)),
        null_means=("core_attn",),
        trades="The parts that selective recompute drops.",
        numerics="same",
        holders=("transformer",),
        label="recompute:{}",
        spelling=Spelling(
            megatron_lm=Option("--recompute-modules"),
            bridge=["model.*"],
            nemo2=["model.config.*"],
            nemo1=["model.*"],
        ),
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
                lambda t: t.equals("recompute_modules", ("core_attn",)) & t.fused_attention,
                twin={"recompute_granularity": None},
            ),
            Rule(
                "Recomputing core_attn saves nothing: fused attention never keeps the attention matrix.",
                lambda t: t.equals("recompute_modules", ("core_attn", "mlp")) & t.fused_attention,
                twin={"recompute_modules": ("mlp",)},
            ),
            Rule(
                "Recomputing layernorm fails in Megatron without Transformer Engine.",
                lambda t: t.recomputes("layernorm") & (not t.stack.transformer_engine),
            ),
            Rule(
                "Recomputing layernorm does nothing: Transformer Engine fuses the norms into the linears.",
                lambda t: t.equals("recompute_modules", ("layernorm",)) & t.stack.transformer_engine,
                twin={"recompute_granularity": None},
            ),
        ),
    )
    recompute_method: str | None = knob(
        None,
        kind="word",
        choices=("uniform", "block"),
        values=lambda job: ("uniform", "block"),
        trades="`block` recomputes some layers of each pipeline chunk; `uniform` recomputes all, in groups.",
        numerics="same",
        holders=("transformer",),
        label="recompute:{}",
        spelling=Spelling(
            megatron_lm=Option("--recompute-method", rivals=("--activations-checkpoint-method",)),
            bridge=["model.*"],
            nemo2=["model.config.*"],
            nemo1=["model.activations_checkpoint_method"],
        ),
        needs=Need("recompute_granularity full", lambda t: t.equals("recompute_granularity", "full")),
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
        numerics="same",
        holders=("transformer",),
        label=":{}",
        spelling=Spelling(
            megatron_lm=Option(
                "--recompute-num-layers",
                rivals=("--activations-checkpoint-num-layers", "--checkpoint-num-layers"),
            ),
            bridge=["model.*"],
            nemo2=["model.config.*"],
            nemo1=["model.activations_checkpoint_num_layers"],
        ),
        needs=Need("recompute_granularity full", lambda t: t.equals("recompute_granularity", "full")),
        rules=(
            Rule(
                "Full recompute needs recompute_num_layers, from 1 to the layers of a pipeline chunk.",
                lambda t: (
                    t.equals("recompute_granularity", "full")
                    & ((t["recompute_num_layers"] < 1) | (t["recompute_num_layers"] > t.chunk_layers))
                ),
            ),
            Rule(
                "Groups of uniform recompute must divide the layers of a pipeline chunk.",
                lambda t: (
                    t.equals("recompute_method", "uniform")
                    & (t.chunk_layers % np.maximum(t["recompute_num_layers"], 1) != 0)
                ),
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
        trades="Moves layers' activations to pinned host memory, for time on the host link.",
        numerics="same",
        holders=("transformer",),
        label="offload:{}",
        spelling=Spelling(
            megatron_lm=Option("--cpu-offloading-num-layers"),
            bridge=_offload_keys("model"),
            nemo2=_offload_keys("model.config"),
            nemo1=_offload_keys("model"),
        ),
        needs=Need(
            "pipeline_model_parallel_size 1 and no recompute",
            lambda t: (t.pp == 1) & t.equals("recompute_granularity", None),
        ),
        rules=(
            Rule(
                "Offloading layers to the host needs Transformer Engine.",
                lambda t: (t["cpu_offloading_num_layers"] > 0) & (not t.stack.transformer_engine),
            ),
            Rule(
                "At least one of the {job.model.num_layers} layers must stay on the GPU.",
                lambda t: t["cpu_offloading_num_layers"] >= t.model.num_layers,
            ),
        ),
    )
