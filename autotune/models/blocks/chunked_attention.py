"""Llama 4's attention, in which a token attends only within its own chunk of the sequence."""

from typing import Self

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.layer_block import SizeRule
from autotune.models.costs import Launches, Operation, SavedTensor, Stream, in_graph
from autotune.models.trunk import LayerPattern, Size


class ChunkedAttention(Attention):
    """The fields have the names of Megatron-Bridge, whose layer folds the chunks into the batch."""

    section, switch, pattern = "chunked_attention", "attention_chunk_size", "nope_layer_interval"
    replaces = (Attention,)

    attention_chunk_size: Size
    # With 4, every fourth layer has full attention and no rotary positions. A list has a 1 for a chunked one.
    nope_layer_interval: LayerPattern | None = None
    qk_l2_norm: bool = False

    def in_each_layer(self) -> list[Self | None]:
        return [self if chunked else None for chunked in self.selected_layers()]

    def custom_parts(self) -> list[str]:
        return [*super().custom_parts(), "attention in chunks"]

    def size_rules(self) -> list[SizeRule]:
        rule = SizeRule(
            "context_parallel_size",
            "autotune cannot predict context parallelism over a sequence of several attention chunks.",
            lambda t: (t.cp > 1) & (t.job.seq_length > self.attention_chunk_size),
        )
        return [*super().size_rules(), rule]

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        sizes, tensors = self.sizes(batch), super().saved_tensors(batch)
        if self.qk_l2_norm:
            tensors.append(SavedTensor("L2 norm inputs", sizes.query + sizes.key))
        if self._is_folded(batch) and not batch.kernels.keeps_scores:
            tensors.append(SavedTensor("output in chunks", sizes.context, offload="core_attn"))
        return tensors

    def forward(self, batch: MicroBatch) -> list[Operation]:
        return [*super().forward(batch), *self._folding(batch)]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        return [*super().backward(batch), *self._folding(batch)]

    def scored_length(self, batch: MicroBatch) -> int:
        return min(batch.seq_length, self.attention_chunk_size)

    def _keys_met(self, seq_length: int) -> float:
        chunks, rest = divmod(seq_length, self.attention_chunk_size)
        return (chunks * self.attention_chunk_size**2 + rest**2) / (2 * seq_length)

    def _is_folded(self, batch: MicroBatch) -> bool:
        """A packed row is not copied. Its documents are cut at the chunks' ends."""
        return batch.seq_length > self.attention_chunk_size and not batch.table.job.packed

    def _folding(self, batch: MicroBatch) -> list[Operation]:
        sizes, folds = self.sizes(batch), self._is_folded(batch)
        moved = 4 * self.qk_l2_norm * (sizes.query + sizes.key) + 8 * folds * (sizes.query + sizes.key)
        kernels = 2 * self.qk_l2_norm + 4 * folds
        return in_graph("attn", [Stream("chunks", moved, kernels), Launches("chunks", kernels)])
