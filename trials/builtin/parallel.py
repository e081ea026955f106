"""Megatron's process groups, random streams and communication buffers for one layout."""

from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.rerun_state_machine import initialize_rerun_state_machine

from ..esm2.esm2_data import Tokens
from ..plan import RankPlan
from ..reuse import destroy_groups
from ..runtime import COLLECTIVE_TIMEOUT


def initialize_parallelism(plan: RankPlan, config: Any, hidden_size: int) -> None:
    if parallel_state.model_parallel_is_initialized():
        destroy_groups()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=config.virtual_pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        hierarchical_context_parallel_sizes=config.hierarchical_context_parallel_sizes,
        num_distributed_optimizer_instances=config.num_distributed_optimizer_instances,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        order="tp-cp-ep-pp-dp" if config.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp",
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds() / 60),
        create_gloo_process_groups=plan.device != "meta",
    )
    initialize_rerun_state_machine()  # Megatron's check for NaN gradients reports to it
    dropout_seed = plan.seed % 2**31 + 100 * parallel_state.get_pipeline_model_parallel_rank()
    torch.manual_seed(dropout_seed)
    tensor_parallel.model_parallel_cuda_manual_seed(dropout_seed)
    if config.tp_comm_overlap:
        _allocate_overlap_buffers(config, plan.seq_length, hidden_size, "fp8" in plan.trainer["transformer"])


def _allocate_overlap_buffers(config: Any, seq_length: int, hidden_size: int, fp8: bool) -> None:
    """The flag alone does nothing: Transformer Engine needs buffers of one micro batch's exact shape."""
    from transformer_engine.pytorch.module.base import initialize_ub

    tokens = seq_length * config.micro_batch_size // config.context_parallel_size
    initialize_ub(
        shape=[tokens, hidden_size],
        tp_size=config.tensor_model_parallel_size,
        use_fp8=fp8,
        ub_cfgs={},
        bootstrap_backend="nccl",
    )


def own_positions(seq_length: int) -> Tokens:
    """Returns the positions in a sequence that this rank holds.

    Context parallelism gives a rank one piece from each end, which evens out causal attention's work.
    """
    ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    positions = np.arange(seq_length)
    return positions if ranks == 1 else positions.reshape(2 * ranks, -1)[[rank, -1 - rank]].ravel()
