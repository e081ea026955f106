"""Self-attention, with grouped queries and context parallelism."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from autotune.models.block import MicroBatch
from autotune.models.blocks.layer_block import SizeRule, narrow, tensor_rule
from autotune.models.blocks.residual import ResidualBlock
from autotune.models.config_keys import ConfigKeys, Json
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
from autotune.models.settings import Setting
from autotune.models.trunk import LayerPattern, Probability, Size

CORE = ("core_attn",)
# The backward kernel's time as a multiple of the forward kernel's: it repeats one of the two products and
# adds four. In deterministic mode it cannot use atomics to add up the queries' gradient.
BACKWARD_COST, DETERMINISTIC_BACKWARD_COST = 2.6, 3.5
# An unfused rotation makes this many passes over the queries and keys, and issues this many operators.
UNFUSED_ROPE_PASSES, UNFUSED_ROPE_OPERATORS = 5, 12
# Transformer Engine's unfused attention builds its s x s mask from int32 positions in every call. This is
# the bytes that it moves for each element, and its number of small operators.
MASK_BYTES, MASK_OPERATORS = 40, 12


class Sizes(NamedTuple):
    """The number of heads on one rank, and the elements of each tensor in one micro batch there."""

    heads: Array
    query: Array
    key: Array
    value: Array
    context: Array
    scores: Array


class Attention(ResidualBlock):
    pattern, letter = "window_attn_skip_freq", "*"
    recompute_modules: ClassVar[tuple[str, ...]] = ("core_attn", "layernorm")
    offload_modules: ClassVar[tuple[str, ...]] = ("attn_norm", "qkv_linear", "core_attn", "attn_proj")
    fusable_norm = True
    has_qkv_tensor: ClassVar[bool] = True  # one linear layer makes the queries, keys and values
    operand_modules: ClassVar[tuple[str, ...]] = CORE  # recomputing these drops the kernel's three inputs

    num_attention_heads: Size
    num_query_groups: Size
    kv_channels: Size
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    qk_layernorm_across_heads: bool = False  # Megatron has no setting for this
    attention_dropout: Probability = 0.0
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] = "vanilla"
    window_size: Size | None = None  # how many earlier tokens a query attends to; None in a full layer
    window_attn_skip_freq: LayerPattern | None = None  # selects the layers with a window; None selects all

    @model_validator(mode="before")
    @classmethod
    def _derive_sizes(cls, data: Any) -> Any:
        try:
            hidden, heads = data["trunk"].hidden_size, int(data["num_attention_heads"])
            width, rest = divmod(hidden, heads)
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return data  # Field validation then names the fault.
        if rest and data.get("kv_channels") is None:
            raise ValueError(f"The hidden size {hidden} is not a multiple of the {heads} attention heads.")
        derived = {"num_query_groups": heads, "kv_channels": width}
        return data | {key: value for key, value in derived.items() if data.get(key) is None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        heads, groups = self.num_attention_heads, self.num_query_groups
        if heads % groups:
            raise ValueError(f"{heads} heads do not divide into {groups} query groups.")
        if self.window_size and self.trunk.masked_lm:
            raise ValueError("A sliding window needs a GPT-style model.")
        return self

    def in_each_layer(self) -> Sequence[Self | None]:
        full = self.but(window_size=None)
        return [self if windowed else full for windowed in self.selected_layers()]

    @staticmethod
    def frequency_selects(layer: int, frequency: int) -> bool:
        """Returns whether a layer has a sliding window.

        With a frequency of 4, every fourth layer has full attention and the others have a window.
        """
        return (layer + 1) % frequency != 0

    def custom_parts(self) -> list[str]:
        return ["one norm across all heads' queries and keys"] if self.qk_layernorm_across_heads else []

    @classmethod
    def megatron_settings(cls) -> dict[str, Setting]:
        settings = super().megatron_settings()
        settings.pop("qk_layernorm_across_heads", None)
        return settings | {"attention_dropout": Setting("number", 0.1), "window_size": Setting("counts")}

    def to_megatron(self) -> dict[str, Any]:
        """Megatron's window has two sides: the tokens before the query, and those after it."""
        return super().to_megatron() | {"window_size": self.window_size and (self.window_size, 0)}

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        before, _ = values["window_size"] or (-1, 0)
        no_window = dict.fromkeys(("window_size", "window_attn_skip_freq"))
        return super().from_megatron({**values, **(no_window if before == -1 else {"window_size": before})})

    def size_rules(self) -> list[SizeRule]:
        heads, groups = self.num_attention_heads, self.num_query_groups
        return [
            tensor_rule(heads, f"the {heads} attention heads"),
            SizeRule(
                "tensor_model_parallel_size",
                f"Tensor parallelism must divide the {groups} query groups, "
                "or be a multiple of them that divides their width.",
                lambda t: (groups % t.tp != 0) & ((t.tp % groups != 0) | (2 * self.kv_size % t.tp != 0)),
            ),
            SizeRule(
                "cp_comm_type",
                "An all-to-all must divide the query groups of a tensor-parallel rank.",
                lambda t: np.maximum(groups // t.tp, 1) % t.all_to_all_ranks != 0,
            ),
        ]

    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        return self.but(
            num_attention_heads=narrow(self.num_attention_heads, real.tp, proxy.tp),
            num_query_groups=narrow(self.num_query_groups, real.tp, proxy.tp),
        )

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.kv_channels

    @property
    def kv_size(self) -> int:
        """The width of the keys, which is also the width of the values."""
        return self.num_query_groups * self.kv_channels

    @property
    def qkv_size(self) -> int:
        return self.query_size + 2 * self.kv_size

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        h, tp = self.trunk.hidden_size, sharding.tp
        qkv = self.qkv_size / tp
        parameters = [
            *self.outer_parameters("input_layernorm"),
            Parameter("linear_proj", h, self.query_size / tp, kind="matrix", split="row", quantized=True),
            Parameter("linear_qkv", qkv, h, kind="matrix", split="column", quantized=True),
        ]
        if self.trunk.add_bias_linear:
            parameters.append(Parameter("linear_proj.bias", h))
        if self.trunk.add_bias_linear or self.add_qkv_bias:
            parameters.append(Parameter("linear_qkv.bias", qkv))
        if self.qk_layernorm:
            whole = self.qk_layernorm_across_heads
            parameters += self.norm_parameters("q_layernorm", self.query_size if whole else self.kv_channels)
            parameters += self.norm_parameters("k_layernorm", self.kv_size if whole else self.kv_channels)
        if self.softmax_type == "learnable":
            parameters.append(Parameter("softmax_offset", self.num_attention_heads / tp))
        return parameters

    @property
    def head_sizes(self) -> tuple[int, int]:
        """The size of one head's query or key, and the size of its value."""
        return self.kv_channels, self.kv_channels

    def attention_flops(self, seq_length: int) -> float:
        return 2 * self.num_attention_heads * sum(self.head_sizes) * self._keys_met(seq_length)

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        sizes = self.sizes(batch)
        tensors = [
            *self.outer_tensors(batch, "attention", "attn_norm", "qkv_linear"),
            *self.core_tensors(batch),
        ]
        if self.qk_layernorm:
            tensors += [*self.norm_tensors(batch, sizes.query), *self.norm_tensors(batch, sizes.key)]
        return tensors

    def core_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns the saved tensors from the queries, keys and values up to the projection's input."""
        kernels, context = batch.kernels, self.sizes(batch).context
        tensors = self._scored_tensors(batch) if kernels.keeps_scores else self._fused_tensors(batch)
        saved = SavedTensor("context", context, batch.operand_dtype, offload="attn_proj")
        if kernels.keeps_scores:
            return [*tensors, replace(saved, input_of=("linear_proj",))]
        if batch.frozen:  # The kernel keeps its output, and an adapter keeps the same tensor.
            adapted = "linear_proj" in batch.table.job.lora.targets
            return [*tensors, replace(saved, dtype=Dtype.HALF, modules=() if adapted else CORE)]
        if kernels.quantization:  # The kernel also saves its unquantized output.
            tensors.append(SavedTensor("attention output", context, offload="core_attn"))
        return [*tensors, saved]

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
        """Megatron's own attention computes the scores in a buffer that it never frees."""
        if batch.kernels.attention == "unfused" and not batch.kernels.transformer_engine:
            return 2 * self.sizes(batch).scores
        return 0

    def idle_bytes(self, batch: MicroBatch) -> Array:
        """The keys and values that NCCL passes round a context-parallel ring stay reserved."""
        sizes = self.sizes(batch)
        return (batch.table.ring_ranks - 1) * 2 * (sizes.key + sizes.value)

    def sizes(self, batch: MicroBatch) -> Sizes:
        key_size, value_size = self.head_sizes
        heads = self.num_attention_heads / batch.tp
        # With fewer query groups than ranks, each rank still works on a whole group.
        queries, keys = batch.tokens * heads, batch.tokens * np.maximum(self.num_query_groups / batch.tp, 1)
        return Sizes(
            heads=heads,
            query=queries * key_size,
            key=keys * key_size,
            value=keys * value_size,
            context=queries * value_size,
            scores=queries * self.scored_length(batch),
        )

    def scored_length(self, batch: MicroBatch) -> int:
        """Returns the number of scores for each query, in a kernel that stores them."""
        return batch.seq_length

    def _keys_met(self, seq_length: int) -> float:
        """Returns the number of keys that a query attends to, on average over the sequence."""
        if self.trunk.masked_lm:
            return seq_length
        window = min(self.window_size or seq_length, seq_length)
        return window * (1 - window / seq_length / 2)

    def _keys_in_row(self, batch: MicroBatch) -> float:
        """Returns the mean of `_keys_met` over a row's tokens.

        A kernel skips the pairs across packed documents. Transformer Engine's also skips what a padding mask
        hides, but a causal model has no such mask.
        """
        job = batch.table.job
        if not (job.packed or (self.trunk.masked_lm and batch.kernels.transformer_engine)):
            return self._keys_met(batch.seq_length)
        return job.real_share * job.mean_over_tokens(self._keys_met)

    def _score_bytes(self, batch: MicroBatch) -> Array:
        """Returns the size of one tensor of attention scores, or 0 for a kernel that stores none."""
        if not batch.kernels.keeps_scores:
            return 0
        return np.where(self._softmax_in_fp32(batch), 4, 2) * self.sizes(batch).scores

    def _lacks_softmax_kernel(self, batch: MicroBatch) -> Array:
        """Transformer Engine's softmax kernel takes only some sizes. Others get PyTorch's, in fp32."""
        fits = (batch.samples * self.sizes(batch).heads % 4 == 0) & (batch.seq_length < 16384)
        return np.logical_not(fits) & batch.kernels.transformer_engine

    def _softmax_in_fp32(self, batch: MicroBatch) -> Array:
        return self._lacks_softmax_kernel(batch) | batch.kernels.softmax_in_fp32

    def _core_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns the inputs as Megatron passes them. The values are a view that keeps all of `qkv` alive."""
        sizes = self.sizes(batch)
        elements = {"qkv": sizes.query + 2 * sizes.key}
        if self.trunk.rotary:
            elements |= {"rotated query": sizes.query, "rotated key": sizes.key}
        return [SavedTensor(name, count, modules=CORE) for name, count in elements.items()]

    def _scored_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns what the kernels that store their scores save. They repeat keys and values per head."""
        kernels, sizes = batch.kernels, self.sizes(batch)
        dtype = Dtype.FLOAT if kernels.attention == "math" else Dtype.HALF
        in_fp32 = self._softmax_in_fp32(batch)
        scores: dict[str, Array] = {"probabilities": np.where(in_fp32, Dtype.FLOAT, dtype)}
        if self.attention_dropout:
            mask = dtype if kernels.attention == "math" else Dtype.BYTE
            scores |= {"attention dropout mask": mask, "dropped probabilities": dtype}
        else:
            scores["narrowed probabilities"] = np.where(in_fp32, dtype, 0)
        inputs = self._operands(sizes.query, sizes.query, sizes.context, dtype)
        megatrons_own = kernels.attention == "unfused" and not kernels.transformer_engine
        if megatrons_own and self.kv_size == self.query_size and self.has_qkv_tensor:
            inputs = self._core_inputs(batch)  # There is nothing to repeat, so it makes no copies.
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
        modules = self.operand_modules
        return [SavedTensor(name, n, dtype, modules, offload="core_attn") for name, n in elements.items()]

    def _fused_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        kernels, sizes = batch.kernels, self.sizes(batch)
        if kernels.fused or not self.has_qkv_tensor:
            tensors = self._operands(sizes.query, sizes.key, sizes.value)
        else:
            tensors = self._core_inputs(batch)
        if self.trunk.rotary and not self._fuses_rotation(batch):
            tensors.append(SavedTensor("cosines and sines", 4 * batch.seq_length * self.kv_channels))
        # The kernel keeps its output. The projection keeps the same tensor, unless it has to be rearranged
        # first: flash-attn's is batch first, and unpadded, and an all-to-all's is split by head.
        unpacked_flash = kernels.attention == "flash" and not batch.table.job.packed
        by_flash = unpacked_flash & ((batch.samples > 1) | self.trunk.masked_lm)
        rearranged = np.where(batch.cp > 1, batch.table.all_to_all_ranks > 1, by_flash)
        return [
            *tensors,
            SavedTensor("kernel output", np.where(rearranged & (not kernels.quantization), sizes.context, 0)),
            SavedTensor("softmax statistics", batch.tokens * sizes.heads, Dtype.FLOAT),
        ]

    def _fuses_rotation(self, batch: MicroBatch) -> bool:
        """Megatron-LM turns the fusion off under YaRN."""
        return batch.kernels.rope_fusion and self.trunk.position_embedding_type != "yarn"

    def _rearranging(self, batch: MicroBatch) -> list[Operation]:
        """Returns the operations that split `qkv`, and then rotate and normalise the queries and keys."""
        sizes, fused = self.sizes(batch), self._fuses_rotation(batch)
        passes, operators = 0, 2
        if self.trunk.rotary:
            passes += 1 if fused else UNFUSED_ROPE_PASSES
            operators += 3 if fused else UNFUSED_ROPE_OPERATORS
        if self.qk_layernorm:
            passes += 1 if batch.kernels.transformer_engine else 5
        moved = 4 * (sizes.query + 2 * sizes.key) + 4 * passes * (sizes.query + sizes.key)
        return [Stream("rearranging", moved), Launches("rearranging", operators)]

    def _scored_core(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        kernels, sizes = batch.kernels, self.sizes(batch)
        s, products, (key_size, value_size) = batch.seq_length, batch.samples * sizes.heads, self.head_sizes
        score_bytes: Array = 6 if backward else 4  # the bytes that the softmax moves for each score
        # In fp32 it moves twice the bytes, and there is a cast each way.
        score_bytes = score_bytes + np.where(self._softmax_in_fp32(batch), score_bytes + 12, 0)
        if kernels.softmax_fusion:  # Without the kernel, the mask makes a pass of its own in fp32.
            score_bytes += np.where(self._lacks_softmax_kernel(batch), 8, 0)
        else:  # the mask, and any scale, makes a pass of its own
            score_bytes += 12 if kernels.layer_scaling else 4
        if self.attention_dropout:
            score_bytes += 5
        repeats = 2 if backward else 1
        operations = [
            Matmul(
                "scores", s, self.scored_length(batch), key_size, products, part=ATTENTION, repeats=repeats
            ),
            Matmul(
                "context", s, value_size, self.scored_length(batch), products, part=ATTENTION, repeats=repeats
            ),
            Stream("softmax", score_bytes * sizes.scores + 4 * sizes.query, 3, part=ATTENTION),
            Launches("core attention", 6),
        ]
        if self.attention_dropout and not backward:
            operations.append(RandomDraws("dropout", sizes.scores))
        if kernels.transformer_engine and not backward:
            operations += [
                Stream("mask", MASK_BYTES * s * s, MASK_OPERATORS, part=ATTENTION),
                Launches("mask", MASK_OPERATORS / 2),
            ]
        return operations

    def _fused_core(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        kernels, ring = batch.kernels, batch.table.ring_ranks
        queries = batch.tokens * self.sizes(batch).heads
        keys = self._keys_in_row(batch) / ring
        cost = 1.0
        if backward:
            cost = DETERMINISTIC_BACKWARD_COST if kernels.deterministic else BACKWARD_COST
        flash = kernels.attention == "flash"
        work: list[Operation] = [
            FusedAttention("attention", queries, keys, sum(self.head_sizes) / 2, flash, repeats=cost * ring)
        ]
        if self.attention_dropout:  # the backward pass draws the same numbers again
            work.append(RandomDraws("dropout", queries * keys * ring))
        launches = Launches("core attention", 6 * batch.cp)
        if np.all(batch.cp == 1):
            return [*work, launches]
        return [*work, launches, *self._context_traffic(batch, work, backward)]

    def _context_traffic(self, batch: MicroBatch, work: list[Operation], backward: bool) -> list[Operation]:
        sizes, ring = self.sizes(batch), batch.table.ring_ranks
        keys_and_values = 2 * (sizes.key + sizes.value)
        copies = 2 if backward else 1  # The gradients of the keys and values travel with them.
        # Each step round the ring copies halves of its inputs, and adds its results to the totals. The
        # backward kernel also clears and narrows an fp32 gradient of the queries.
        merged = 8 * sizes.query + keys_and_values / 2
        if backward:
            merged = 22 * sizes.query + 4 * keys_and_values
        transfer = partial(Transfer, group="context", part=CONTEXT)
        operations: list[Operation] = [
            transfer(
                "heads", "gather", 4 * (sizes.query + sizes.key), ranks=batch.table.all_to_all_ranks, calls=4
            ),
            transfer(
                "all keys",
                "gather",
                batch.cp * keys_and_values,
                repeats=np.where(batch.table.equals("cp_comm_type", "all_gather"), copies, 0),
            ),
            transfer(
                "ring",
                "send",
                keys_and_values,
                beside=work,
                overlap=1 / ring / copies,
                repeats=copies * (ring - 1),
            ),
            Stream("merging outputs", merged, 3, part=CONTEXT, repeats=ring - 1),
        ]
        if backward:
            operations.append(
                transfer("last gradient", "send", keys_and_values, repeats=np.minimum(ring - 1, 1))
            )
        return operations


def hf_window(config: ConfigKeys, pattern: int | list[int] | None = None) -> Json:
    """Reads a Hugging Face config's sliding window, whose size there includes the query's own token."""
    kinds, window = config.get("layer_types"), config.get("sliding_window")
    if set(kinds or ()) - {"sliding_attention", "full_attention"}:
        config.reject("layer_types")
    if not (config.get("use_sliding_window", True) and window):
        return {}
    if kinds is not None:
        pattern = [int(kind == "sliding_attention") for kind in kinds]
    return {"window_size": window - 1, "window_attn_skip_freq": pattern}
