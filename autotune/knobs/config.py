"""Every knob, declared once: its values, its rules and its effect on numerics.

The order matters. A search space is built one knob at a time, so a rule sits on the last knob that it reads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.job import Job
from autotune.knobs.knob import Knob, Need, Rule, divisors, spell_value
from autotune.schema import known_keys

# No GPU gains speed from more tokens than this in one micro batch.
MAX_MICRO_BATCH_TOKENS = 2**19
# Below this many tokens a rank, context parallelism is all traffic.
MIN_CONTEXT_SHARD = 1024


def knob(default: Any, **declaration: Any) -> Any:
    return dataclasses.field(default=default, metadata={"knob": Knob(default=default, **declaration)})


def flag(default: bool, **declaration: Any) -> Any:
    return knob(default, kind="flag", values=lambda job: (False, True), **declaration)


def _idle_without_replicas(name: str, default: bool) -> Rule:
    return Rule(
        f"{name} has no effect with a single data-parallel replica.",
        lambda t: (t[name] != default) & (t.dp * t.cp == 1),
        twin={name: default},
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One value for every knob. The defaults are Megatron-LM's, with the distributed optimizer on."""

    tensor_model_parallel_size: int = knob(
        1,
        kind="count",
        values=lambda job: divisors(math.gcd(job.gpus, 8) if job.gpu.nvlink_domain else job.gpus_per_node),
        trades="Splits each layer's weights and activations over GPUs, for collectives in every layer.",
        numerics="rounding",
        holders=("transformer",),
        rules=(
            Rule(
                "Tensor parallelism must divide the {job.model.num_attention_heads} attention heads.",
                lambda t: t.model.num_attention_heads % t.tp != 0,
            ),
            Rule(
                "Tensor parallelism must divide the {job.model.num_query_groups} query groups, "
                "or be a multiple of them that divides their width.",
                lambda t: (
                    (t.model.num_query_groups % t.tp != 0)
                    & ((t.tp % t.model.num_query_groups != 0) | (2 * t.model.kv_size % t.tp != 0))
                ),
            ),
            Rule(
                "Tensor parallelism must divide the MLP's width of {job.model.ffn_hidden_size}.",
                lambda t: t.model.ffn_hidden_size % t.tp != 0,
            ),
        ),
    )
    pipeline_model_parallel_size: int = knob(
        1,
        kind="count",
        values=lambda job: [n for n in divisors(job.gpus) if n <= job.model.num_layers],
        trades="Splits the layers over GPUs with little traffic, for an idle bubble in every step.",
        numerics="rounding",
        holders=("transformer",),
        rules=(
            Rule(
                "Pipeline parallelism must divide the {job.model.num_layers} layers.",
                lambda t: t.model.num_layers % t.pp != 0,
            ),
        ),
    )
    context_parallel_size: int = knob(
        1,
        kind="count",
        values=lambda job: [
            n for n in divisors(job.gpus) if n <= max(2, job.seq_length // MIN_CONTEXT_SHARD)
        ],
        trades="Splits each sequence over GPUs, for key and value traffic in every attention layer.",
        numerics="rounding",
        holders=("transformer",),
        rules=(
            Rule(
                "Context parallelism cannot take the padding mask that ESM-2 and BERT always pass.",
                lambda t: (t.cp > 1) & t.model.masked_lm,
            ),
            Rule(
                "Context parallelism needs Transformer Engine and its fused attention.",
                lambda t: (t.cp > 1) & (not t.stack.transformer_engine or t.stack.attention == "unfused"),
            ),
            Rule(
                "Twice the context-parallel size must divide the sequence length of {job.seq_length}.",
                lambda t: (t.cp > 1) & (t.job.seq_length % (2 * t.cp) != 0),
            ),
            Rule(
                "The tensor, pipeline and context sizes multiplied must divide the {job.gpus} GPUs.",
                lambda t: t.job.gpus % (t.tp * t.pp * t.cp) != 0,
            ),
        ),
    )
    micro_batch_size: int = knob(
        1,
        kind="count",
        values=lambda job: [
            n
            for n in divisors(job.global_batch_size)
            if n == 1 or n * job.seq_length <= MAX_MICRO_BATCH_TOKENS
        ],
        trades="Larger kernels run faster, for activation memory in proportion.",
        numerics="rounding",
        holders=(),
        rules=(
            Rule(
                "The micro batch times the data-parallel size must divide the global batch "
                "of {job.global_batch_size}.",
                lambda t: t.job.global_batch_size % (t.mbs * t.dp) != 0,
            ),
        ),
    )
    virtual_pipeline_model_parallel_size: int | None = knob(
        None,
        kind="count",
        values=lambda job: [None, *divisors(job.model.num_layers)[1:-1]],
        trades="Interleaving shrinks the pipeline bubble, for more activations in flight and more traffic.",
        numerics="rounding",
        holders=("transformer",),
        needs=Need("pipeline_model_parallel_size above 1", lambda t: t.pp > 1),
        rules=(
            Rule(
                "The virtual pipeline size must divide the layers of a pipeline stage.",
                lambda t: (t.model.num_layers // t.pp) % t.vpp != 0,
            ),
            Rule(
                "Interleaving needs a number of micro batches that is a multiple of the pipeline size.",
                lambda t: (t.vpp > 1) & (t.micro_batches % t.pp != 0),
            ),
        ),
    )
    sequence_parallel: bool = flag(
        False,
        trades="Splits the norms' and residuals' activations over the tensor group, at the same traffic.",
        numerics="rounding",
        holders=("transformer",),
        needs=Need("tensor_model_parallel_size above 1", lambda t: t.tp > 1),
        rules=(
            Rule(
                "Sequence parallelism needs the tensor size to divide each rank's share of the sequence.",
                lambda t: t["sequence_parallel"] & ((t.job.seq_length // t.cp) % t.tp != 0),
            ),
        ),
    )
    tp_comm_overlap: bool = flag(
        False,
        trades="Hides tensor-parallel traffic behind matrix products, for fixed buffers.",
        numerics="rounding",
        holders=("transformer",),
        needs=Need("sequence_parallel", lambda t: t["sequence_parallel"]),
        rules=(
            Rule(
                "Tensor-parallel overlap needs Transformer Engine.",
                lambda t: t["tp_comm_overlap"] & (not t.stack.transformer_engine),
            ),
        ),
    )
    recompute_granularity: str | None = knob(
        None,
        kind="word",
        choices=("selective", "full"),
        values=lambda job: (None, "selective", "full"),
        trades="Drops activations and computes them again in the backward pass: whole layers, or parts.",
        numerics="same",
        holders=("transformer",),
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
    use_distributed_optimizer: bool = flag(
        True,
        trades="Shards the optimizer's state over the data-parallel ranks, at the same traffic.",
        numerics="rounding",
        holders=("ddp", "optimizer"),
        rules=(
            _idle_without_replicas("use_distributed_optimizer", True),
            Rule(
                "Batched Muon needs the distributed optimizer.",
                lambda t: ~t["use_distributed_optimizer"] & (t.job.optimizer == "muon"),
            ),
        ),
    )
    grad_reduce_in_fp32: bool = flag(
        True,
        trades="Off, gradients are accumulated and reduced in bf16: half the buffer and half the traffic.",
        numerics="lower precision",
        holders=("ddp",),
    )
    overlap_grad_reduce: bool = flag(
        False,
        trades="Hides the gradient reduction behind the last backward pass.",
        numerics="rounding",
        holders=("ddp",),
        rules=(_idle_without_replicas("overlap_grad_reduce", False),),
    )
    overlap_param_gather: bool = flag(
        False,
        trades="Hides the gather of updated weights behind the next forward pass.",
        numerics="same",
        holders=("ddp", "optimizer"),
        needs=Need(
            "overlap_grad_reduce and use_distributed_optimizer",
            lambda t: t["overlap_grad_reduce"] & t["use_distributed_optimizer"],
        ),
        rules=(_idle_without_replicas("overlap_param_gather", False),),
    )
    bucket_size: int | None = knob(
        None,
        kind="count",
        values=lambda job: (None, 10_000_000, 160_000_000),
        trades="Elements in a gradient bucket: small ones start early, large ones use the link better.",
        numerics="rounding",
        holders=("ddp",),
        needs=Need("overlap_grad_reduce", lambda t: t["overlap_grad_reduce"]),
        rules=(
            Rule(
                "That bucket size gives the same buckets as Megatron's default.",
                lambda t: (
                    (t["bucket_size"] > 0)
                    & (
                        (t["bucket_size"] == t.default_bucket_size)
                        | (np.minimum(t["bucket_size"], t.default_bucket_size) >= t.model.parameters / t.tp)
                    )
                ),
                twin={"bucket_size": None},
            ),
        ),
    )
    average_in_collective: bool = flag(
        False,
        trades="Averages gradients inside the collective, which saves one pass over them.",
        numerics="rounding",
        holders=("ddp",),
        rules=(_idle_without_replicas("average_in_collective", False),),
    )
    muon_ns_batch_size: int = knob(
        1,
        kind="count",
        values=lambda job: [n for n in (1, 2, 4, 8, 16, 32) if n <= job.model.num_layers],
        trades="Orthogonalises this many same-shape matrices at once: fewer kernels, larger temporaries.",
        numerics="rounding",
        holders=("optimizer",),
        needs=Need("--optimizer muon", lambda t: t.job.optimizer == "muon"),
    )

    def __post_init__(self) -> None:
        # Megatron reads these spellings as the same config.
        if self.virtual_pipeline_model_parallel_size == 1:
            object.__setattr__(self, "virtual_pipeline_model_parallel_size", None)
        if self.recompute_granularity == "selective" and self.recompute_modules is None:
            object.__setattr__(self, "recompute_modules", KNOBS["recompute_modules"].null_means)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Config:
        """From users' spellings of names and values. Knobs left out take their defaults."""
        return cls(**{k: KNOBS[k].parse(v) for k, v in known_keys(dict(values), KNOBS, "knob").items()})

    def to_dict(self) -> dict[str, Any]:
        """Every knob, as plain data."""
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }

    def but(self, **changes: Any) -> Config:
        return dataclasses.replace(self, **changes)

    def changes(self, other: Config | None = None) -> dict[str, Any]:
        """The knobs that differ from `other`, or from their defaults."""
        base = vars(other or Config())
        return {name: value for name, value in vars(self).items() if value != base[name]}

    def data_parallel_size(self, job: Job) -> int:
        model_parallel = self.tensor_model_parallel_size * self.pipeline_model_parallel_size
        return job.gpus // (model_parallel * self.context_parallel_size)

    def micro_batches(self, job: Job) -> int:
        """Micro batches in one step at the job's global batch."""
        return job.global_batch_size // (self.micro_batch_size * self.data_parallel_size(job))

    def env(self, job: Job) -> dict[str, str]:
        """The environment that this config needs, in trials and in production."""
        ordered = self.tensor_model_parallel_size > 1 or self.context_parallel_size > 1
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if ordered and job.gpu.compute_capability < 10 else {}

    def __str__(self) -> str:
        """A short label, like `tp2 mbs4 sp recompute:block12 bf16-grads`."""
        values = vars(self)
        words = [
            label.format(spell_value(values[name]))
            for name, label in (_LABELS | {n: f"{n}={{}}" for n in KNOBS if n not in _LABELS}).items()
            if label and (values[name] != KNOBS[name].default or name == "micro_batch_size")
        ]
        return " ".join(words).replace(" :", ":")


_LABELS = {
    "tensor_model_parallel_size": "tp{}",
    "pipeline_model_parallel_size": "pp{}",
    "virtual_pipeline_model_parallel_size": "vpp{}",
    "context_parallel_size": "cp{}",
    "micro_batch_size": "mbs{}",
    "sequence_parallel": "sp",
    "tp_comm_overlap": "tp-overlap",
    "recompute_granularity": "",
    "recompute_modules": "recompute:{}",
    "recompute_method": "recompute:{}",
    "recompute_num_layers": ":{}",
    "cpu_offloading_num_layers": "offload:{}",
    "use_distributed_optimizer": "no-dist-opt",
    "grad_reduce_in_fp32": "bf16-grads",
    "overlap_grad_reduce": "grad-overlap",
    "overlap_param_gather": "param-overlap",
    "bucket_size": "bucket:{}",
    "average_in_collective": "average",
    "muon_ns_batch_size": "ns-batch:{}",
}

KNOBS: dict[str, Knob] = {
    field.name: dataclasses.replace(field.metadata["knob"], name=field.name)
    for field in dataclasses.fields(Config)
}
