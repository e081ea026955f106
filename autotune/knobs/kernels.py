"""The knobs that choose which kernels run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs import fine_tuning
from autotune.knobs.checkpoints import EVERY_FORMAT
from autotune.knobs.knob import Need, Rule, at_default, flag, spell_value, word
from autotune.models.block import Kernels
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.sparse_attention import SparseAttention
from autotune.models.model import Model

if TYPE_CHECKING:
    from autotune.knobs.config import Config

_FUSED_LOSS = "cross_entropy_loss_fusion"
_KERNEL: dict[str, Any] = {
    "held": True,
    "group": "kernels",
    "holders": ("transformer",),
    "numerics": "rounding",
}
# What Megatron-LM sets, or insists on, under --deterministic-mode.
_DETERMINISTIC_ENV = {
    "NCCL_ALGO": "Ring",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def _needs_transformer_engine(name: str, value: Any) -> tuple[Rule]:
    reason = f"{name}={spell_value(value)} needs Transformer Engine."
    return (Rule(reason, lambda t: t.equals(name, value) & (not t.software.transformer_engine)),)


def _lacks_fused_rotation(job: Job, software: Software) -> bool:
    return job.model.mla is not None and (software.standin_kernels or has_sparse_attention(job.model))


def has_sparse_attention(model: Model) -> bool:
    """Megatron then refuses apply_rope_fusion, so its null means off."""
    return bool(model.blocks_of(SparseAttention))


def has_expert_biases(model: Model) -> bool:
    """Megatron's grouped experts then refuse bias_dropout_fusion, so its null means off."""
    return model.moe is not None and model.add_bias_linear


def _layer_scaling_env(config: Config, job: Job) -> dict[str, str]:
    """Megatron asserts that Transformer Engine has been told the same."""
    return {"NVTE_APPLY_QK_LAYER_SCALING": "1"} if config.apply_query_key_layer_scaling else {}


@dataclass(frozen=True, kw_only=True)
class KernelKnobs:
    transformer_impl: str | None = word(
        None,
        ("transformer_engine", "local"),
        trades="Chooses the layers' code. Null means Transformer Engine if it is installed, and otherwise "
        "Megatron's local layers with PyTorch's fused attention. `local` stores the attention scores, as "
        "it does in Megatron-LM.",
        label="impl:{}",
        rules=(
            *_needs_transformer_engine("transformer_impl", "transformer_engine"),
            Rule(
                "Training in {job.precision_name} needs Transformer Engine's layers.",
                lambda t: (
                    (t.equals("transformer_impl", "local") | (not t.software.transformer_engine))
                    & (t.job.quantization is not None)
                ),
            ),
            Rule(
                "Megatron builds hybrids only from Transformer Engine's layers.",
                lambda t: t.equals("transformer_impl", "local") & bool(t.model.hybrid),
                own_config="reset",
            ),
            Rule(
                "Megatron's local layers fail on experts with biases, which they add in place.",
                lambda t: (
                    t.equals("transformer_impl", "local")
                    & (has_expert_biases(t.model) and t.software.transformer_engine)
                ),
                own_config="warned",
            ),
        ),
        **_KERNEL,
    )
    attention_backend: str = word(
        "auto",
        ("auto", "fused", "flash", "unfused", "local"),
        trades="`fused` (cuDNN) and `flash` never store the attention scores, whose size is the square of "
        "the sequence length. `unfused` and `local` do.",
        label="attention:{}",
        no_standin=("flash",),
        resumes=EVERY_FORMAT,
        rules=(
            fine_tuning.PACKING_NEEDS_FUSED_ATTENTION,
            fine_tuning.PACKED_DELTA_NET,
            *_needs_transformer_engine("attention_backend", "flash"),
            Rule(
                "attention_backend=flash needs a GPU: flash-attn has no stand-in for CPU ranks.",
                lambda t: t.equals("attention_backend", "flash") & t.software.standin_kernels,
            ),
        ),
        **_KERNEL,
    )
    deterministic_mode: bool = flag(
        False,
        trades="Gives bit-identical results on every run, with slower attention.",
        label="deterministic",
        resumes=EVERY_FORMAT,
        env=lambda config, job: _DETERMINISTIC_ENV if config.deterministic_mode else {},
        **_KERNEL,
    )
    cross_entropy_loss_fusion: bool = flag(
        False,
        trades="Computes the loss in fewer passes over the logits.",
        label="fused-loss",
        resumes=EVERY_FORMAT,
        rules=(
            Rule(
                "Megatron-LM refuses the fused loss in deterministic mode.",
                lambda t: t[_FUSED_LOSS] & t["deterministic_mode"],
                twin={_FUSED_LOSS: False},
            ),
            Rule(
                "On CPU ranks nothing is compiled, so the fused loss is the same as the plain one.",
                lambda t: t[_FUSED_LOSS] & (t.software.device == "cpu"),
                twin={_FUSED_LOSS: False},
            ),
        ),
        first_round=at_default(_FUSED_LOSS),
        **_KERNEL | {"held": False},
    )
    cross_entropy_fusion_impl: str = word(
        "native",
        ("native", "te"),
        trades="`native` stores a copy of the softmax. `te`, Transformer Engine's loss, works in place.",
        label=":{}",
        resumes=EVERY_FORMAT,
        enabled_by=(_FUSED_LOSS,),
        needs=Need("cross_entropy_loss_fusion", lambda t: t["cross_entropy_loss_fusion"]),
        rules=_needs_transformer_engine("cross_entropy_fusion_impl", "te"),
        **_KERNEL,
    )
    gradient_accumulation_fusion: bool | None = flag(
        None,
        trades="Adds weight gradients straight into their buffer. Null means on if Apex's extension is "
        "installed.",
        label="accumulation-fusion:{}",
        resumes=EVERY_FORMAT,
        rules=(
            Rule(
                "gradient_accumulation_fusion=true needs Apex's extension.",
                lambda t: (
                    t.equals("gradient_accumulation_fusion", True)
                    & (not t.software.gradient_accumulation_fusion)
                ),
            ),
        ),
        **_KERNEL,
    )
    apply_rope_fusion: bool | None = flag(
        None,
        trades="Applies rotary positions in one kernel. Null means on if Transformer Engine is installed.",
        label="rope-fusion:{}",
        resumes=EVERY_FORMAT,
        needs=Need("rotary positions", lambda t: t.model.rotary),
        rules=(
            *_needs_transformer_engine("apply_rope_fusion", True),
            Rule(
                "Megatron refuses apply_rope_fusion with sparse attention.",
                lambda t: t.equals("apply_rope_fusion", True) & has_sparse_attention(t.model),
            ),
            Rule(
                "Latent attention's fused rotation needs a GPU: its Triton kernel has no stand-in.",
                lambda t: t.equals("apply_rope_fusion", True) & _lacks_fused_rotation(t.job, t.software),
            ),
        ),
        **_KERNEL,
    )
    bias_dropout_fusion: bool | None = flag(
        None,
        trades="Adds the bias and the residual inside the dropout kernel. Null means on if Transformer "
        "Engine is installed, unless the model has experts with biases.",
        label="bias-dropout-fusion:{}",
        resumes=EVERY_FORMAT,
        **_KERNEL,
    )
    masked_softmax_fusion: bool | None = flag(
        None,
        trades="Masks and scales local attention's scores inside the softmax kernel. Null means on if "
        "Transformer Engine is installed.",
        label="softmax-fusion:{}",
        resumes=EVERY_FORMAT,
        rules=_needs_transformer_engine("masked_softmax_fusion", True),
        **_KERNEL,
    )
    attention_softmax_in_fp32: bool = flag(
        False,
        trades="Makes local attention store its probabilities in fp32, unless masked_softmax_fusion is on.",
        label="fp32-softmax",
        resumes=EVERY_FORMAT,
        **_KERNEL,
    )
    apply_query_key_layer_scaling: bool = flag(
        False,
        trades="Keeps fp16 attention scores in range by dividing them by the layer's number. It implies an "
        "fp32 softmax.",
        label="layer-scaling",
        env=_layer_scaling_env,
        **_KERNEL,
    )
    calculate_per_token_loss: bool = flag(
        False,
        trades="Gives every token of a step the same weight in the loss. It costs one more pass over the "
        "gradients.",
        label="per-token-loss",
        resumes=EVERY_FORMAT,
        **_KERNEL,
    )


