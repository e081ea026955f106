"""The rules that LoRA and packed rows add to knobs of several kinds. Each knob lists those that it has."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotune.job.job import Job
from autotune.knobs.knob import Rule, since_release
from autotune.models.blocks.delta_net import GatedDeltaNet
from autotune.models.costs import Parameter, Sharding

if TYPE_CHECKING:
    from autotune.knobs.arrays import Mask
    from autotune.knobs.table import ConfigTable


def _adapted(job: Job) -> list[Parameter]:
    if job.lora is None:
        return []
    return [m for block in job.model.blocks for m in block.matrices(Sharding()) if job.lora.adapts(m)]


def _splits_rank_unevenly(t: ConfigTable, experts: bool) -> Mask | bool:
    """Bridge splits the rank of a column-parallel layer's adapter, and that of the router's."""
    split = (m for m in _adapted(t.job) if m.split == "column" or m.name == "router")
    if t.job.lora is None or not any(matrix.expert == experts for matrix in split):
        return False
    return t.job.lora.rank % (t.expert_tp if experts else t.tp) != 0


def _shares_expert_adapters(job: Job) -> bool:
    return bool(job.lora and job.lora.share_expert_adapters and any(m.expert for m in _adapted(job)))


def _keeps_scores(backend: str) -> bool:
    return backend in ("unfused", "local")


def not_with_lora(name: str, reason: str) -> Rule:
    return Rule(reason, lambda t: t.job.lora is not None and t[name], own_config="reset")


RANK_BY_TENSOR_SIZE = Rule(
    "Tensor parallelism must divide LoRA's rank.",
    lambda t: _splits_rank_unevenly(t, experts=False),
    own_config="warned",
)
RANK_BY_EXPERT_TENSOR_SIZE = Rule(
    "expert_tensor_parallel_size must divide LoRA's rank.",
    lambda t: _splits_rank_unevenly(t, experts=True),
    own_config="warned",
)
SHARED_ADAPTERS_NEED_GROUPS = Rule(
    "Experts share a LoRA adapter only under moe_grouped_gemm. Without it, each expert trains its own.",
    lambda t: (
        _shares_expert_adapters(t.job) and ~t["moe_grouped_gemm"] & t.runs(lambda k: k.transformer_engine)
    ),
    own_config="warned",
)
NO_SPLIT_SHARED_OVERLAP = Rule(
    "Under tensor parallelism, moe_shared_expert_overlap adds a LoRA adapter's output once for each rank.",
    lambda t: t.job.lora is not None and t["moe_shared_expert_overlap"] & (t.tp > 1),
    own_config="warned",
)
NO_FSDP_WITH_LORA = Rule(
    "autotune cannot predict LoRA under Megatron-FSDP.",
    lambda t: t.job.lora is not None and t["use_megatron_fsdp"],
)
ONE_PACKED_ROW = Rule(
    "With packed rows, Megatron-Bridge, NeMo and most releases of Megatron-LM need a micro batch of 1. For "
    "more tokens in a micro batch, make the rows longer.",
    lambda t: t.job.packed and not t.model.masked_lm and t.mbs > 1,
    own_config="warned",
)
PACKING_NEEDS_FUSED_ATTENTION = Rule(
    "Packed rows need fused or flash attention.",
    lambda t: (
        t.job.packed and t.equals("transformer_impl", "local") | t.map("attention_backend", _keeps_scores)
    ),
)
PACKED_DELTA_NET = since_release(
    "With packed rows, DeltaNet", (0, 18), lambda t: bool(t.job.packed and t.model.blocks_of(GatedDeltaNet))
)
RECOMPUTED_FIRST_NORM = since_release(
    "With LoRA, recomputing a first norm that is not fused into its linear layer",
    (0, 20),
    lambda t: (
        t.job.lora is not None
        and t.recomputes("layernorm")
        & ~t.runs(lambda k: k.transformer_engine and t.model.layers[0][0].fusable_norm)
    ),
)
NO_MASK_WITH_PACKING = Rule(
    "Packed rows have no attention mask, so the data loader does not make one.",
    lambda t: t.job.packed and t["create_attention_mask_in_dataloader"],
    own_config="reset",
)
NO_AVERAGE_ACROSS_CONTEXT = Rule(
    "Megatron-Bridge refuses average_in_collective when it fine-tunes with context parallelism.",
    lambda t: t.job.fine_tunes and t["average_in_collective"] & (t.cp > 1),
    own_config="warned",
)
