"""Self-attention, with grouped queries and context parallelism."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.models.block import MicroBatch
from autotune.models.costs import (
    ATTENTION,
    CONTEXT,
    Array,
    Dtype,
    FusedAttention,
    Launches,
    Matmul,
    Operation,
    Parameter,
    Peak,
    RandomDraws,
    SavedTensor,
    Sharding,
    Stream,
    Transfer,
    in_graph,
    in_module,
)
from autotune.models.residual import ResidualBlock

CORE = ("core_attn",)
# The backward kernel's time in forward kernels: it repeats one of the two products and adds four. In
# deterministic mode it cannot add into the queries' gradient with atomics.
BACKWARD_COST, DETERMINISTIC_BACKWARD_COST = 2.6, 3.5
# Passes over the queries and keys, and operators, of a rotation that is not fused.
UNFUSED_ROPE_PASSES, UNFUSED_ROPE_OPERATORS = 5, 12


class Sizes(NamedTuple):
    """Elements in one micro batch on one rank."""

    heads: Array
    query: Array
    key: Array
    value: Array
    context: Array
    scores: Array


@dataclass(frozen=True)
class Attention(ResidualBlock):
    def parameters(self, sharding: Sharding) -> list[Parameter]:
        model, h, tp = self.model, self.model.hidden_size, sharding.tp
        qkv = (model.query_size + 2 * model.kv_size) / tp
        parameters = [
            *self.outer_parameters("input_layernorm"),
            Parameter("linear_proj", h, model.query_size / tp, kind="matrix", split="row", quantized=True),
            Parameter("linear_qkv", qkv, h, kind="matrix", split="column", quantized=True),
        ]
        if model.add_bias_linear:
            parameters.append(Parameter("linear_proj.bias", h))
        if model.add_bias_linear or model.add_qkv_bias:
            parameters.append(Parameter("linear_qkv.bias", qkv))
        if model.qk_layernorm:
            whole = model.qk_layernorm_across_heads
            parameters += self.norm_parameters(
                "q_layernorm", model.query_size if whole else model.kv_channels
            )
            parameters += self.norm_parameters("k_layernorm", model.kv_size if whole else model.kv_channels)
        if model.softmax_type == "learnable":
            parameters.append(Parameter("softmax_offset", model.num_attention_heads / tp))
        return parameters

    @property
    def head_sizes(self) -> tuple[int, int]:
        """Of a query or a key, and of a value."""
        return self.model.kv_channels, self.model.kv_channels

    def attention_flops(self, seq_length: int) -> float:
        return 2 * self.model.num_attention_heads * sum(self.head_sizes) * self._keys_met(seq_length)

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        sizes = self.sizes(batch)
        tensors = [
            *self.outer_tensors(batch, "attention", "attn_norm", "qkv_linear"),
            *self.core_tensors(batch),
        ]
        if self.model.qk_layernorm:
            tensors += [*self.norm_tensors(batch, sizes.query), *self.norm_tensors(batch, sizes.key)]
        return tensors

    def core_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """From the queries, keys and values to the projection's input."""
        kernels, context = batch.kernels, self.sizes(batch).context
        tensors = self._scored_tensors(batch) if kernels.keeps_scores else self._fused_tensors(batch)
        if kernels.quantization and not kernels.keeps_scores:  # the kernel's own output stays beside it
            tensors.append(SavedTensor("attention output", context, offload="core_attn"))
        return [*tensors, SavedTensor("context", context, batch.operand_dtype, offload="attn_proj")]

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        return [*self.norm_checkpoint(batch, "attn_norm"), *self._core_inputs(batch)]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        inner = in_module("core_attn", self.core(batch, backward=False))
        return in_graph("attn", [*self.outer_forward(batch), *self._rearranging(batch), *inner])

    def backward(self, batch: MicroBatch) -> list[Operation]:
        inner = self.core(batch, backward=True)
        return in_graph("attn", [*self.outer_backward(batch), *self._rearranging(batch), *inner])

    def core(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        return (self._scored_core if batch.kernels.keeps_scores else self._fused_core)(batch, backward)

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [Peak(self._score_bytes(batch))]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        sizes = self.sizes(batch)
        return [Peak(batch.hidden_bytes + 2 * self._score_bytes(batch) + 4 * (sizes.query + sizes.key))]

    def workspace_bytes(self, batch: MicroBatch) -> Array:
        """Megatron's own attention multiplies into a buffer that it keeps."""
        if batch.kernels.attention == "unfused" and not batch.kernels.transformer_engine:
            return 2 * self.sizes(batch).scores
        return 0

    def sizes(self, batch: MicroBatch) -> Sizes:
        model, (key_size, value_size) = self.model, self.head_sizes
        heads = model.num_attention_heads / batch.tp
        # With fewer query groups than ranks, each rank still works on a whole group.
        queries, keys = batch.tokens * heads, batch.tokens * np.maximum(model.num_query_groups / batch.tp, 1)
        return Sizes(
            heads=heads,
            query=queries * key_size,
            key=keys * key_size,
            value=keys * value_size,
            context=queries * value_size,
            scores=queries * batch.seq_length,
        )

    def _keys_met(self, seq_length: int) -> float:
        """By a query, on average over the sequence and over the layers."""
        model = self.model
        if model.masked_lm:
            return seq_length
        window = min(model.window_size or seq_length, seq_length)
        within_window = window * (1 - window / seq_length / 2)
        return model.windowed_share * within_window + (1 - model.windowed_share) * seq_length / 2

    def _score_bytes(self, batch: MicroBatch) -> Array:
        """Of one tensor of scores, where there is one."""
        if not batch.kernels.keeps_scores:
            return 0
        return (4 if batch.kernels.softmax_in_fp32 else 2) * self.sizes(batch).scores

    def _core_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        """As Megatron passes them: the values are a view that keeps the unrotated queries and keys alive."""
        sizes = self.sizes(batch)
        elements = {"qkv": sizes.query + 2 * sizes.key}
        if self.model.rotary:
            elements |= {"rotated query": sizes.query, "rotated key": sizes.key}
        return [SavedTensor(name, count, modules=CORE) for name, count in elements.items()]

    def _scored_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """These kernels repeat the keys and values for each query head."""
        kernels, sizes = batch.kernels, self.sizes(batch)
        dtype = Dtype.FLOAT if kernels.attention == "math" else Dtype.HALF
        scores = {"probabilities": Dtype.FLOAT if kernels.softmax_in_fp32 else dtype}
        if self.model.attention_dropout:
            mask = dtype if kernels.attention == "math" else Dtype.BYTE
            scores |= {"attention dropout mask": mask, "dropped probabilities": dtype}
        elif kernels.softmax_in_fp32:
            scores["narrowed probabilities"] = dtype
        inputs = self._operands(sizes.query, sizes.query, sizes.context, dtype)
        megatrons_own = kernels.attention == "unfused" and not kernels.transformer_engine
        if megatrons_own and self.model.kv_size == self.model.query_size and not self.model.mla:
            inputs = self._core_inputs(batch)  # nothing to repeat, so no copies
        return [
            *inputs,
            *(
                SavedTensor(name, sizes.scores, own, CORE, offload="core_attn")
                for name, own in scores.items()
            ),
        ]

    def _operands(
        self, query: Array, key: Array, value: Array, dtype: Dtype = Dtype.HALF
    ) -> list[SavedTensor]:
        elements = {"query": query, "key": key, "value": value}
        modules = ("mla_up_proj",) if self.model.mla else CORE  # whose checkpoint keeps these very tensors
        return [SavedTensor(name, n, dtype, modules, offload="core_attn") for name, n in elements.items()]

    def _fused_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        model, kernels, sizes = self.model, batch.kernels, self.sizes(batch)
        if kernels.fused or model.mla:
            tensors = self._operands(sizes.query, sizes.key, sizes.value)
        else:
            tensors = self._core_inputs(batch)
        if model.rotary and not self._fuses_rotation(batch):
            tensors.append(SavedTensor("cosines and sines", 4 * batch.seq_length * model.kv_channels))
        # The kernel keeps its output. The projection keeps the same tensor, unless it has to be rearranged
        # first: flash-attn's is batch first, and unpadded, and an all-to-all's is split by head.
        by_flash = (kernels.attention == "flash") & ((batch.samples > 1) | model.masked_lm)
        rearranged = np.where(batch.cp > 1, batch.all_to_all_ranks > 1, by_flash)
        return [
            *tensors,
            SavedTensor("kernel output", np.where(rearranged & (not kernels.quantization), sizes.context, 0)),
            SavedTensor("softmax statistics", batch.tokens * sizes.heads, Dtype.FLOAT),
        ]

    def _fuses_rotation(self, batch: MicroBatch) -> bool:
        """Megatron-LM turns the fusion off under YaRN."""
        return batch.kernels.rope_fusion and self.model.position_embedding_type != "yarn"

    def _rearranging(self, batch: MicroBatch) -> list[Operation]:
        """Splitting the queries, keys and values, then rotating and normalising the first two."""
        model, sizes, fused = self.model, self.sizes(batch), self._fuses_rotation(batch)
        passes, operators = 0, 2
        if model.rotary:
            passes += 1 if fused else UNFUSED_ROPE_PASSES
            operators += 3 if fused else UNFUSED_ROPE_OPERATORS
        if model.qk_layernorm:
            passes += 1 if batch.kernels.transformer_engine else 5
        moved = 4 * (sizes.query + 2 * sizes.key) + 4 * passes * (sizes.query + sizes.key)
        return [Stream("rearranging", moved), Launches("rearranging", operators)]

    def _scored_core(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        kernels, sizes = batch.kernels, self.sizes(batch)
        s, products, (key_size, value_size) = batch.seq_length, batch.samples * sizes.heads, self.head_sizes
        score_bytes = 6 if backward else 4  # that the softmax moves for each score
        if kernels.softmax_in_fp32:  # twice the bytes, and a cast each way
            score_bytes = 2 * score_bytes + 12
        if not kernels.softmax_fusion:  # the mask, and any scale, makes a pass of its own
            score_bytes += 12 if kernels.layer_scaling else 4
        if self.model.attention_dropout:
            score_bytes += 5
        repeats = 2 if backward else 1
        operations = [
            Matmul("scores", s, s, key_size, products, part=ATTENTION, repeats=repeats),
            Matmul("context", s, value_size, s, products, part=ATTENTION, repeats=repeats),
            Stream("softmax", score_bytes * sizes.scores + 4 * sizes.query, 3, part=ATTENTION),
            Launches("core attention", 6),
        ]
        if self.model.attention_dropout and not backward:
            operations.append(RandomDraws("dropout", sizes.scores))
        return operations

    def _fused_core(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        model, kernels, ring = self.model, batch.kernels, batch.ring_ranks
        queries = batch.tokens * self.sizes(batch).heads
        keys = self._keys_met(batch.seq_length) / ring
        cost = 1.0
        if backward:
            cost = DETERMINISTIC_BACKWARD_COST if kernels.deterministic else BACKWARD_COST
        flash = kernels.attention == "flash"
        work: list[Operation] = [
            FusedAttention("attention", queries, keys, sum(self.head_sizes) / 2, flash, repeats=cost * ring)
        ]
        if model.attention_dropout:  # the backward pass draws the same numbers again
            work.append(RandomDraws("dropout", queries * keys * ring))
        launches = Launches("core attention", 6 * batch.cp)
        if np.all(batch.cp == 1):
            return [*work, launches]
        return [*work, launches, *self._context_traffic(batch, work, backward)]

    def _context_traffic(self, batch: MicroBatch, work: list[Operation], backward: bool) -> list[Operation]:
        sizes, ring = self.sizes(batch), batch.ring_ranks
        keys_and_values = 2 * (sizes.key + sizes.value)
        copies = 2 if backward else 1  # their gradients travel with them
        transfer = partial(Transfer, group="context", part=CONTEXT)
        operations: list[Operation] = [
            transfer("heads", "gather", 4 * (sizes.query + sizes.key), ranks=batch.all_to_all_ranks, calls=4),
            transfer(
                "all keys",
                "gather",
                batch.cp * keys_and_values,
                repeats=np.where(batch.gathers_keys, copies, 0),
            ),
            transfer(
                "ring",
                "send",
                keys_and_values,
                beside=work,
                overlap=1 / ring / copies,
                repeats=copies * (ring - 1),
            ),
            Stream("merging outputs", 8 * sizes.query, 3, part=CONTEXT, repeats=ring - 1),
        ]
        if backward:
            operations.append(
                transfer("last gradient", "send", keys_and_values, repeats=np.minimum(ring - 1, 1))
            )
        return operations
