"""Initial weights that depend on the seed alone, so that any two layouts train the same model."""

import functools
import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state

from ..initial_values import draw_values


def seed_weights(chunk: Any, model: Any, seed: int) -> None:
    """Draws each matrix whole, from a generator seeded by its name in the whole model, and keeps our shard.

    The deviations are Megatron's. Biases and norms are constants already.
    """

    @torch.no_grad()
    def seed_module(module: Any, prefix: str) -> None:
        for name, weight in module.named_parameters(prefix, recurse=False):
            sections = _sections(chunk, name, weight)
            if (weight.dim() != 2 and not sections) or weight.is_meta:
                continue
            if name == "output_layer.weight" and model.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"  # the last pipeline stage's copy
            name = _with_global_expert(name, chunk.config)
            generator = generator_for(chunk, model, name, weight.device, seed)
            std = chunk.config.init_method_std
            if sections:
                values = _of_mixer(name, weight, sections, std, generator).to(weight.dtype)
            else:
                values = _shard(name, weight, model, std, generator).to(weight.dtype)
            weight.copy_(values)
            if hasattr(weight, "_high_precision_init_val"):  # from which a quantized weight's master is made
                weight._high_precision_init_val = values.cpu()

    def reset_and_seed(module: Any, prefix: str) -> None:
        del module.reset_parameters
        module.reset_parameters()
        seed_module(module, prefix)

    for prefix, module in chunk.named_modules():
        seed_module(module, prefix)
        # FSDP makes a module's weights with this method, just before it shards them.
        if chunk.config.init_model_with_meta_device and any(w.is_meta for w in module.parameters(False)):
            module.reset_parameters = functools.partial(reset_and_seed, module, prefix)


def generator_for(chunk: Any, model: Any, local_name: str, device: torch.device, seed: int) -> Any:
    """Returns a generator that is the same on any pipeline stage, or None on meta tensors."""
    block = chunk.encoder if model.masked_lm else chunk.decoder
    name = re.sub(r"(?<=coder\.layers\.)\d+", lambda n: str(block.layers[int(n[0])].layer_number), local_name)
    if device.type == "meta":
        return None
    return torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def _sections(chunk: Any, name: str, weight: torch.Tensor) -> Sequence[int]:
    """A weight of Mamba or DeltaNet joins several parts, and a rank holds its share of each."""
    if not (found := re.fullmatch(r"(.*)\.(in_proj\.weight|conv1d[._]\w+|A_log|dt_bias)", name)):
        return ()
    delta_net = getattr(chunk.get_submodule(found[1]), "in_proj_split_sections", None)
    if delta_net and weight.dim() > 1:
        return delta_net if found[2] == "in_proj.weight" else delta_net[:3]
    return getattr(weight, "partition_sizes", [len(weight)])


def _of_mixer(
    name: str, weight: torch.Tensor, sections: Sequence[int], std: float, generator: Any
) -> torch.Tensor:
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    rank = parallel_state.get_tensor_model_parallel_rank()
    wholes = (torch.empty(ranks * rows, *weight.shape[1:], device=weight.device) for rows in sections)
    return torch.cat([draw_values(name, whole, std, generator).chunk(ranks)[rank] for whole in wholes])


def _with_global_expert(name: str, config: Any) -> str:
    """Returns the same name for an expert's weight on any rank, with or without grouped GEMM."""
    sequential, grouped = (
        r"local_experts\.(?P<number>\d+)\.(?P<layer>\w+)\.weight",
        r"(?P<layer>\w+)\.weight(?P<number>\d+)",
    )
    for pattern in (sequential, grouped):
        if found := re.search(rf"(?<=\.experts\.){pattern}$", name):
            each = config.num_moe_experts // config.expert_model_parallel_size
            number = each * parallel_state.get_expert_model_parallel_rank() + int(found["number"])
            return f"{name[: found.start()]}{number}.{found['layer']}.weight"
    return name


def _shard(name: str, weight: torch.Tensor, model: Any, std: float, generator: Any) -> torch.Tensor:
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    rank = parallel_state.get_tensor_model_parallel_rank()
    if ".experts." in name:
        ranks = parallel_state.get_expert_tensor_parallel_world_size()
        rank = parallel_state.get_expert_tensor_parallel_rank()
    rows, columns = weight.shape

    def draw(*shape: int) -> torch.Tensor:
        return torch.empty(shape, device=weight.device).normal_(std=std, generator=generator)

    match name.split(".")[-2]:
        case "word_embeddings" | "output_layer":
            real = draw(model.vocab_size, columns)[rank * rows : (rank + 1) * rows]
            return torch.nn.functional.pad(real, (0, 0, 0, rows - len(real)))
        case "linear_fc1" if model.gated_linear_unit:  # each rank holds its gates, then its values
            return draw(2, ranks, rows // 2, columns)[:, rank].reshape(rows, columns)
        case "linear_proj" | "linear_fc2" | "out_proj":
            return draw(rows, ranks, columns)[:, rank] / (2 * model.num_layers) ** 0.5
        # Megatron's own layers split these, and Transformer Engine's keep them whole.
        case "linear_q_down_proj" if rows == model.q_lora_rank:
            return draw(rows, columns)
        case "linear_kv_down_proj" if rows == model.kv_lora_rank + model.qk_pos_emb_head_dim:
            return draw(rows, columns)
        case _ if ".indexer." in name:  # Sparse attention's indexer is whole on every rank.
            return draw(rows, columns)
        case module if module.startswith("linear_") or module == "eh_proj":
            return draw(ranks, rows, columns)[rank]  # rows are ordered by head, so a plain split is right
    return draw(rows, columns)
