"""Megatron's distributed checkpoint of the model and the optimizer, in Megatron-LM's default format."""

import functools
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as torch_checkpoint
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.serialization import get_default_save_sharded_strategy
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.utils import get_model_config, unwrap_model

from ..training import Training

RESHARDABLE = hasattr(DistributedOptimizer, "sharded_param_state_dp_reshardable")  # from 0.15 on


def save(trainer: Training, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if trainer.chunks[0].ddp_config.use_megatron_fsdp:
        torch_checkpoint.save(_fsdp_state(trainer, is_loading=False), checkpoint_id=folder)
        return
    strategy = FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy(), _replicas())
    dist_checkpointing.save(_sharded_state(trainer, is_loading=False), str(folder), strategy)


def load(trainer: Training, folder: Path) -> None:
    if trainer.chunks[0].ddp_config.use_megatron_fsdp:
        torch_checkpoint.load(state := _fsdp_state(trainer, is_loading=True), checkpoint_id=folder)
    else:
        state = dist_checkpointing.load(_sharded_state(trainer, is_loading=True), str(folder))
    for index, chunk in enumerate(trainer.chunks):
        # Delayed fp8 scaling pickles its history, which Transformer Engine does not load by default.
        weights = {key: value for key, value in state[f"model{index}"].items() if "_extra_state" not in key}
        chunk.load_state_dict(weights, strict=False)
    if not RESHARDABLE:
        _keep_loaded_step()
    trainer.optimizer.load_state_dict(state["optimizer"])


@functools.cache
def _keep_loaded_step() -> None:
    """megatron-core 0.14 restores the step count of PyTorch's Adam, then fails for want of a second copy."""
    restore = DistributedOptimizer._set_main_param_and_optimizer_states

    def restore_with_step(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        state = next(iter(self.optimizer.state.values()))
        restore(self, parameter, {"step": state["step"]} | tensors if "step" in state else tensors)

    DistributedOptimizer._set_main_param_and_optimizer_states = restore_with_step


def _sharded_state(trainer: Training, is_loading: bool) -> dict[str, Any]:
    metadata = {
        "distrib_optim_sharding_type": "dp_reshardable" if RESHARDABLE else "fully_sharded_model_space",
        "checkpoint_version": 3.1,
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": True,
        "dp_cp_group": _replicas(),
    }
    state = {
        f"model{i}": model.sharded_state_dict(metadata=metadata)
        for i, model in enumerate(unwrap_model(trainer.chunks))
    }
    state["optimizer"] = trainer.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    return state


def _fsdp_state(trainer: Training, is_loading: bool) -> dict[str, Any]:
    """Megatron-FSDP's shards are PyTorch's DTensors, and go into PyTorch's format."""
    from megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor import (
        preprocess_state_dict_for_uneven_dtensor,
    )
    from megatron.core.transformer import fsdp_dtensor_checkpoint

    (chunk,) = trainer.chunks
    state = {"model0": chunk.state_dict_for_save_checkpoint()}
    metadata = {"distrib_optim_sharding_type": "fsdp_dtensor"}
    state["optimizer"] = trainer.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    fsdp_dtensor_checkpoint.handle_fp8_extra_state_case(state["model0"])
    if experts := get_model_config(chunk).num_moe_experts:  # each rank numbers its own from 0
        state["model0"] = fsdp_dtensor_checkpoint.handle_experts_in_state_dict(state["model0"], experts)
    preprocess_state_dict_for_uneven_dtensor(state)
    return state


def _replicas() -> Any:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
