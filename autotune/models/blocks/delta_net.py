"""Gated DeltaNet, the linear attention of Qwen3-Next, as Megatron runs it on flash-linear-attention."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.layer_block import VARIANT, SizeRule, has_letter, narrow, tensor_rule
from autotune.models.blocks.mixer import Mixer
from autotune.models.costs import (
    Array,
    Dtype,
    Launches,
    Operation,
    Parameter,
    Peak,
    SavedTensor,
    Sharding,
    Stream,
    in_graph,
    in_module,
)
from autotune.models.settings import Setting
from autotune.models.trunk import LayerPattern, Size

NORM_OUT = "gdn_norm_out"
VARIANT_NAMES = ("gated_delta_net", "gdn")  # Every release takes the first.
CHUNK = 64
FORWARD_KERNELS, BACKWARD_KERNELS = 16, 24


class _Elements(NamedTuple):
    """The elements of each tensor in one rank's micro batch."""

    convolved: Array
    key: Array  # after each key head is repeated for its value heads. The queries have as many
    value: Array
    scores: Array  # between the tokens of each chunk
    states: Array  # one for each chunk


class GatedDeltaNet(Mixer):
    section, pattern, letter = "gdn", "linear_attention_freq", "G"
    replaces = (Attention,)
    recompute_modules = (NORM_OUT,)

    linear_attention_freq: LayerPattern | None = None  # A hybrid's pattern takes its place.
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    @model_validator(mode="after")
    def _check(self) -> Self:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ValueError(f"DeltaNet's {values} value heads are not a multiple of its {keys} key heads.")
        if not (self.linear_attention_freq or self.trunk.hybrid_layer_pattern):
            raise ValueError("Gated DeltaNet needs a linear_attention_freq, or a hybrid_layer_pattern.")
        if self.trunk.masked_lm:
            raise ValueError("Gated DeltaNet needs a GPT-style model.")
        return self

    def selected_layers(self) -> list[bool]:
        return (
            [True] * self.trunk.num_layers if self.trunk.hybrid_layer_pattern else super().selected_layers()
        )

    @staticmethod
    def frequency_selects(layer: int, frequency: int) -> bool:
        """Returns whether a layer has DeltaNet.

        With a frequency of 4, every fourth layer has attention and the others have DeltaNet.
        """
        return (layer + 1) % frequency != 0

    @classmethod
    def megatron_settings(cls) -> dict[str, Setting]:
        return {VARIANT: Setting("word")} | super().megatron_settings()

    def to_megatron(self) -> dict[str, Any]:
        return super().to_megatron() | {VARIANT: VARIANT_NAMES[0] if self.linear_attention_freq else None}

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        if values[VARIANT] in VARIANT_NAMES:
            return super().from_megatron(values)
        in_pattern = has_letter(values, cls)
        return super().from_megatron({**values, "linear_attention_freq": None}) if in_pattern else None

    @property
    def inner_size(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def convolved_size(self) -> int:
        """The width of the queries, keys and values."""
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.inner_size

    @property
    def projected_size(self) -> int:
        """The projection also makes the output's gate, and each head's decay and rate of writing."""
        return self.convolved_size + self.inner_size + 2 * self.linear_num_value_heads

    def size_rules(self) -> list[SizeRule]:
        heads = self.linear_num_key_heads
        return [
            *super().size_rules(),
            tensor_rule(heads, f"DeltaNet's {heads} key heads"),
            SizeRule(
                "context_parallel_size",
                f"Tensor times context parallelism must divide DeltaNet's {heads} key heads.",
                lambda t: heads % (t.tp * t.cp) != 0,
            ),
            SizeRule(
                "deterministic_mode",
                "In deterministic mode, DeltaNet cannot take packed rows.",
                lambda t: t["deterministic_mode"] & t.job.packed,
            ),
            SizeRule(
                "recompute_modules",
                f"Megatron recomputes {NORM_OUT} only under --experimental-attention-variant.",
                lambda t: t.recomputes(NORM_OUT) & (self.linear_attention_freq is None),
            ),
        ]

    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        return self.but(
            linear_num_key_heads=narrow(self.linear_num_key_heads, real.tp, proxy.tp),
            linear_num_value_heads=narrow(self.linear_num_value_heads, real.tp, proxy.tp),
        )

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        first, last = self.projections(sharding)
        return [
            *(Parameter(name, self.linear_num_value_heads / sharding.tp) for name in ("dt_bias", "A_log")),
            *self.outer_parameters("input_layernorm"),
            first,
            Parameter("conv1d.weight", self.convolved_size / sharding.tp, self.linear_conv_kernel_dim),
            *self.norm_parameters("out_norm", self.linear_value_head_dim),
            last,
        ]

    def attention_flops(self, seq_length: int) -> float:
        """Five products stay inside a chunk, and three read or write the state between chunks."""
        key, value = self.linear_key_head_dim, self.linear_value_head_dim
        return self.linear_num_value_heads * (2 * CHUNK * (3 * key + 2 * value) + 6 * key * value)

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        n, heads = self._elements(batch), self.share(batch) * self.linear_num_value_heads
        output = SavedTensor(
            "gated output", n.value, batch.operand_dtype, (NORM_OUT,), input_of=("out_proj",)
        )
        return [
            *self.outer_tensors(batch, "attention", None),
            SavedTensor("projection", self.share(batch) * self.projected_size),
            SavedTensor("normalised queries and keys", n.convolved - n.value),
            *self._rule_tensors(batch),
            SavedTensor("decays, rates and norm statistics", 6 * heads, Dtype.FLOAT),
            SavedTensor("rule output", n.value),
            SavedTensor("gate", n.value),
            SavedTensor("normalised output", n.value, modules=(NORM_OUT,)),
            output,
        ]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        n = self._elements(batch)
        # The convolution, the L2 norm and the copies of the heads come first. The rule then writes and reads
        # the chunks' triangular systems, their solutions for the keys and values, and the states.
        moved = 10 * n.convolved + 20 * n.key + 14 * n.value + 12 * n.scores + 4 * n.states
        gating = in_module(NORM_OUT, [Stream("gated norm", 14 * n.value, 3), Launches("gated norm", 3)])
        return in_graph("attn", [*self.outer_forward(batch), *self._rule(batch, moved, False), *gating])

    def backward(self, batch: MicroBatch) -> list[Operation]:
        n = self._elements(batch)
        # The solutions and the states are computed again, and the states have gradients of their own.
        moved = 24 * n.convolved + 52 * n.key + 36 * n.value + 6 * n.scores + 8 * n.states
        gating = [Stream("gated norm", 16 * n.value, 3), Launches("gated norm", 3)]
        return in_graph("attn", [*self.outer_backward(batch), *self._rule(batch, moved, True), *gating])

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        n = self._elements(batch)
        return [Peak(2 * (n.convolved + n.key + n.states)), Peak(batch.gathered_bytes + batch.hidden_bytes)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        n = self._elements(batch)
        freed = (6 + batch.operand_dtype) * n.value  # everything after the rule
        return [Peak(batch.hidden_bytes + 4 * n.states + 10 * n.key + 12 * n.value - freed)]

    def _elements(self, batch: MicroBatch) -> _Elements:
        share = self.share(batch)
        heads, key = share * self.linear_num_value_heads, self.linear_key_head_dim
        value = share * self.inner_size
        return _Elements(share * self.convolved_size, heads * key, value, heads * CHUNK, value * key / CHUNK)

    def _rule_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        n = self._elements(batch)
        if not batch.kernels.deterministic:
            return [SavedTensor("rule inputs", 2 * n.key + n.value), SavedTensor("chunk systems", n.scores)]
        # Megatron then runs the rule in plain PyTorch, in fp32. It solves each chunk's system a row at a
        # time, and keeps a copy of all the rows before.
        steps = 7 * n.key + 3 * n.value + (6 + CHUNK / 3) * n.scores + n.states
        return [SavedTensor("convolution", 2 * n.convolved), SavedTensor("rule steps", steps, Dtype.FLOAT)]

    def _rule(self, batch: MicroBatch, moved: Array, backward: bool) -> list[Operation]:
        kernels = BACKWARD_KERNELS if backward else FORWARD_KERNELS
        if batch.kernels.deterministic:  # It loops in Python, over the rows of a chunk and over the chunks.
            kernels += 3 * CHUNK + 8 * math.ceil(batch.seq_length / CHUNK)
            moved = moved + 4 * sum(tensor.size for tensor in self._rule_tensors(batch))
        return self.recurrence(batch, self.linear_num_value_heads, moved, kernels, backward)