def kernels_of(knobs: KernelKnobs, job: Job, software: Software) -> Kernels:
    """Returns the kernels that these knobs select from this software."""

    def on(value: bool | None, installed: bool = software.transformer_engine) -> bool:
        return installed if value is None else value

    local = "local" in (knobs.transformer_impl, knobs.attention_backend)
    transformer_engine = software.transformer_engine and not local
    drops_scores = any(block.attention_dropout for block in job.model.blocks_of(Attention))
    attention: Any = "fused"
    if local or knobs.attention_backend == "unfused":
        attention = "unfused"
    elif knobs.attention_backend == "flash":
        attention = "flash"
    elif transformer_engine and knobs.deterministic_mode and job.gpu.compute_capability >= 10:
        attention = "flash"  # Transformer Engine's choice, as cuDNN is not deterministic on Blackwell
    elif software.device == "cpu" and not transformer_engine and drops_scores:
        attention = "math"
    # Only Megatron's own attention can go without a fused softmax, which is in fp32 inside at no cost.
    plain_softmax = attention == "unfused" and not transformer_engine and not on(knobs.masked_softmax_fusion)
    loss: Any = knobs.cross_entropy_fusion_impl if knobs.cross_entropy_loss_fusion else None
    return Kernels(
        on_cpu=software.device == "cpu",
        transformer_engine=transformer_engine,
        fused=software.transformer_engine,
        attention=attention,
        loss_fusion=loss,
        accumulation_fusion=on(knobs.gradient_accumulation_fusion, software.gradient_accumulation_fusion),
        rope_fusion=on(
            knobs.apply_rope_fusion, software.transformer_engine and not _lacks_fused_rotation(job, software)
        ),
        bias_dropout_fusion=on(
            knobs.bias_dropout_fusion, software.transformer_engine and not has_expert_biases(job.model)
        ),
        softmax_fusion=not plain_softmax,
        softmax_in_fp32=plain_softmax
        and (knobs.attention_softmax_in_fp32 or knobs.apply_query_key_layer_scaling),
        layer_scaling=knobs.apply_query_key_layer_scaling,
        deterministic=knobs.deterministic_mode,
        quantization=job.quantization,
    )
