"""The knobs of the gradient reduction and the optimizer step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.knobs import fine_tuning
from autotune.knobs.arrays import default_bucket_size
from autotune.knobs.checkpoints import ANY_BUCKETS, EVERY_FORMAT, KNOWN_FORMATS, WEIGHTS_ONLY
from autotune.knobs.knob import Need, Rule, divisors, flag, knob

if TYPE_CHECKING:
    from autotune.knobs.config import Config

_REDUCTION: dict[str, Any] = {"numerics": "rounding", "group": "optimizer", "holders": ("ddp",)}


def _bucket_size_on(config: Config, gpus: int) -> int | None:
    """Megatron's default bucket grows with the number of replicas. Without overlap there is only one."""
    replicas = gpus // (config.tensor_model_parallel_size * config.pipeline_model_parallel_size)
    return config.bucket_size or (int(default_bucket_size(replicas)) if config.overlap_grad_reduce else None)


def _with_fp32_gradients(config: Config, precision: str) -> dict[str, Any]:
    """FSDP has its own setting for the type of its gradients."""
    in_fsdp = config.grad_reduce_in_fp32 and config.use_megatron_fsdp
    return {"megatron_fsdp_main_grads_dtype": "fp32"} if in_fsdp else {}


def _idle_without_replicas(name: str, default: bool) -> Rule:
    return Rule(
        f"{name} has no effect with a single data-parallel replica.",
        lambda t: (t[name] != default) & (t.replicas == 1),
        twin={name: default},
    )


