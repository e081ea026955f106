"""Gives any model initial weights that depend on the seed alone. Megatron's own depend on the layout."""

import zlib
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.utils import get_model_config

from ..initial_values import OF_MIXERS, draw_values
from ..training import Training


def seed_weights(training: Training, seed: int) -> None:
    seed_modules([chunk.module for chunk in training.chunks], seed)
    training.optimizer.reload_model_params()
    torch.cuda.empty_cache()


@torch.no_grad()
def seed_modules(modules: list[Any], seed: int) -> None:
    """Draws each matrix whole, and keeps the shard that the model's checkpoint says is this rank's."""
    config = get_model_config(modules[0])
    for module in modules:
        state = module.sharded_state_dict()
        apply_factories(state)  # This splits a gated MLP's weight into views of its halves.
        for shard in nested_values(state):
            is_weight = isinstance(shard, ShardedTensor) and shard.data.is_floating_point()
            if is_weight and (shard.data.dim() == 2 or OF_MIXERS.search(shard.key)):
                outer = shard.prepend_axis_num  # These axes count the layers and the experts.
                name = f"{seed} {shard.key} {tuple(shard.global_offset[:outer])}"
                generator = torch.Generator(shard.data.device).manual_seed(zlib.crc32(name.encode()))
                std = config.init_method_std
                if shard.key.endswith(("linear_proj.weight", "linear_fc2.weight", "out_proj.weight")):
                    std /= (2 * config.num_layers) ** 0.5
                whole = torch.empty(shard.global_shape[outer:], device=shard.data.device)
                spans = zip(shard.global_offset[outer:], shard.data.shape, strict=True)
                own = tuple(slice(start, start + size) for start, size in spans)
                shard.data.copy_(draw_values(shard.key, whole, std, generator)[own])
