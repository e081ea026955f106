"""The costs of sending tokens to the ranks of their experts, and back."""

from dataclasses import dataclass
from functools import cached_property, partial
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


@dataclass(frozen=True)
class Dispatcher:
    shape: "Experts"
    batch: MicroBatch

    @cached_property
    def copies(self) -> Array:
        """The number of token copies that a rank sends: one for each expert that each of its tokens chose."""
        shape = self.shape
        padding = shape.moe_expert_capacity_factor if shape.moe_pad_expert_input_to_capacity else None
        return self.batch.own_tokens * shape.moe_router_topk * (padding or 1)

    @cached_property
    def tokens(self) -> Array:
        """The tokens that a rank's experts get under even routing, from all ranks of its expert-tensor group."""
        return self.copies * self.batch.sharding.expert_tp

    @cached_property
    def routed_bytes(self) -> Array:
        return 2 * self.tokens * self.batch.hidden_size

    @cached_property
    def buffer_bytes(self) -> Array:
        """The size of the permanent buffer in which the all-gather dispatcher receives the group's tokens."""
        ranks = self.batch.sharding.ep * self.batch.sharding.expert_tp
        return np.where(self.batch.routing.all_gather & (ranks > 1), ranks * self.batch.hidden_bytes, 0)

    @cached_property
    def combining_bytes(self) -> Array:
        """The bytes of the experts' output and of the tensor that it is moved into, or of their gradients."""
        widened = 3 if self.shape.moe_router_dtype else 1  # The sum is taken in the router's precision.
        gathered = self.routed_bytes + widened * self.buffer_bytes
        return np.where(self.batch.routing.all_gather, gathered, 2 * self.routed_bytes)

    def saved_tensors(self) -> list[SavedTensor]:
        """In deterministic mode, the operator that adds up each token's copies saves them."""
        routing = self.batch.routing
        if not self.batch.kernels.deterministic:
            return []
        copies = np.where(routing.permute_fusion, 0, np.where(routing.all_to_all, self.copies, self.tokens))
        return [SavedTensor("expert output", copies * self.batch.hidden_size, modules=("moe",))]

    def operations(self, tokens: Array, shared: list[Operation], backward: bool) -> list[Operation]:
        """Returns the exchange in both directions.

        The busiest rank gets `tokens` tokens. `shared` is the shared experts' work, which can hide the
        exchange.
        """
        batch, routing = self.batch, self.batch.routing
        cover = [operation for operation in shared if not isinstance(operation, Launches)]
        exchange = partial(
            Transfer, part=EXPERT, beside=cover, overlap=np.where(routing.shared_overlap, 0.5, 0)
        )
        received, skew = 2 * tokens * batch.hidden_size, tokens / self.tokens
        widened = 2 if self.shape.moe_router_dtype and not backward else 1
        gathering, trading, flex = (
            np.where(on, 1, 0) for on in (routing.all_gather, routing.all_to_all, routing.flex)
        )
        groups = self.shape.moe_router_num_groups
        reach = (self.shape.moe_router_group_topk or groups) / groups if groups else 1
        topk = self.shape.moe_router_topk
        return [
            exchange(
                "all tokens",
                "gather",
                (1 + widened) * self.buffer_bytes,
                "dispatch",
                calls=4,
                repeats=gathering,
            ),
            exchange(
                "copies", "all_to_all", received / batch.sharding.expert_tp, "expert", repeats=2 * trading
            ),
            exchange("shards", "gather", (1 + widened) * received, "expert_tensor", calls=3, repeats=trading),
            Dispatch("tokens", skew * batch.hidden_bytes, topk, reach, routing.hybrid_ep, repeats=2 * flex),
            *self._permuting(received),
            *([] if backward else self._counting()),
        ]

    def _permuting(self, received: Array) -> list[Operation]:
        batch, routing = self.batch, self.batch.routing
        several_experts = self.shape.num_moe_experts > batch.sharding.ep
        # Fused, a permutation moves each copy once. Unfused it reads and writes them, and the way back adds
        # them up with atomics. The all-to-all's tokens are also sorted by expert on arrival, and back.
        passes = np.where(routing.permute_fusion, 2.5, 7) + np.where(
            routing.all_to_all & several_experts, 4, 0
        )
        passes = np.where(routing.flex & routing.hybrid_ep, 2, passes)
        if batch.kernels.quantization:  # each expert's tokens are copied to pad them, and copied back
            passes = passes + np.where(routing.pads_routing | routing.hybrid_ep, 0, 4)
        operators = np.where(routing.permute_fusion, FUSED_PERMUTE_OPERATORS, PERMUTE_OPERATORS)
        return [
            Stream("permuting", passes * received + 3 * self.buffer_bytes, operators),
            Launches("permuting", operators),
        ]

    def _counting(self) -> list[Operation]:
        fixed_sizes = (self.batch.routing.buffer_factor > 0) | self.shape.moe_pad_expert_input_to_capacity
        return [
            Launches("counting", PREPROCESS_OPERATORS, graph="moe_preprocess"),
            Launches("counts", np.where(fixed_sizes, 0, SYNC_OPERATORS), part=SYNC),
        ]
