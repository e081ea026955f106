"""A mixture of experts in place of the MLP: the router, the dispatcher, and routed and shared experts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from autotune.models.block import Block, MicroBatch, weight_gradient_bytes
from autotune.models.blocks.dispatcher import Dispatcher, buffer_factor
from autotune.models.blocks.layer_block import SizeRule, narrow, tensor_rule
from autotune.models.blocks.mlp import FeedForward, Mlp
from autotune.models.blocks.residual import (
    ResidualBlock,
    backward_products,
    casts,
    forward_product,
    linears_backward,
    linears_forward,
)
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.costs import (
    Array,
    Dtype,
    Launches,
    Matmul,
    Operation,
    Parameter,
    Peak,
    SavedTensor,
    Sharding,
    Stream,
    in_graph,
    in_module,
    largest,
    saved_bytes,
)
from autotune.models.trunk import LayerPattern, Size

MOE = ("moe",)
# The standard deviation of one expert's token count, as a fraction of the mean. Speed is predicted for a
# router that its balancing loss has settled, as in published Mixtral runs, and memory for early training.
SETTLED_SPREAD, EARLY_SPREAD = 0.05, 0.3
ROUTER_OPERATORS, FUSED_ROUTER_OPERATORS = 16, 6
GROUPED_OPERATORS = 0.1  # the host's cost per expert of a grouped product, whose loop is in C++


class Experts(ResidualBlock):
    """Routing is part of the training run, so none of these fields is ever searched."""

    section, switch, pattern, letter = "moe", "num_moe_experts", "moe_layer_freq", "E"
    replaces: ClassVar[tuple[type[Block], ...]] = (Mlp,)
    recompute_modules = ("layernorm", "moe", "moe_act", "shared_experts")
    offload_modules = ("mlp_norm", "expert_fc1", "moe_act")

    num_moe_experts: Annotated[int, Field(gt=0, le=2**16)]
    moe_ffn_hidden_size: Size
    moe_router_topk: Size = 2
    moe_layer_freq: LayerPattern = 1
    moe_shared_expert_intermediate_size: Size | None = None
    moe_shared_expert_gate: bool = False
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_dtype: Literal["fp32", "fp64"] | None = None
    moe_router_num_groups: Size | None = None
    moe_router_group_topk: Size | None = None
    moe_router_topk_scaling_factor: PositiveFloat | None = None
    moe_router_enable_expert_bias: bool = False
    moe_router_load_balancing_type: Literal[
        "aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn", "quantile_balancing", "none"
    ] = "aux_loss"
    moe_aux_loss_coeff: NonNegativeFloat = 0.0
    moe_expert_capacity_factor: PositiveFloat | None = None  # Tokens beyond an expert's capacity are dropped.
    moe_pad_expert_input_to_capacity: bool = False
    moe_router_force_load_balancing: bool = False  # random routing, for benchmarks

    @model_validator(mode="after")
    def _check(self) -> Self:
        experts, groups = self.num_moe_experts, self.moe_router_num_groups
        if self.moe_router_topk > experts:
            raise ValueError(f"A token cannot choose {self.moe_router_topk} of {experts} experts.")
        if self.moe_router_group_topk and (
            not groups or experts % groups or self.moe_router_group_topk > groups
        ):
            raise ValueError(
                "moe_router_group_topk needs at least as many moe_router_num_groups, "
                f"and they must divide the {experts} experts."
            )
        if self.moe_pad_expert_input_to_capacity and not self.moe_expert_capacity_factor:
            raise ValueError("Padding the experts' inputs needs a moe_expert_capacity_factor.")
        if not any(self.selected_layers()):
            raise ValueError("moe_layer_freq leaves no layer with experts.")
        if self.trunk.masked_lm:
            raise ValueError("Experts need a GPT-style model.")
        return self

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        fields = super().from_megatron(values)
        if fields is None or (values["num_moe_experts"] or 0) <= 1:  # Some forks print 1 for a dense model.
            return None
        if "num_moe_experts" not in fields:  # They are the fields that a subclass adds.
            return fields
        if values["hybrid_layer_pattern"]:  # Its letters alone say which layers have experts.
            fields["moe_layer_freq"] = 1
        if (fields["moe_expert_capacity_factor"] or 0) < 0:  # Megatron takes a negative factor for none.
            fields["moe_expert_capacity_factor"] = None
        if fields["moe_ffn_hidden_size"] is None:
            fields["moe_ffn_hidden_size"] = values["ffn_hidden_size"] or 4 * (values["hidden_size"] or 0)
        return fields

    @property
    def token_size(self) -> int:
        """The width of a token on its way to the routed experts and back."""
        return self.trunk.hidden_size

    def size_rules(self) -> list[SizeRule]:
        return [
            tensor_rule(self.moe_shared_expert_intermediate_size or 0, "the shared experts' width"),
            SizeRule(
                "expert_model_parallel_size",
                "Expert parallelism must divide the experts.",
                lambda table: self.num_moe_experts % table.ep != 0,
            ),
            SizeRule(
                "expert_tensor_parallel_size",
                "expert_tensor_parallel_size must divide an expert's width.",
                lambda table: self.moe_ffn_hidden_size % table.expert_tp != 0,
            ),
        ]

    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        shared = self.moe_shared_expert_intermediate_size
        block = self.but(
            moe_ffn_hidden_size=narrow(self.moe_ffn_hidden_size, real.expert_tp, proxy.expert_tp),
            moe_shared_expert_intermediate_size=shared and narrow(shared, real.tp, proxy.tp),
        )
        if proxy.ep == real.ep:
            return block
        # A token must still have enough experts to choose from.
        per_rank = max(self.num_moe_experts // real.ep, math.ceil(max(self.moe_router_topk, 2) / proxy.ep))
        return block.but(
            num_moe_experts=per_rank * proxy.ep, moe_router_num_groups=None, moe_router_group_topk=None
        )

    def active_size(self, parameter: Parameter) -> float:
        return float(
            parameter.size * (self.moe_router_topk / self.num_moe_experts if parameter.expert else 1)
        )

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        h = self.trunk.hidden_size
        parameters = [*self.outer_parameters("pre_mlp_layernorm"), self._router]
        if self.trunk.add_bias_linear:
            parameters.append(Parameter("router.bias", self.num_moe_experts))
        copies = self.num_moe_experts / sharding.ep
        parameters += self._routed(sharding).parameters(expert=True, copies=copies)
        if shared := self._shared(sharding):
            parameters += shared.parameters()
            if self.moe_shared_expert_gate:
                parameters.append(Parameter("shared_experts.gate_weight", h))
        return parameters

    def imbalance(self, sharding: Sharding, expert_spread: float) -> Array:
        """Returns the tokens that the busiest rank's experts get, as a multiple of the mean.

        A rank's experts even each other out, and the largest of n normal draws is about sqrt(2 ln n).
        """
        if self.moe_router_force_load_balancing or self.moe_pad_expert_input_to_capacity:
            return 1
        spread = expert_spread * np.sqrt(sharding.ep / self.num_moe_experts)
        most = max(self.moe_expert_capacity_factor or self.num_moe_experts / self.moe_router_topk, 1)
        return np.minimum(1 + spread * np.sqrt(2 * np.log(sharding.ep)), most)

    def norm_readers(self) -> tuple[str, ...]:
        """The router saves its input even when it is frozen."""
        return ()

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        dispatcher = Dispatcher(self, batch)
        scores = batch.own_tokens * self.num_moe_experts
        tensors = [
            *self.outer_tensors(batch, "moe", "mlp_norm"),
            SavedTensor("router scores", 2 * scores, Dtype.FLOAT, MOE),
            *dispatcher.saved_tensors(),
            *self._routed_tensors(batch),
        ]
        if shared := self._shared(batch.sharding):
            modules = (*MOE, "shared_experts")
            tensors += shared.saved_tensors(batch, batch.tokens, *modules)
            if batch.kernels.quantization and not batch.frozen:
                tensors.append(
                    SavedTensor("shared input", batch.hidden_elements, batch.operand_dtype, modules)
                )
            if self.moe_shared_expert_gate:
                tensors.append(SavedTensor("shared output", batch.hidden_elements, modules=modules))
        return tensors

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        return self.norm_checkpoint(batch, "mlp_norm")

    def forward(self, batch: MicroBatch) -> list[Operation]:
        routed, tokens = self._routed(batch.sharding), self._paced_tokens(batch)
        fc1, fc2 = self._routed_weights(batch)
        shared: list[Operation] = []
        if own := self._shared(batch.sharding):
            shared = [
                *linears_forward(batch, *own.parameters()[:2]),
                *own.activation_forward(batch, batch.tokens),
            ]
        before = [
            forward_product(self._router, batch.own_tokens),
            *self._routing(batch),
            *in_module("shared_experts", shared),
        ]
        between = [
            *in_module("moe_act", routed.activation_forward(batch, tokens)),
            *casts(batch, tokens * fc1.inputs, tokens * fc2.inputs),
        ]
        experts = [
            *(self._grouped(batch, forward_product(weight, tokens / weight.copies)) for weight in (fc1, fc2)),
            *self._around_products(batch, between, operators=1),
            *Dispatcher(self, batch).operations(tokens, shared, backward=False),
        ]
        return [
            *in_graph("moe_router", self.residual_forward(batch)),
            *in_module("moe", [*in_graph("moe_router", before), *experts]),
        ]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        routed, tokens = self._routed(batch.sharding), self._paced_tokens(batch)
        fc1, fc2 = self._routed_weights(batch)
        shared: list[Operation] = []
        if own := self._shared(batch.sharding):
            shared = [
                *linears_backward(batch, *own.parameters()[:2]),
                *own.activation_backward(batch, batch.tokens),
            ]
        before = [
            *self.residual_backward(batch),
            *backward_products(self._router, batch.own_tokens),
            *self._routing(batch),
            *shared,
        ]
        products = [p for weight in (fc1, fc2) for p in backward_products(weight, tokens / weight.copies)]
        between = [
            *routed.activation_backward(batch, tokens),
            *casts(batch, tokens * fc1.outputs, tokens * fc2.outputs),
        ]
        return [
            *in_graph("moe_router", before),
            *(self._grouped(batch, product) for product in products),
            *self._around_products(batch, between, operators=1 if batch.frozen else 2),
            *Dispatcher(self, batch).operations(tokens, shared, backward=True),
        ]

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [Peak(batch.hidden_bytes + Dispatcher(self, batch).combining_bytes)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        dispatcher = Dispatcher(self, batch)
        fc1, activation = self._routed(batch.sharding).sizes(dispatcher.tokens)
        fc1_weight, fc2_weight = self._routed_weights(batch)
        _, *inner = self._routed_tensors(batch)
        # Without grouped products the experts run in turn, so only one expert's gradients exist at a time.
        share = np.where(batch.table["moe_grouped_gemm"], 1, 1 / fc1_weight.copies)
        in_fc2 = dispatcher.routed_bytes + share * (activation + weight_gradient_bytes(batch, fc2_weight))
        in_fc1 = dispatcher.routed_bytes + share * (
            fc1 - saved_bytes(inner) + weight_gradient_bytes(batch, fc1_weight)
        )
        inside = largest(dispatcher.combining_bytes, in_fc2, share * fc1, in_fc1)
        return [Peak(batch.hidden_bytes + inside)]

    def workspace_bytes(self, batch: MicroBatch) -> Array:
        return Dispatcher(self, batch).buffer_bytes

    @property
    def _router(self) -> Parameter:
        return Parameter("router", self.num_moe_experts, self.trunk.hidden_size, kind="matrix")

    def _routed(self, sharding: Sharding) -> FeedForward:
        return FeedForward(
            self.trunk, self.moe_ffn_hidden_size / sharding.expert_tp, "experts.", self.token_size
        )

    def _shared(self, sharding: Sharding) -> FeedForward | None:
        width = self.moe_shared_expert_intermediate_size
        return FeedForward(self.trunk, width / sharding.tp, "shared_experts.") if width else None

    def _routed_weights(self, batch: MicroBatch) -> list[Parameter]:
        return [matrix for matrix in self.matrices(batch.sharding) if matrix.expert]

    def _paced_tokens(self, batch: MicroBatch) -> Array:
        """Returns the busiest rank's tokens. They set the pace, since the other ranks wait for it."""
        return Dispatcher(self, batch).tokens * self.imbalance(batch.sharding, SETTLED_SPREAD)

    def _routed_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns the routed experts' saved input, followed by their saved intermediate tensors."""
        tokens = Dispatcher(self, batch).tokens * np.maximum(buffer_factor(batch), 1)
        routed, h = self._routed(batch.sharding), self.token_size
        fc1, *activations = routed.saved_tensors(batch, tokens, *MOE, "moe_act")
        # The router's weights are applied apart.
        if not (self.trunk.gated_linear_unit and batch.kernels.fused):
            apart = np.where(batch.table["use_fused_weighted_squared_relu"], 0, tokens * routed.width)
            activations.append(SavedTensor("unweighted", apart, modules=fc1.modules))
        received = SavedTensor("routed input", tokens * h, batch.operand_dtype, MOE, offload="expert_fc1")
        tensors = [
            replace(received, input_of=("experts.linear_fc1",)),
            replace(fc1, modules=MOE, offload="moe_act"),
            *activations,
        ]
        return [replace(tensor, routed=True) for tensor in tensors]

    def _routing(self, batch: MicroBatch) -> list[Operation]:
        """Returns the router's top-k and balancing loss, which make many passes over a small tensor."""
        operators = np.where(batch.table["moe_router_fusion"], FUSED_ROUTER_OPERATORS, ROUTER_OPERATORS)
        scores = batch.own_tokens * self.num_moe_experts
        return [Stream("routing", 8 * operators * scores, 2 * operators), Launches("routing", operators)]

    def _grouped(self, batch: MicroBatch, product: Matmul) -> Matmul:
        """Repeats one expert's matrix product for all the rank's experts."""
        experts = self.num_moe_experts / batch.sharding.ep
        kernels = np.where(batch.table["moe_grouped_gemm"], 1, experts)
        return replace(product, batch=experts, kernels=kernels, ragged=True)

    def _around_products(
        self, batch: MicroBatch, between: list[Operation], operators: int
    ) -> list[Operation]:
        """Returns the activation and the casts, and `operators` launches for each linear layer."""
        experts = self.num_moe_experts / batch.sharding.ep
        grouped, op_fuser = batch.table["moe_grouped_gemm"], batch.table["use_transformer_engine_op_fuser"]
        each = GROUPED_OPERATORS * (2 if batch.kernels.quantization else 1)
        calls = np.where(grouped, 1 + np.where(op_fuser, 0, each * experts), experts)
        repeats = {Stream: np.where(op_fuser, 0.5, 1), Launches: np.where(grouped, 1, experts)}
        return [
            *(replace(operation, repeats=repeats[type(operation)]) for operation in between),
            Launches("experts", 2 * operators * calls),
        ]


def hf_experts(config: ConfigKeys, width: int, aux_loss: float = 1e-3, **more: Any) -> Json:
    """Reads the keys that all Hugging Face configs with experts share, in their several spellings."""
    count = config.first("num_local_experts", "n_routed_experts", "num_experts")
    topk = config.first("experts_per_token", "num_experts_per_tok")
    moe = {
        "num_moe_experts": count or config["num_experts"],
        "moe_router_topk": topk or config["num_experts_per_tok"],
        "moe_ffn_hidden_size": width,
        "moe_aux_loss_coeff": config.get("router_aux_loss_coef", aux_loss),
    }
    return {"moe": moe | more}
