"""DeepSeek's sparse attention: latent attention in which an indexer picks the keys for each query.

Megatron absorbs the keys' and values' up projection into the queries and the output. All heads then share
one wide key, the latent itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import BACKWARD_COST, CORE, UNFUSED_ROPE_OPERATORS
from autotune.models.blocks.latent_attention import UP, LatentAttention
from autotune.models.blocks.layer_block import VARIANT, SizeRule, engine_rule, has_letter
from autotune.models.blocks.residual import backward_products, forward_product, tensor_transfer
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
    SavedTensor,
    Sharding,
    Stream,
    Transfer,
)
from autotune.models.settings import Setting
from autotune.models.trunk import Size

# Without a fused kernel, every head scores every key in fp32. For each score, the masked softmax keeps two
# fp32 tensors, three masks and the 16-bit probabilities. These are the bytes that it keeps, the bytes that
# it holds for a moment on top, and the bytes that a pass moves.
KEPT_PER_SCORE, FORWARD_PER_SCORE, BACKWARD_PER_SCORE, MOVED_PER_SCORE = 13, 10, 13, 90
FP32_PRODUCT_COST = 16  # An fp32 product runs without tensor cores.
INDEXER_OPERATORS = 2 * UNFUSED_ROPE_OPERATORS + 10


class SparseAttention(LatentAttention):
    section, switch, letter = "dsa", VARIANT, "D"
    offload_modules = ("attn_norm",)

    dsa_indexer_n_heads: Size
    dsa_indexer_head_dim: Size
    dsa_indexer_topk: Size
    # After the first `offset` layers, only one layer in every `freq` has an indexer. The rest reuse its keys.
    dsa_indexer_topk_freq: Size = 1
    dsa_indexer_skip_topk_offset: NonNegativeInt = 0
    dsa_indexer_loss_coeff: NonNegativeFloat | None = None  # Without a loss, the indexer does not learn.
    dsa_indexer_use_sparse_loss: bool = False
    dsa_indexer_rope_interleaved: bool = False
    dsa_indexer_rotate_activation: bool = True
    dsa_indexer_k_norm_epsilon: PositiveFloat | None = None
    dsa_kernel_backend: Literal["none", "tilelang", "cudnn"] = "none"
    has_indexer: bool = Field(True, exclude=True)  # in this layer

    @model_validator(mode="after")
    def _check_sparse(self) -> Self:
        if self.trunk.add_bias_linear:
            raise ValueError("Sparse attention needs linear layers without biases.")
        return self

    def in_each_layer(self) -> Sequence[Self]:
        sharing, first = self.but(has_indexer=False), max(self.dsa_indexer_skip_topk_offset, 1)
        distances = (max(number + 1 - first, 0) for number in range(self.trunk.num_layers))
        return [sharing if distance % self.dsa_indexer_topk_freq else self for distance in distances]

    @classmethod
    def own_fields(cls) -> list[str]:
        return [name for name in super().own_fields() if name != "has_indexer"]

    @classmethod
    def megatron_settings(cls) -> dict[str, Setting]:
        return {VARIANT: Setting("word")} | super().megatron_settings()

    def to_megatron(self) -> dict[str, Any]:
        return super().to_megatron() | {VARIANT: "dsa"}

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        is_built = values[VARIANT] == "dsa" or has_letter(values, cls)
        return {name: values[name] for name in cls.own_fields()} if is_built else None

    def size_rules(self) -> list[SizeRule]:
        return [
            *(rule for rule in super().size_rules() if rule.knob != "cp_comm_type"),
            engine_rule("Sparse attention's layers"),
            SizeRule(
                "attention_backend",
                "Sparse attention's cudnn kernels need Hopper or later. Set dsa_kernel_backend to none.",
                lambda t: (
                    self.dsa_kernel_backend == "cudnn"
                    and t.software.device != "cpu"
                    and t.job.gpu.compute_capability < 9
                ),
            ),
            SizeRule(
                "attention_backend",
                "An indexer that rotates its activations needs bf16. Set --precision bf16.",
                lambda t: self.dsa_indexer_rotate_activation and t.job.precision == "fp16",
            ),
            SizeRule(
                "fp4_param_gather",
                "Sparse attention slices one of its weights, which then cannot be stored in fp4.",
                lambda t: t["fp4_param_gather"],
            ),
            SizeRule(
                "delay_wgrad_compute",
                "Sparse attention reads one weight outside its layer, so delay_wgrad_compute fails on it.",
                lambda t: t["delay_wgrad_compute"],
            ),
            SizeRule(
                "cp_comm_type",
                "With sparse attention, context parallelism needs cp_comm_type all_gather.",
                lambda t: (t.cp > 1) & ~t.equals("cp_comm_type", "all_gather"),
            ),
            SizeRule(
                "sequence_parallel",
                "Sparse attention under tensor parallelism needs sequence_parallel.",
                lambda t: (t.tp > 1) & ~t["sequence_parallel"],
            ),
            SizeRule(
                "recompute_modules",
                f"Sparse attention cannot recompute {UP} in fp8 or fp4.",
                lambda t: t.recomputes(UP) & (t.job.quantization is not None),
            ),
        ]

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        norm = [Parameter(f"indexer.k_norm.{part}", self.dsa_indexer_head_dim) for part in ("weight", "bias")]
        return [*super().parameters(sharding), *self._indexer, *(norm if self.has_indexer else [])]

    def attention_flops(self, seq_length: int) -> float:
        attending = 4 * self.num_attention_heads * self._mean_width * self._keys_met(seq_length)
        return attending + self.has_indexer * self._index_size * seq_length

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns the saved tensors, of which fine-grained offload reaches only the norm's."""
        tensors = super().saved_tensors(batch)
        return [each if each.offload == "attn_norm" else replace(each, offload=None) for each in tensors]

    def core_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        sizes, (queries, scores) = self.sizes(batch), self._counts(batch)
        key = batch.samples * batch.seq_length * self._key_size
        tensors = [
            SavedTensor("query", sizes.query, modules=(UP,)),
            SavedTensor("latent output", queries * self.kv_lora_rank, modules=CORE),
            SavedTensor("context", sizes.context, batch.operand_dtype, input_of=("linear_proj",)),
            *self._indexer_tensors(batch),
        ]
        if self._is_fused(batch):
            return [
                *tensors,
                SavedTensor("absorbed query and key", queries * self._key_size + key, modules=(UP, *CORE)),
                SavedTensor("chosen keys", batch.tokens * self._chosen(batch), Dtype.FLOAT, CORE),
                SavedTensor("softmax statistics", queries, Dtype.FLOAT, CORE),
            ]
        if self._learns:  # The loss keeps the 16-bit query too.
            tensors.append(SavedTensor("absorbed query", queries * self._key_size, modules=(UP, *CORE)))
        return [
            *tensors,
            SavedTensor("widened query and key", queries * self._key_size + key, Dtype.FLOAT, CORE),
            SavedTensor("masked softmax", KEPT_PER_SCORE * scores, Dtype.BYTE, CORE),
        ]

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        kept = np.where(batch.table.recomputes(UP), 0, self._counts(batch)[0] * self._key_size)
        return [*super().checkpoint_inputs(batch), SavedTensor("absorbed query", kept, modules=CORE)]

    def core(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        (queries, scores), s = self._counts(batch), batch.seq_length
        keys = 2 * batch.samples * s * self._key_size
        operations: list[Operation] = [
            *self._indexing(batch, backward),
            Transfer("keys", "gather", keys, "context", part=CONTEXT),
            Launches("core attention", 12),
        ]
        if self._is_fused(batch):
            met, cost = self._keys_in_row(batch), BACKWARD_COST if backward else 1
            return [
                *operations,
                FusedAttention("attention", queries, met, self._mean_width, False, repeats=cost),
            ]
        repeats = 2 if backward else 1
        return [
            *operations,
            Matmul("scores", queries, s, self._key_size, part=ATTENTION, repeats=FP32_PRODUCT_COST * repeats),
            Matmul("context", queries, self.kv_lora_rank, s, part=ATTENTION, repeats=repeats),
            Stream("softmax", MOVED_PER_SCORE * scores, 14, part=ATTENTION),
        ]

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        queries, scores = self._counts(batch)
        if self._is_fused(batch):
            return [Peak(2 * queries * self.kv_lora_rank), Peak(4 * batch.tokens * batch.seq_length)]
        # Every rank scores with all the indexer's heads, before the attention has saved anything.
        return [
            Peak(FORWARD_PER_SCORE * scores),
            Peak(8 * self._index_scores(batch) - KEPT_PER_SCORE * scores),
        ]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        queries, scores = self._counts(batch)
        gradients = batch.hidden_bytes + 2 * queries * (self._key_size + self.kv_lora_rank)
        if self._is_fused(batch):
            return [Peak(gradients)]
        in_loss = 13 * self._index_scores(batch) - KEPT_PER_SCORE * scores if self._learns else 0
        return [Peak(batch.hidden_bytes + np.maximum(BACKWARD_PER_SCORE * scores, in_loss))]

    def workspace_bytes(self, batch: MicroBatch) -> Array:
        return 0

    def idle_bytes(self, batch: MicroBatch) -> Array:
        return 0

    @property
    def _key_size(self) -> int:
        return self.kv_lora_rank + self.qk_pos_emb_head_dim

    @property
    def _mean_width(self) -> float:
        """The mean of the key's size and the value's, which is the latent without its positional part."""
        return (self._key_size + self.kv_lora_rank) / 2

    @property
    def _index_size(self) -> int:
        return self.dsa_indexer_n_heads * self.dsa_indexer_head_dim

    @property
    def _learns(self) -> bool:
        return self.has_indexer and bool(self.dsa_indexer_loss_coeff)

    @property
    def _indexer(self) -> list[Parameter]:
        """Every rank holds the indexer whole, and runs it on all the tokens of its tensor group."""
        h = self.trunk.hidden_size
        sizes = {
            "indexer.linear_wq_b": (self._index_size, self.q_lora_rank or h),
            "indexer.linear_wk": (self.dsa_indexer_head_dim, h),
            "indexer.linear_weights_proj": (self.dsa_indexer_n_heads, h),
        }
        weights = [Parameter(name, *size, kind="matrix", quantized=True) for name, size in sizes.items()]
        return weights if self.has_indexer else []

    def _is_fused(self, batch: MicroBatch) -> bool:
        return self.dsa_kernel_backend != "none" and not (batch.kernels.on_cpu or batch.kernels.keeps_scores)

    def _chosen(self, batch: MicroBatch) -> int:
        return min(self.dsa_indexer_topk, batch.seq_length)

    def _keys_met(self, seq_length: int) -> float:
        chosen = min(self.dsa_indexer_topk, seq_length)
        return chosen * (1 - chosen / seq_length / 2)

    def _counts(self, batch: MicroBatch) -> tuple[Array, Array]:
        """Returns the number of queries over all of a rank's heads, and that of their scores for all keys."""
        queries = batch.tokens * self.num_attention_heads / batch.tp
        return queries, queries * batch.seq_length

    def _index_scores(self, batch: MicroBatch) -> Array:
        return self.has_indexer * batch.tokens * self.dsa_indexer_n_heads * batch.seq_length

    def _indexer_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        if not self._learns:
            return []
        inputs = batch.tokens * (self.trunk.hidden_size + (self.q_lora_rank or 0))
        has_copies = batch.sequence_parallel | (batch.kernels.quantization is not None)
        # A fused loss computes its gradients at once, and keeps those. The plain one keeps the chosen keys.
        chosen = 0 if self._is_fused(batch) else 8 * batch.tokens * self._chosen(batch)
        return [
            SavedTensor("indexer inputs", np.where(has_copies, inputs, 0), modules=CORE),
            SavedTensor("indexer queries", batch.tokens * self._index_size, modules=CORE),
            SavedTensor("indexer keys", 2 * batch.tokens * self.dsa_indexer_head_dim, modules=CORE),
            SavedTensor("chosen keys of the loss", chosen, Dtype.BYTE, CORE),
        ]

    def _indexing(self, batch: MicroBatch, backward: bool) -> list[Operation]:
        if not (self._learns if backward else self.has_indexer):
            return []
        tokens, s, (queries, scores) = batch.tokens, batch.seq_length, self._counts(batch)
        operations: list[Operation] = [
            Stream("indexer's rotations", 20 * tokens * self._index_size, 20),
            Launches("indexer", INDEXER_OPERATORS),
        ]
        heads, size = tokens * self.dsa_indexer_n_heads, self.dsa_indexer_head_dim
        if backward:
            operations += [each for weight in self._indexer for each in backward_products(weight, tokens)]
        else:
            operations += [forward_product(weight, tokens) for weight in self._indexer]
            operations.append(tensor_transfer("indexer inputs", batch.gathered_bytes, calls=2))
            operations.append(Stream("top-k", 16 * tokens * s, 4, part=ATTENTION))
        if not self._is_fused(batch):
            # The loss scores the keys again, with the attention's heads too, in both passes.
            repeats = FP32_PRODUCT_COST * (3 if backward else 1)
            again = FP32_PRODUCT_COST * self._learns
            moved = 28 * self._index_scores(batch) + self._learns * MOVED_PER_SCORE * scores
            return [
                *operations,
                Matmul("index scores", heads, s, size, part=ATTENTION, repeats=repeats),
                Matmul("loss scores", queries, s, self._key_size, part=ATTENTION, repeats=again),
                Stream("index scores", moved, 20, part=ATTENTION),
            ]
        if not backward:
            return [*operations, FusedAttention("index scores", heads, s / 2, size / 2, False)]
        # The fused loss does this work in the forward pass. It is counted here, since recompute runs it once.
        keys = self._keys_met(s) if self.dsa_indexer_use_sparse_loss else s / 2
        return [
            *operations,
            FusedAttention("loss scores", queries, keys, self._key_size / 2, False),
            FusedAttention("indexer's gradients", heads, keys, size / 2, False, repeats=3),
        ]

    def _joining(self, batch: MicroBatch) -> list[Operation]:
        """The absorbed queries are made contiguous, then joined to their rotated part. So is the output."""
        queries, _ = self._counts(batch)
        moved = 8 * queries * self._key_size + 20 * queries * self.qk_pos_emb_head_dim
        moved = moved + 4 * self.sizes(batch).context
        return [Stream("joining", moved, 14), Launches("joining", UNFUSED_ROPE_OPERATORS + 6)]
