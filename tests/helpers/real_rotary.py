"""The rotations in a model that Megatron has built. Like `real_parser`, this runs in a process of its own."""

import functools
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import real_parser

POSITIONS = 50


@functools.cache
def _start():
    arguments, _ = real_parser._megatron()
    import torch.distributed as dist
    from megatron.core import parallel_state, tensor_parallel

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return arguments


def from_flags(words):
    """Builds the model by the route that pretrain_gpt.py takes."""
    arguments = _start()
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils
    from megatron.training.models.gpt import GPTModelBuilder

    with patch.dict(os.environ, WORLD_SIZE="1"), patch.object(sys, "argv", ["pretrain_gpt.py", *words]):
        args = arguments.validate_args(arguments.parse_args())
    config = argument_utils.gpt_config_from_args(args, vocab_size_from_tokenizer=False)
    return _rotations(GPTModelBuilder(config).build_model(ProcessGroupCollection.use_mpu_process_groups()))


def from_settings(settings):
    """Builds the model as the built-in trainer does."""
    _start()
    import torch

    from autotune.trials.builtin.configs import megatron_configs
    from autotune.trials.builtin.model import build_chunks

    model, kernels = SimpleNamespace(**settings["model"]), SimpleNamespace(**settings["kernels"])
    config = megatron_configs(settings).transformer
    return _rotations(build_chunks(model, POSITIONS, kernels, config, torch.device("cpu"), 0)[0].module)


def _rotations(model):
    """The last position's angles, the factor on their sines and cosines, and the initial deviation."""
    from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn

    if model.config.multi_latent_attention:
        angles, factor = model.decoder.layers[0].self_attention.rotary_pos_emb(POSITIONS)
    else:
        angles = model.rotary_pos_emb(POSITIONS)
        angles = angles[0] if isinstance(angles, tuple) else angles
        factor = yarn._yarn_get_concentration_factor_from_config(model.config)  # as attention takes it
    angles = angles[-1].flatten()
    return angles[: len(angles) // 2].tolist(), factor, model.embedding.word_embeddings.weight.std().item()
