"""The costs of sending tokens to the ranks of their experts, and back."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from autotune.models.block import MicroBatch
from autotune.models.costs import (
    EXPERT,
    SYNC,
    Array,
    Dispatch,
    Launches,
    Operation,
    SavedTensor,
    Stream,
    Transfer,
)

if TYPE_CHECKING:
    from autotune.models.blocks.experts import Experts

# The operators that count the tokens, and those that permute them, in one pass.
PREPROCESS_OPERATORS, PERMUTE_OPERATORS, FUSED_PERMUTE_OPERATORS = 6, 16, 6
# The operators that the host issues between its wait for the counts and the experts' first product.
SYNC_OPERATORS = 6
PAGED_STASH_SLACK = 1.1


def buffer_factor(batch: MicroBatch) -> Array:
    """Returns a rank's fixed buffers as a multiple of its even share of tokens, or 0 if it has none."""
    capacity = batch.table["moe_expert_rank_capacity_factor"]
    return np.where(batch.table["moe_paged_stash"], np.minimum(capacity, PAGED_STASH_SLACK), capacity)


class Dispatcher:
    def __init__(self, shape: "Experts", batch: MicroBatch) -> None:
        self.shape, self.batch = shape, batch
        self.all_gather, self.all_to_all, self.flex = (
            batch.table.equals("moe_token_dispatcher_type", name)
            for name in ("allgather", "alltoall", "flex")
        )
        # A rank sends a copy of each token to each expert that the token chose.
        padding = shape.moe_expert_capacity_factor if shape.moe_pad_expert_input_to_capacity else None
        self.copies = batch.own_tokens * shape.moe_router_topk * (padding or 1)
        # Under even routing, its experts get as many from every rank of its expert-tensor group.
        self.tokens = self.copies * batch.sharding.expert_tp
        self.routed_bytes = 2 * self.tokens * shape.token_size
        self.own_bytes = 2 * batch.own_tokens * shape.token_size
        # The all-gather dispatcher receives the whole group's tokens in a buffer that it never frees.
        ranks = batch.sharding.ep * batch.sharding.expert_tp
        self.buffer_bytes = np.where(self.all_gather & (ranks > 1), ranks * self.own_bytes, 0)

    @property
    def combining_bytes(self) -> Array:
        """The bytes of the experts' output and of the tensor that it is moved into, or of their gradients."""
        widened = 3 if self.shape.moe_router_dtype else 1  # The sum is taken in the router's precision.
        gathered = self.routed_bytes + widened * self.buffer_bytes
        return np.where(self.all_gather, gathered, 2 * self.routed_bytes)

    def saved_tensors(self) -> list[SavedTensor]:
        """In deterministic mode, the operator that adds up each token's copies saves them."""
        if not self.batch.kernels.deterministic:
            return []
        copies = np.select(
            [self.batch.table["moe_permute_fusion"], self.all_to_all], [0, self.copies], self.tokens
        )
        return [SavedTensor("expert output", copies * self.shape.token_size, modules=("moe",))]

    def operations(self, tokens: Array, shared: list[Operation], backward: bool) -> list[Operation]:
        """Returns the exchange in both directions.

        The busiest rank gets `tokens` tokens. `shared` is the shared experts' work, which can hide the
        exchange.
        """
        batch = self.batch
        hybrid_ep = batch.table.map(
            "moe_flex_dispatcher_backend", lambda name: name in ("hybridep", "ncclep")
        )
        cover = [operation for operation in shared if not isinstance(operation, Launches)]
        overlap = np.where(batch.table["moe_shared_expert_overlap"], 0.5, 0)
        exchange = partial(Transfer, part=EXPERT, beside=cover, overlap=overlap)
        received, skew = 2 * tokens * self.shape.token_size, tokens / self.tokens
        # The sum over the ranks is taken in the router's precision, and so is the gather of its gradient.
        widened = 2 if self.shape.moe_router_dtype else 1
        gathered, shards = (1 + widened) * self.buffer_bytes, (1 + widened) * received
        sent = received / batch.sharding.expert_tp
        groups = self.shape.moe_router_num_groups
        reach = (self.shape.moe_router_group_topk or groups) / groups if groups else 1
        topk = self.shape.moe_router_topk
        return [
            exchange("all tokens", "gather", gathered, "dispatch", calls=4, repeats=self.all_gather),
            exchange("copies", "all_to_all", sent, "expert", repeats=2 * self.all_to_all),
            exchange("shards", "gather", shards, "expert_tensor", calls=3, repeats=self.all_to_all),
            Dispatch("tokens", skew * self.own_bytes, topk, reach, hybrid_ep, repeats=2 * self.flex),
            *self._permuting(received, hybrid_ep),
            *([] if backward else self._counting()),
        ]

    def _permuting(self, received: Array, hybrid_ep: Array) -> list[Operation]:
        batch, fused = self.batch, self.batch.table["moe_permute_fusion"]
        several_experts = self.shape.num_moe_experts > batch.sharding.ep
        # Fused, a permutation moves each copy once. Unfused it reads and writes them, and the way back adds
        # them up with atomics. The all-to-all's tokens are also sorted by expert on arrival, and back.
        passes = np.where(fused, 2.5, 7) + np.where(self.all_to_all & several_experts, 4, 0)
        passes = np.where(self.flex & hybrid_ep, 2, passes)
        if batch.kernels.quantization:  # each expert's tokens are copied to pad them, and copied back
            passes = passes + np.where(batch.table["moe_router_padding_for_quantization"] | hybrid_ep, 0, 4)
        operators = np.where(fused, FUSED_PERMUTE_OPERATORS, PERMUTE_OPERATORS)
        # The all-gather's buffer is read, cleared and written, and may be cast to the router's precision.
        of_buffer = (6 if self.shape.moe_router_dtype else 3) * self.buffer_bytes
        return [
            Stream("permuting", passes * received + of_buffer, operators),
            Launches("permuting", operators),
        ]

    def _counting(self) -> list[Operation]:
        fixed_sizes = (buffer_factor(self.batch) > 0) | self.shape.moe_pad_expert_input_to_capacity
        return [
            Launches("counting", PREPROCESS_OPERATORS, graph="moe_preprocess"),
            Launches("counts", np.where(fixed_sizes, 0, SYNC_OPERATORS), part=SYNC),
        ]
