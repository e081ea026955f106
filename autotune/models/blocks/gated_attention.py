"""Attention whose output passes through a sigmoid gate, as in Qwen3-Next."""

from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import model_validator

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import Attention
from autotune.models.costs import Launches, Operation, SavedTensor, Stream, in_graph


class GatedAttention(Attention):
    section, switch = "gated_attention", "attention_output_gate"
    replaces = (Attention,)

    attention_output_gate: bool = False

    @model_validator(mode="after")
    def _check_gate(self) -> Self:
        if not self.attention_output_gate:
            raise ValueError("It needs attention_output_gate: true. Leave the section out for no gate.")
        return self

    @property
    def qkv_size(self) -> int:
        """The same linear layer makes the gate, which is as wide as the queries."""
        return super().qkv_size + self.query_size

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """The gate is compiled, so it keeps only its two inputs. The projection keeps its output."""
        sizes = self.sizes(batch)
        context = sizes.context
        # With one query group on a rank, the gate is a view that keeps the linear layer's whole output.
        gate = np.where(self.num_query_groups > batch.tp, context, 2 * (context + sizes.key))
        replaced = ("context", "attention output")
        gated = SavedTensor("gated output", context, batch.operand_dtype, offload="attn_proj")
        return [
            *(tensor for tensor in super().saved_tensors(batch) if tensor.name not in replaced),
            SavedTensor("context", context),
            SavedTensor("gate", gate),
            replace(gated, input_of=("linear_proj",)),
        ]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        return [*super().forward(batch), *self._gating(batch, passes=5)]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        return [*super().backward(batch), *self._gating(batch, passes=7)]

    def _gating(self, batch: MicroBatch, passes: int) -> list[Operation]:
        moved = 2 * passes * self.sizes(batch).context
        return in_graph("attn", [Stream("gate", moved, 2), Launches("gate", 2)])
