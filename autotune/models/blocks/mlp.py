"""The dense MLP."""

from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from autotune.models.block import MicroBatch, weight_gradient_bytes
from autotune.models.blocks.layer_block import SizeRule, narrow, tensor_rule
from autotune.models.blocks.residual import ResidualBlock
from autotune.models.costs import (
    Array,
    Launches,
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
from autotune.models.trunk import Size, Trunk


class FeedForward(NamedTuple):
    """Two linear layers with an activation between them, as a dense MLP and every expert have."""

    trunk: Trunk
    width: Array  # the activation's width on one rank
    prefix: str = ""  # of the linear layers' names
    token_size: int | None = None  # the width of its input and output, if that is not the hidden size

    @property
    def fc1_width(self) -> Array:
        return self.width * (2 if self.trunk.gated_linear_unit else 1)

    def parameters(self, **details: Any) -> list[Parameter]:
        h = self.token_size or self.trunk.hidden_size
        fc1, fc2 = f"{self.prefix}linear_fc1", f"{self.prefix}linear_fc2"
        parameters = [
            Parameter(fc1, self.fc1_width, h, kind="matrix", split="column", quantized=True, **details),
            Parameter(fc2, h, self.width, kind="matrix", split="row", quantized=True, **details),
        ]
        if self.trunk.add_bias_linear:
            parameters.append(Parameter(f"{fc1}.bias", self.fc1_width, **details))
            parameters.append(Parameter(f"{fc2}.bias", h, **details))
        return parameters

    def sizes(self, tokens: Array) -> tuple[Array, Array]:
        """Returns the bytes of the first linear layer's output, and those of the activation's output."""
        return 2 * tokens * self.fc1_width, 2 * tokens * self.width

    def saved_tensors(self, batch: MicroBatch, tokens: Array, *modules: str) -> list[SavedTensor]:
        fc2 = (f"{self.prefix}linear_fc2",)
        tensors = [
            SavedTensor("fc1 output", tokens * self.fc1_width, modules=modules),
            SavedTensor("activation", tokens * self.width, batch.operand_dtype, modules, input_of=fc2),
        ]
        if self.trunk.gated_linear_unit and not batch.kernels.fused:
            tensors += [SavedTensor(name, tokens * self.width, modules=modules) for name in ("gate", "value")]
        return tensors

    def activation_forward(self, batch: MicroBatch, tokens: Array) -> list[Operation]:
        fc1, activation = self.sizes(tokens)
        moved = fc1 + activation
        if not batch.kernels.fused:  # the bias, and each operator of SwiGLU, makes a pass of its own
            moved = moved + (2 * fc1 if self.trunk.add_bias_linear else 0)
            moved = moved + (4 * activation if self.trunk.gated_linear_unit else 0)
        return [Stream("activation", moved), Launches("activation", 2)]

    def activation_backward(self, batch: MicroBatch, tokens: Array) -> list[Operation]:
        fc1, activation = self.sizes(tokens)
        moved = (3 if self.trunk.add_bias_linear else 2) * fc1 + activation
        if self.trunk.gated_linear_unit and not batch.kernels.fused:
            moved = moved + 8 * activation
        return [Stream("activation", moved), Launches("activation", 2)]


class Mlp(ResidualBlock):
    letter = "-"
    recompute_modules = ("layernorm", "mlp")
    offload_modules = ("mlp_norm",)
    fusable_norm = True

    ffn_hidden_size: Size

    @model_validator(mode="before")
    @classmethod
    def _derive_width(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("ffn_hidden_size") is None:
            return data | {"ffn_hidden_size": 4 * data["trunk"].hidden_size}
        return data

    def size_rules(self) -> list[SizeRule]:
        return [tensor_rule(self.ffn_hidden_size, f"the MLP's width of {self.ffn_hidden_size}")]

    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        return self.but(ffn_hidden_size=narrow(self.ffn_hidden_size, real.tp, proxy.tp))

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        return [*self.outer_parameters("pre_mlp_layernorm"), *self._inner(sharding).parameters()]

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        return [*self.outer_tensors(batch, "mlp", "mlp_norm"), *self._inner_tensors(batch)]

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        return self.norm_checkpoint(batch, "mlp_norm")

    def forward(self, batch: MicroBatch) -> list[Operation]:
        activation = self._inner(batch.sharding).activation_forward(batch, batch.tokens)
        return in_graph("mlp", in_module("mlp", [*self.outer_forward(batch), *activation]))

    def backward(self, batch: MicroBatch) -> list[Operation]:
        activation = self._inner(batch.sharding).activation_backward(batch, batch.tokens)
        return in_graph("mlp", [*self.outer_backward(batch), *activation])

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [Peak(batch.gathered_bytes + batch.hidden_bytes)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        fc1, activation = self._inner(batch.sharding).sizes(batch.tokens)
        fc1_weight, fc2_weight = self.linears(batch.sharding)
        freed = saved_bytes(self._inner_tensors(batch))
        gathered = np.where(batch.sequence_parallel, batch.gathered_bytes, 0)
        dropout = sum(batch.hidden_bytes - mask.size for mask in self.dropout_masks(batch))

        in_fc2 = activation + np.maximum(gathered, dropout) + weight_gradient_bytes(batch, fc2_weight)
        in_fc1 = fc1 - freed + batch.gathered_bytes + weight_gradient_bytes(batch, fc1_weight)
        in_fc1 += np.where(batch.sequence_parallel, batch.hidden_bytes, 0)
        # Megatron's own layers gather the input into a buffer that they keep, and frozen ones need no input.
        if batch.kernels.transformer_engine and not batch.frozen:
            in_fc1 += gathered
        recomputed_output = np.where(batch.table.recomputes("mlp"), batch.hidden_bytes, 0)
        inside = largest(in_fc2, fc1, in_fc1) + recomputed_output
        in_norm = self.norm_backward_bytes(batch) - freed
        return [Peak(batch.hidden_bytes + np.maximum(inside, in_norm))]

    def _inner(self, sharding: Sharding) -> FeedForward:
        return FeedForward(self.trunk, self.ffn_hidden_size / sharding.tp)

    def _inner_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        return self._inner(batch.sharding).saved_tensors(batch, batch.tokens, "mlp")