def _settled_by_fsdp(name: str, value: Any) -> Rule:
    return Rule(
        f"Megatron-FSDP sets {name} itself.",
        lambda t: t.shards_weights & ~t.equals(name, value),
        twin={name: value},
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerKnobs:
    use_distributed_optimizer: bool = flag(
        True,
        trades="Shards the optimizer's state over the data-parallel ranks, with no extra traffic.",
        numerics="rounding",
        group="optimizer",
        holders=("ddp", "optimizer"),
        label="no-dist-opt",
        safe_for_any_model=True,
        resumes=WEIGHTS_ONLY,
        rules=(
            _idle_without_replicas("use_distributed_optimizer", True),
            Rule(
                "Batched Muon needs the distributed optimizer.",
                lambda t: ~t["use_distributed_optimizer"] & (t.job.optimizer == "muon"),
            ),
            Rule(
                "Megatron-FSDP, and gathering weights in fp8 or fp4, need the distributed optimizer.",
                lambda t: (
                    ~t["use_distributed_optimizer"]
                    & (t["use_megatron_fsdp"] | t["fp8_param_gather"] | t["fp4_param_gather"])
                    & (t.job.lora is None)  # Frozen weights are kept quantized, and never gathered.
                ),
            ),
        ),
    )
    grad_reduce_in_fp32: bool = flag(
        True,
        trades="When it is off, gradients are accumulated and reduced in bf16, which halves their memory "
        "and their traffic.",
        numerics="lower precision",
        group="optimizer",
        holders=("ddp",),
        headline=True,
        label="bf16-grads",
        implies=_with_fp32_gradients,
        # Earlier releases name each stored bucket after the type of its gradients.
        resumes=ANY_BUCKETS - {"torch"},
        lean="auto",
        warning="Gradients are accumulated and reduced in {job.dtype}, a lower precision than fp32.",
    )
    overlap_grad_reduce: bool = flag(
        False,
        trades="Overlaps the gradient reduction with the last backward pass.",
        headline=True,
        label="grad-overlap",
        safe_for_any_model=True,
        resumes=ANY_BUCKETS,
        rules=(
            _idle_without_replicas("overlap_grad_reduce", False),
            _settled_by_fsdp("overlap_grad_reduce", True),
        ),
        **_REDUCTION,
    )
    overlap_param_gather: bool = flag(
        False,
        trades="Overlaps the gather of updated weights with the next forward pass.",
        numerics="same",
        group="optimizer",
        holders=("ddp", "optimizer"),
        headline=True,
        label="param-overlap",
        safe_for_any_model=True,
        resumes=KNOWN_FORMATS,
        needs=Need(
            "overlap_grad_reduce and use_distributed_optimizer, and so several data-parallel replicas",
            lambda t: t["overlap_grad_reduce"] & t["use_distributed_optimizer"],
        ),
        rules=(
            _idle_without_replicas("overlap_param_gather", False),
            _settled_by_fsdp("overlap_param_gather", True),
        ),
    )
    bucket_size: int | None = knob(
        None,
        kind="count",
        values=lambda job: (None, 10_000_000, 160_000_000),
        trades="The number of elements in a gradient bucket. Small buckets start reducing sooner, and "
        "large ones use the network better.",
        label="bucket:{}",
        safe_for_any_model=True,
        resumes=ANY_BUCKETS,
        for_gpus=_bucket_size_on,
        feature=lambda t: np.log10(t.bucket_size),
        needs=Need("overlap_grad_reduce", lambda t: t["overlap_grad_reduce"]),
        rules=(
            Rule(
                "That bucket size gives the same buckets as Megatron's default.",
                lambda t: (
                    (t["bucket_size"] > 0)
                    & (
                        (t["bucket_size"] == default_bucket_size(t.replicas))
                        | (
                            np.minimum(t["bucket_size"], default_bucket_size(t.replicas))
                            >= (t.job.trainable_parameters if t.job.lora else t.model.parameters) / t.tp
                        )
                    )
                ),
                twin={"bucket_size": None},
            ),
            _settled_by_fsdp("bucket_size", None),
        ),
        **_REDUCTION,
    )
    average_in_collective: bool = flag(
        False,
        trades="Averages gradients inside the collective, which saves one pass over them.",
        headline=True,
        label="average-in-collective",
        safe_for_any_model=True,
        resumes=EVERY_FORMAT,
        rules=(
            fine_tuning.NO_AVERAGE_ACROSS_CONTEXT,
            _idle_without_replicas("average_in_collective", False),
            _settled_by_fsdp("average_in_collective", False),
            Rule(
                "Megatron refuses average_in_collective together with --calculate-per-token-loss.",
                lambda t: t["average_in_collective"] & t["calculate_per_token_loss"],
            ),
        ),
        **_REDUCTION,
    )
    muon_ns_batch_size: int = knob(
        1,
        kind="count",
        values=lambda job: [n for n in (1, 2, 4, 8, 16, 32) if n <= job.model.num_layers],
        trades="Muon orthogonalises this many matrices of one shape at once. That takes fewer kernels, but "
        "more temporary memory.",
        numerics="rounding",
        group="optimizer",
        holders=("optimizer",),
        label="ns-batch:{}",
        safe_for_any_model=True,
        resumes=EVERY_FORMAT,
        needs=Need("--optimizer muon", lambda t: t.job.optimizer == "muon"),
    )
    num_distributed_optimizer_instances: int = knob(
        1,
        kind="count",
        held=True,
        values=lambda job: [n for n in divisors(job.gpus) if n <= max(job.nodes, 2)],
        trades="Keeps this many copies of the optimizer's state, so that each is sharded over fewer ranks.",
        label="instances:{}",
        resumes=KNOWN_FORMATS - {"fsdp_dtensor"},
        needs=Need(
            "use_distributed_optimizer, with Adam",
            lambda t: t["use_distributed_optimizer"] & (t.job.optimizer == "adam"),
        ),
        rules=(
            Rule(
                "num_distributed_optimizer_instances must divide the number of data-parallel replicas, "
                "both of the experts and of the other weights.",
                lambda t: (
                    np.gcd(t.replicas, t.expert_replicas) % t["num_distributed_optimizer_instances"] != 0
                ),
            ),
        ),
        **_REDUCTION,
    )
