"""Mamba-2, as Megatron runs it on mamba-ssm's fused convolution and scan."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from autotune.models.block import MicroBatch, weight_gradient_bytes
from autotune.models.blocks.layer_block import SizeRule, has_letter, narrow, tensor_rule
from autotune.models.blocks.mixer import Mixer
from autotune.models.costs import (
    Array,
    Dtype,
    Operation,
    Parameter,
    Peak,
    SavedTensor,
    Sharding,
    in_graph,
)
from autotune.models.trunk import Size

# Megatron has no settings for these.
CHUNK, CONVOLUTION_WIDTH, EXPANSION = 128, 4, 2
FORWARD_KERNELS, BACKWARD_KERNELS = 10, 22


class Mamba(Mixer):
    section, letter = "mamba", "M"

    mamba_state_dim: Size = 128
    mamba_head_dim: Size = 64
    mamba_num_groups: Size = 8
    mamba_num_heads: Size | None = None  # without it, the heads are twice as wide as the hidden size in all

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.trunk.hybrid_layer_pattern:
            raise ValueError("Mamba layers need a hybrid_layer_pattern, in which M stands for one.")
        if not self.heads or self.heads % self.mamba_num_groups:
            raise ValueError(f"{self.heads} Mamba heads do not divide into {self.mamba_num_groups} groups.")
        return self

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        return super().from_megatron(values) if has_letter(values, cls) else None

    @property
    def heads(self) -> int:
        return self.mamba_num_heads or EXPANSION * self.trunk.hidden_size // self.mamba_head_dim

    @property
    def inner_size(self) -> int:
        return self.heads * self.mamba_head_dim

    @property
    def convolved_size(self) -> int:
        """The width of the scan's input, and of the two vectors that write and read each group's state."""
        return self.inner_size + 2 * self.mamba_num_groups * self.mamba_state_dim

    @property
    def projected_size(self) -> int:
        """The projection also makes the gate, and a step size for each head."""
        return self.convolved_size + self.inner_size + self.heads

    def size_rules(self) -> list[SizeRule]:
        groups = self.mamba_num_groups
        return [
            *super().size_rules(),
            tensor_rule(groups, f"Mamba's {groups} groups"),
            SizeRule(
                "context_parallel_size",
                f"Tensor times context parallelism must divide Mamba's {self.heads} heads, and must divide "
                f"its {groups} groups or be a multiple of them.",
                lambda t: (
                    (self.heads % (t.tp * t.cp) != 0)
                    | ((groups % (t.tp * t.cp) != 0) & (t.tp * t.cp % groups != 0))
                ),
            ),
        ]

    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        if real.tp == proxy.tp:
            return self
        return self.but(
            mamba_num_heads=narrow(self.heads, real.tp, proxy.tp),
            mamba_num_groups=narrow(self.mamba_num_groups, real.tp, proxy.tp),
        )

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        tp, (first, last) = sharding.tp, self.projections(sharding)
        return [
            Parameter("conv1d.weight", self.convolved_size / tp, CONVOLUTION_WIDTH),
            Parameter("conv1d.bias", self.convolved_size / tp),
            *(Parameter(name, self.heads / tp) for name in ("dt_bias", "A_log", "D")),
            *self.outer_parameters("norm"),
            first,
            Parameter("gated_norm.weight", self.inner_size / tp),
            last,
        ]

    def attention_flops(self, seq_length: int) -> float:
        """A chunk's tokens attend to each other, and they read and write the state between chunks."""
        scores = 2 * CHUNK * self.mamba_num_groups * self.mamba_state_dim
        return scores + self.inner_size * (2 * CHUNK + 4 * self.mamba_state_dim)

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """The backward pass computes the convolution and the states again."""
        share = self.share(batch)
        inner = share * self.inner_size
        return [
            *self.outer_tensors(batch, "mamba", None),
            SavedTensor("projection", share * self.projected_size + self._repeated_groups(batch)),
            SavedTensor("scan output", inner),
            SavedTensor("gated output", inner),
            SavedTensor("gated norm statistics", share * self.mamba_num_groups, Dtype.FLOAT),
            SavedTensor("gated norm output", inner, batch.operand_dtype, input_of=("out_proj",)),
        ]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        convolved, inner, states = self._elements(batch)
        # The convolution reads and writes its channels, and two kernels of the scan read them. The states are
        # written in fp32, passed along the chunks into 16 bits, and read. Then come the gate and the norm.
        moved = 8 * convolved + 12 * states + 10 * inner
        return in_graph("mamba", [*self.outer_forward(batch), *self._scan(batch, moved, backward=False)])

    def backward(self, batch: MicroBatch) -> list[Operation]:
        convolved, inner, states = self._elements(batch)
        # The states and their gradients are both made and passed along, and four kernels read them.
        moved = 24 * convolved + 36 * states + 26 * inner
        return in_graph("mamba", [*self.outer_backward(batch), *self._scan(batch, moved, backward=True)])

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        convolved, inner, states = self._elements(batch)
        return [Peak(2 * convolved + 6 * states - 6 * inner), Peak(batch.gathered_bytes + batch.hidden_bytes)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        convolved, inner, states = self._elements(batch)
        projection = 2 * (self.share(batch) * self.projected_size + self._repeated_groups(batch))
        freed = (2 + batch.operand_dtype) * inner  # the gated norm's input and output
        in_scan = projection + 4 * convolved + 6 * inner + 12 * states - freed
        in_out_proj = 2 * inner + weight_gradient_bytes(batch, self.projections(batch.sharding)[1])
        return [Peak(batch.hidden_bytes + np.maximum(in_scan, in_out_proj))]

    def _repeated_groups(self, batch: MicroBatch) -> Array:
        """Returns the extra elements that a rank holds because its groups are copies.

        With fewer groups than ranks, context parallelism gives several ranks a copy of each.
        """
        copies = np.maximum(batch.tp * batch.cp / self.mamba_num_groups, 1)
        return (copies - 1) * self.share(batch) * (self.convolved_size - self.inner_size)

    def _elements(self, batch: MicroBatch) -> tuple[Array, Array, Array]:
        """Returns the elements of the convolution, of the scan's output, and of the chunks' states."""
        inner = self.share(batch) * self.inner_size
        convolved = self.share(batch) * self.convolved_size + self._repeated_groups(batch)
        return convolved, inner, inner * self.mamba_state_dim / CHUNK

    def _scan(self, batch: MicroBatch, moved: Array, backward: bool) -> list[Operation]:
        kernels = BACKWARD_KERNELS if backward else FORWARD_KERNELS
        return self.recurrence(batch, self.heads, moved, kernels, backward)
