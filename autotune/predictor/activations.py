"""Bytes that the forward and backward passes hold, on top of the model's state."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from autotune.predictor.stages import Array, Parts, Passes, total
from autotune.units import MIB

MIN_OFFLOADED_BYTES = 2 * 256 * 1024  # Transformer Engine leaves smaller tensors on the GPU


class Saved(NamedTuple):
    """The tensors that one layer keeps for the backward pass of one micro batch."""

    norm_inputs: list[Array]
    norm_outputs: list[Array]
    attention_inputs: list[Array]
    attention: list[Array]
    attention_outputs: list[Array]
    mlp: list[Array]
    masks: list[Array]

    @property
    def tensors(self) -> list[Array]:
        return [tensor for part in self for tensor in part]


def saved_tensors(p: Passes) -> Saved:
    model, stack = p.model, p.stack
    query, kv = 2 * p.tokens * p.query, 2 * p.tokens * p.kv
    dropout = model.attention_dropout > 0
    inputs, outputs = [query, kv, kv], [query]
    if stack.attention == "unfused":
        # Keys and values are repeated for each query head. Dropout keeps its mask and its output.
        inputs = [query, query, query]
        attention = [2 * p.scores, *[p.scores, 2 * p.scores] * dropout]
    else:
        attention = [4 * p.tokens * p.heads]
        if stack.attention == "flash":
            # Its output is batch first, so the projection keeps a transposed copy. Unpadding copies it too.
            outputs.append(query * (((p.table.mbs > 1) | model.masked_lm) & (p.cp == 1)))
        if stack.cp_comm_type == "a2a":
            outputs.append(query * (p.cp > 1))
    statistics = 4 * p.hidden / model.hidden_size
    return Saved(
        norm_inputs=[p.hidden, p.hidden, 2 * statistics, *[query, kv] * model.qk_layernorm],
        norm_outputs=[p.hidden, p.hidden],
        attention_inputs=inputs,
        attention=attention,
        attention_outputs=outputs,
        mlp=[2 * p.tokens * p.fc1, 2 * p.tokens * p.ffn],
        masks=[p.hidden / 2, p.hidden / 2] * (model.hidden_dropout > 0),
    )


def offloaded_bytes(p: Passes) -> tuple[Array, Array]:
    """What one offloaded layer sends to the host, and what that pins there."""
    sent = [size * (size >= MIN_OFFLOADED_BYTES) for size in saved_tensors(p).tensors]
    # PyTorch rounds each pinned block up to a power of two.
    return sum(sent), sum((size > 0) * 2 ** np.ceil(np.log2(np.maximum(size, 1))) for size in sent)


def pass_peaks(p: Passes) -> dict[str, Parts]:
    """What is alive at the fullest moment of the forward pass, and of the backward pass."""
    model, stack, h = p.model, p.stack, p.model.hidden_size
    saved = saved_tensors(p)
    full_layer = sum(saved.tensors)
    attention, mlp = sum(saved.attention), sum(saved.mlp)
    layer = full_layer - p.table.recomputes("core_attn") * attention - p.table.recomputes("mlp") * mlp
    if not stack.transformer_engine:
        layer -= p.table.recomputes("layernorm") * sum(saved.norm_outputs)

    checkpoints = np.ceil(p.recomputed / np.maximum(p.recompute_group, 1)) * p.hidden
    plain = (p.chunk_layers - p.recomputed) * layer - p.offloaded * offloaded_bytes(p)[0]
    chunk = checkpoints + plain
    mask = p.table.mbs * p.job.seq_length**2 / p.cp * stack.attention_mask
    embedded = p.first * np.minimum(p.in_flight, 2 * p.pp) * p.hidden / 2 * (model.hidden_dropout > 0)
    received = (p.pp > 1) * p.hidden * np.where(p.vpp > 1, 3, 1)
    others = (p.in_flight - 1) * chunk + embedded + mask + received
    held = others + chunk

    # The final norm's input and output, and in BERT's head the dense layer's, GELU's and the norm's.
    head = p.last * p.hidden * (2 + 3 * model.masked_lm)
    logits = p.last * p.logits
    deferred = np.minimum(stack.wgrad_deferral_limit, p.micro_batches - 1) * (2 * logits + p.whole * p.last)
    # Logits in bf16, and the softmax in fp32. Compiled code copies the softmax; TE's works in place.
    loss = {None: 6, "native": 10, "te": 2}[stack.cross_entropy_fusion] * logits
    fused = stack.gradient_accumulation_fusion
    _, _, fc1_grad, fc2_grad = (0 if fused else 2 * size for size in p.matrices)
    output_grad = p.last * 2 * p.embedding * (not fused)
    gathered = p.whole * p.sequence_parallel
    ffn, fc1 = 2 * p.tokens * p.ffn, 2 * p.tokens * p.fc1

    # Above a layer's own saved tensors, when its backward pass is in FC2, the activation, FC1 or attention.
    scores = 4 * p.scores * (stack.attention == "unfused")
    backward = p.hidden + _most(
        ffn + gathered + fc2_grad,
        fc1,
        p.whole + 2 * gathered + fc1_grad - ffn,
        scores + sum(saved.attention_inputs) + sum(saved.attention_outputs) - mlp,
    )
    rebuilt = np.maximum(p.table.recomputes("mlp") * mlp, p.table.recomputes("core_attn") * attention)
    forward = np.maximum(p.whole + p.hidden, scores / 2 - mlp) + np.where(plain > 0, rebuilt, full_layer)

    def moment(activations: Array, logits: Array, working: Array) -> Parts:
        return {"activations": activations, "logits and loss": logits + deferred, "temporaries": working}

    return {
        "forward": _fullest(moment(held, 0, forward), moment(held + head, loss, 0)),
        "backward": _fullest(
            moment(held + head, 2 * logits, output_grad + p.last * (p.whole + gathered)),
            moment(held, 0, backward + rebuilt),
            moment(others + checkpoints + p.recompute_group * full_layer, 0, backward),
            moment(others, 0, p.first * (2 * p.embedding + p.whole)),
        ),
    }


def workspaces(p: Passes) -> Array:
    """Buffers that libraries allocate once and keep."""
    stack = p.stack
    if stack.device == "cpu":
        return 0.0 * p.hidden
    large = p.job.gpu.compute_capability >= 9
    # PyTorch keeps a cuBLAS workspace for the forward thread and one for the backward thread.
    size = 2 * (32 if large or stack.deterministic else 8.125) * MIB
    size = size + stack.transformer_engine * (32 if large else 4) * MIB * (1 + 3 * p.table["tp_comm_overlap"])
    # Megatron's own layers gather their input, and compute attention scores, in buffers that stay.
    size = size + p.whole * p.sequence_parallel * (p.last | (not stack.transformer_engine))
    size = size + 2 * p.scores * (stack.attention == "unfused" and not stack.transformer_engine)
    if stack.gradient_accumulation_fusion and stack.transformer_engine:
        # One stand-in gradient for each shape of weight.
        size = size + 2 * (sum(p.matrices) + p.last * p.embedding)
    return size


def _most(*sizes: Array) -> Array:
    return reduce(np.maximum, sizes)


def _fullest(*moments: Parts) -> Parts:
    def fuller(a: Parts, b: Parts) -> Parts:
        keep = total(a) >= total(b)
        return {label: np.where(keep, a[label], b[label]) for label in a}

    return reduce(fuller, moments)
