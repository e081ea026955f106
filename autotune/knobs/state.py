"""The knobs that shrink the model's state, by sharding it, storing fewer bits, or moving it to the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.job.job import Job
from autotune.knobs import fine_tuning
from autotune.knobs.checkpoints import WEIGHTS_ONLY
from autotune.knobs.knob import Need, Rule, at_default, flag, knob, since_release, word

if TYPE_CHECKING:
    from autotune.knobs.config import Config

FSDP, FRACTION = "use_megatron_fsdp", "optimizer_offload_fraction"
PRECISION_AWARE, OFFLOAD = "use_precision_aware_optimizer", "optimizer_cpu_offload"

_SHARDING: dict[str, Any] = {"numerics": "rounding", "group": "layout", "holders": ("ddp",)}
_OPTIMIZER: dict[str, Any] = {"group": "optimizer", "holders": ("optimizer",)}
_SHARDED_ADAM = Need(
    "Adam, use_distributed_optimizer and Transformer Engine",
    lambda t: t["use_distributed_optimizer"] & (t.job.optimizer == "adam" and t.software.transformer_engine),
)
_OFFLOADING: dict[str, Any] = {"enabled_by": (OFFLOAD,), "needs": Need(OFFLOAD, lambda t: t[OFFLOAD])}
# A `torch` checkpoint that an offloaded optimizer has saved does not load, not even its weights.
_OFFLOAD_RESUMES = WEIGHTS_ONLY - {"torch weights"}


def _several_queues(config: Config, job: Job) -> dict[str, str]:
    """Megatron-LM refuses FSDP with the single CUDA connection that tensor parallelism prefers."""
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if config.use_megatron_fsdp else {}


def _with_fsdp(config: Config, precision: str) -> dict[str, Any]:
    needed: dict[str, Any] = {"ckpt_format": "fsdp_dtensor"}
    if config.data_parallel_sharding_strategy != "no_shard":  # which Megatron-LM refuses to build that way
        needed["init_model_with_meta_device"] = True
    return needed if config.use_megatron_fsdp else {}


def _with_fp8_gather(config: Config, precision: str) -> dict[str, Any]:
    """Under mxfp8, DDP gathers the weights in bf16, and uses the gradient buffer for that."""
    reuses_buffer = config.fp8_param_gather and precision == "mxfp8" and not config.use_megatron_fsdp
    return {"fp8_param": config.fp8_param_gather, "reuse_grad_buf_for_mxfp8_param_ag": reuses_buffer}


def _quantized_gather(name: str, bits: int, **declaration: Any) -> Any:
    return flag(
        False,
        quantized_only=True,
        first_round=lambda t: t[name],
        trades=f"Stores and gathers the layers' weights in fp{bits} only, with no bf16 copy.",
        label=f"fp{bits}-params",
        within_layer=False,
        needs=Need(
            f"a job in fp{bits}", lambda t: bool(t.job.quantization and t.job.quantization.bits == bits)
        ),
        rules=(
            *([since_release(name, (0, 17), lambda t: t[name])] if bits == 4 else []),
            Rule(
                f"autotune does not tune Muon together with {name}.",
                lambda t: t[name] & (t.job.optimizer == "muon"),
                twin={name: False},
            ),
            Rule(
                "Megatron-FSDP cannot shard weights that are stored in fp4.",
                lambda t: t[name] & t[FSDP] & (bits == 4),
                own_config="warned",
            ),
        ),
        **_SHARDING,
        **declaration,
    )


def _state_dtype(name: str, choices: tuple[str, ...], what: str) -> Any:
    return word(
        "fp32",
        ("fp32", *choices),
        held=True,
        enabled_by=(PRECISION_AWARE,),
        trades=f"The type in which the optimizer stores {what}.",
        numerics="lower precision",
        label=name.removesuffix("_dtype").replace("_", "-") + ":{}",
        resumes=WEIGHTS_ONLY,
        warning=f"The optimizer stores {what} in a lower precision than fp32.",
        needs=Need(PRECISION_AWARE, lambda t: t[PRECISION_AWARE]),
        **_OPTIMIZER,
    )


@dataclass(frozen=True, kw_only=True)
class StateKnobs:
    use_megatron_fsdp: bool = flag(
        False,
        trades="Also shards weights and gradients over the data-parallel ranks. That saves memory, but "
        "adds traffic to every micro batch.",
        label="fsdp",
        env=_several_queues,
        implies=_with_fsdp,
        lean="auto",
        within_layer=False,
        validated=False,
        partitions_work=True,
        needs=Need("--optimizer adam", lambda t: t.job.optimizer == "adam"),
        rules=(
            fine_tuning.NO_FSDP_WITH_LORA,
            Rule(
                "Megatron-FSDP is used instead of a pipeline, and needs several data-parallel replicas.",
                lambda t: t[FSDP] & ((t.pp > 1) | (t.replicas == 1)),
                twin={FSDP: False},
            ),
            Rule(
                "Under Megatron-FSDP with gradient accumulation fusion, multi-token prediction overwrites "
                "the main loss's gradient of the output layer.",
                lambda t: t[FSDP] & t.runs(lambda k: k.accumulation_fusion) & (t.model.mtp_num_layers > 0),
                twin={FSDP: False},
            ),
            Rule(
                "autotune does not tune Megatron-FSDP in fp16, or without Transformer Engine.",
                lambda t: t[FSDP] & (t.job.precision == "fp16" or not t.software.transformer_engine),
                twin={FSDP: False},
            ),
            Rule(
                "autotune does not tune Megatron-FSDP before megatron-core 0.18. In 0.17 it fails with fp32 "
                "gradients, and earlier releases have no flag for their type.",
                lambda t: t[FSDP] & t.software.megatron_before(0, 18),
                twin={FSDP: False},
            ),
        ),
        **_SHARDING,
    )
    data_parallel_sharding_strategy: str = word(
        "optim_grads_params",
        ("optim_grads_params", "optim_grads", "optim", "no_shard"),
        held=True,
        trades="Chooses what FSDP shards: only the optimizer's state, the gradients too, or the weights as "
        "well.",
        label=":{}",
        within_layer=False,
        needs=Need(FSDP, lambda t: t[FSDP]),
        **_SHARDING,
    )
    fp8_param_gather: bool = _quantized_gather("fp8_param_gather", 8, implies=_with_fp8_gather)
    fp4_param_gather: bool = _quantized_gather(
        "fp4_param_gather", 4, implies=lambda config, precision: {"fp4_param": config.fp4_param_gather}
    )
    use_precision_aware_optimizer: bool = flag(
        False,
        trades="Saves memory by storing only the low 16 bits of each fp32 master weight, and by keeping no "
        "fp32 copy of bf16 gradients.",
        numerics="rounding",
        label="precision-aware",
        # It stores 16-bit remainders where master weights would be, and either loads as the other.
        resumes=WEIGHTS_ONLY,
        needs=_SHARDED_ADAM,
        rules=(
            Rule(
                "With delayed scaling and fp8_param_gather, the precision-aware optimizer updates a "
                "weight's scale only on the rank that owns the weight.",
                lambda t: (
                    t[PRECISION_AWARE]
                    & t["fp8_param_gather"]
                    & (t.replicas > 1)
                    & (t.job.recipe == "delayed")
                ),
                twin={PRECISION_AWARE: False},
            ),
            Rule(
                "The precision-aware optimizer cannot update weights that are stored in fp4.",
                lambda t: t[PRECISION_AWARE] & t["fp4_param_gather"],
                own_config="warned",
            ),
            Rule(
                "The precision-aware optimizer cannot clip fp16 gradients, so it needs grad_reduce_in_fp32.",
                lambda t: t[PRECISION_AWARE] & ~t["grad_reduce_in_fp32"] & (t.job.precision == "fp16"),
                own_config="warned",
            ),
        ),
        first_round=at_default(PRECISION_AWARE),
        **_OPTIMIZER,
    )
    main_params_dtype: str = _state_dtype("main_params_dtype", ("fp16",), "the master weights")
    exp_avg_dtype: str = _state_dtype("exp_avg_dtype", ("bf16", "fp16", "fp8"), "Adam's first moment")
    exp_avg_sq_dtype: str = _state_dtype("exp_avg_sq_dtype", ("bf16", "fp16", "fp8"), "Adam's second moment")
    optimizer_cpu_offload: bool = flag(
        False,
        enabled_by=(PRECISION_AWARE,),
        trades="Keeps the optimizer's state in host memory, and runs the update on the CPU.",
        numerics="rounding",
        headline=True,
        label="optimizer-offload",
        resumes=_OFFLOAD_RESUMES,
        validated=False,
        needs=_SHARDED_ADAM,
        rules=(
            Rule(
                "Optimizer offload works with fp8_param_gather only under delayed scaling.",
                lambda t: t[OFFLOAD] & t["fp8_param_gather"] & (t.job.recipe != "delayed"),
            ),
            Rule(
                f"Optimizer offload needs {PRECISION_AWARE}, and cannot be combined with FSDP or "
                "fp4_param_gather.",
                lambda t: t[OFFLOAD] & (~t[PRECISION_AWARE] | t[FSDP] | t["fp4_param_gather"]),
                twin={OFFLOAD: False},
            ),
        ),
        first_round=at_default(OFFLOAD),
        **_OPTIMIZER,
    )
    optimizer_offload_fraction: float = knob(
        1.0,
        kind="number",
        values=lambda job: (1.0, 0.75, 0.5, 0.25),
        trades="The fraction of the optimizer's state that is kept on the host.",
        numerics="rounding",
        label=":{}",
        resumes=_OFFLOAD_RESUMES,
        feature=lambda t: t[FRACTION],
        rules=(Rule(f"{FRACTION} is at most 1.", lambda t: t[FRACTION] > 1),),
        **_OFFLOADING,
        **_OPTIMIZER,
    )
    overlap_cpu_optimizer_d2h_h2d: bool = flag(
        False,
        first_round=lambda t: t["overlap_cpu_optimizer_d2h_h2d"],
        trades="Copies one tensor to the host and back while the CPU updates another.",
        numerics="same",
        label="d2h-h2d-overlap",
        resumes=_OFFLOAD_RESUMES,
        **_OFFLOADING,
        **_OPTIMIZER,
    )
