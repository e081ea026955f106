"""Holds what Mamba and DeltaNet share: a recurrence over the sequence, between two linear layers."""

from abc import abstractmethod

import numpy as np

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import BACKWARD_COST
from autotune.models.blocks.layer_block import SizeRule, engine_rule
from autotune.models.blocks.residual import ResidualBlock
from autotune.models.costs import (
    ATTENTION,
    CONTEXT,
    Array,
    FusedAttention,
    Launches,
    Operation,
    Parameter,
    Sharding,
    Stream,
    Transfer,
)

# The speed of the recurrences' Triton kernels, relative to the other kernels that are not tuned to their
# shapes. `benchmarks/hybrids.py` fits and cross-validates it.
RECURRENCE_SPEED = 0.5


class Mixer(ResidualBlock):
    """Its cost grows only in proportion to the sequence, so packed documents cost as much as one long one.

    Under context parallelism, an all-to-all gives each rank the whole sequence for some of the heads.
    """

    fusable_norm = True

    @property
    @abstractmethod
    def projected_size(self) -> int:
        """The width of the first linear layer's output."""

    @property
    @abstractmethod
    def inner_size(self) -> int:
        """The width of the recurrence's output."""

    def projections(self, sharding: Sharding) -> tuple[Parameter, Parameter]:
        h, tp = self.trunk.hidden_size, sharding.tp
        return (
            Parameter("in_proj", self.projected_size / tp, h, kind="matrix", split="column", quantized=True),
            Parameter("out_proj", h, self.inner_size / tp, kind="matrix", split="row", quantized=True),
        )

    def size_rules(self) -> list[SizeRule]:
        return [engine_rule("Mamba and DeltaNet layers")]

    @staticmethod
    def share(batch: MicroBatch) -> Array:
        """Multiplies a width into the number of elements that one rank has."""
        return batch.tokens / batch.tp

    def recurrence(
        self, batch: MicroBatch, heads: int, moved: Array, kernels: int, backward: bool
    ) -> list[Operation]:
        """Returns kernels that move `moved` bytes. The products in their chunks run as flash-attn 2's do."""
        queries, head_size = self.share(batch) * heads, self.inner_size / heads
        keys = self.attention_flops(batch.seq_length) / (4 * self.inner_size)
        repeats = BACKWARD_COST if backward else 1
        return [
            FusedAttention("recurrence", queries, keys, head_size, True, repeats=repeats),
            Stream("recurrence", moved / RECURRENCE_SPEED, kernels, part=ATTENTION),
            Launches("recurrence", kernels),
            *self._rearranging(batch),
        ]

    def _rearranging(self, batch: MicroBatch) -> list[Operation]:
        """Returns the transposes into the kernels' batch-first order, and context parallelism's exchanges."""
        size = 2 * self.share(batch) * (self.projected_size + self.inner_size)
        exchanges = np.where(batch.cp > 1, 1, 0)
        return [
            Stream("transposes", 2 * size, 2, repeats=np.where(batch.samples > 1, 1, 0)),
            Transfer("heads", "all_to_all", size, "context", part=CONTEXT),
            # Each is packed before it is sent, and its tokens are put back in order afterwards.
            Stream("reordering", 6 * size, 12, part=CONTEXT, repeats=exchanges),
            Launches("reordering", 12 * exchanges),
        ]
