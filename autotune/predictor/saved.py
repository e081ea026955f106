"""The tensors that one layer keeps for the backward pass of one micro batch, in bytes."""

from typing import NamedTuple

import numpy as np

from autotune.predictor.stages import Array, Passes

MIN_OFFLOADED_BYTES = 2 * 256 * 1024  # Transformer Engine leaves smaller tensors on the GPU


class Saved(NamedTuple):
    norms: list[Array]
    attention: list[Array]
    mlp: list[Array]
    rest: list[Array]

    @property
    def tensors(self) -> list[Array]:
        return [tensor for part in self for tensor in part]


def saved_tensors(p: Passes) -> Saved:
    model = p.model
    ffn = 2 * p.tokens * p.ffn
    # Unfused, SwiGLU also keeps both factors of its product.
    factors = [ffn, ffn] * (model.gated_linear_unit and not p.stack.fused_kernels)
    head_norms = (norm_tensors(p, p.query_bytes)[:-1] + norm_tensors(p, p.kv_bytes)[:-1]) * model.qk_layernorm
    return Saved(
        norms=2 * norm_tensors(p, p.hidden),
        attention=_attention_tensors(p),
        mlp=[2 * p.tokens * p.fc1, *factors, ffn],
        rest=[p.query_bytes, dropout_mask(p), dropout_mask(p), *head_norms],  # first, the projection's input
    )


def composite_norm(p: Passes) -> bool:
    """On a CPU, PyTorch's RMSNorm is a chain of fp32 operators."""
    return p.stack.device == "cpu" and p.model.normalization == "RMSNorm"


def norm_tensors(p: Passes, size: Array) -> list[Array]:
    """What the norm of `size` bytes keeps, and then its output, which the next linear keeps."""
    statistics = 4 * size / p.model.hidden_size
    return [2 * size, 2 * size, size] if composite_norm(p) else [size, statistics, size]


def dropout_mask(p: Passes) -> Array:
    """A byte for each element on a GPU, and a bf16 factor on a CPU."""
    return p.hidden * (p.model.hidden_dropout > 0) * (1 if p.stack.device == "cpu" else 0.5)


def attention_inputs(p: Passes) -> list[Array]:
    """As Megatron passes them: the values are a view that keeps the unrotated queries and keys alive."""
    return [p.query_bytes + 2 * p.kv_bytes, *[p.query_bytes, p.kv_bytes] * (not p.model.learned_positions)]


def _attention_tensors(p: Passes) -> list[Array]:
    stack, query, dropout = p.stack, p.query_bytes, p.model.attention_dropout > 0
    # These two repeat the keys and values for each query head, and keep the softmax and its dropout.
    if stack.attention == "math":
        return 3 * [2 * query] + (1 + 2 * dropout) * [4 * p.scores]
    if stack.attention == "unfused":
        return 3 * [query] + [2 * p.scores] + dropout * [p.scores, 2 * p.scores]
    inputs = [query, p.kv_bytes, p.kv_bytes] if stack.fused_kernels else attention_inputs(p)
    # The kernel keeps its output. That is the projection's input too, unless it has to be rearranged first:
    # flash-attn's is batch first, and unpadded, and an all-to-all's is split by head.
    flash = (stack.attention == "flash") & ((p.table.mbs > 1) | p.model.masked_lm)
    rearranged = np.where(p.cp > 1, stack.cp_comm_type == "a2a", flash)
    # Unfused, each rotation keeps its own cosines and sines.
    angles = (
        8 * p.job.seq_length * p.model.kv_channels * (not (stack.fused_kernels or p.model.learned_positions))
    )
    return [*inputs, angles, query * rearranged, 4 * p.tokens * p.heads]


def offloaded_bytes(p: Passes) -> Array:
    """What one offloaded layer sends to the host."""
    return sum(size * (size >= MIN_OFFLOADED_BYTES) for size in saved_tensors(p).tensors)


def pinned_bytes(p: Passes) -> Array:
    """What that takes there: PyTorch rounds each pinned block up to a power of two."""
    return sum(
        (size >= MIN_OFFLOADED_BYTES) * 2 ** np.ceil(np.log2(np.maximum(size, 1)))
        for size in saved_tensors(p).tensors
    )
