"""Holds what most blocks share: a norm, a column- and a row-parallel linear layer, and a residual."""

from dataclasses import replace
from typing import Any

import numpy as np

from autotune.models.block import MicroBatch
from autotune.models.blocks.layer_block import LayerBlock
from autotune.models.costs import (
    TENSOR,
    Array,
    Launches,
    Matmul,
    Operation,
    Parameter,
    SavedTensor,
    Sharding,
    Stream,
    Transfer,
)

CAST_OPERATORS = 1  # for each linear layer in each pass
ADDED_BYTES = 6  # per element, to add a gradient to its buffer: the mean of 4 in bf16 and 8 in fp32


class ResidualBlock(LayerBlock):
    def linears(self, sharding: Sharding) -> tuple[Parameter, Parameter]:
        """Returns the column-parallel weight and the row-parallel weight."""
        by_split = {matrix.split: matrix for matrix in self.matrices(sharding)}
        return by_split["column"], by_split["row"]

    def outer_parameters(self, norm: str) -> list[Parameter]:
        names = [norm, "post_layernorm"][: self.trunk.norms_per_block]
        return [part for name in names for part in self.norm_parameters(name, self.trunk.hidden_size)]

    def fuses_norm(self, batch: MicroBatch) -> bool:
        """Returns whether the norm runs inside the first linear layer, so it cannot be recomputed alone."""
        return self.fusable_norm and batch.kernels.transformer_engine

    def norm_readers(self) -> tuple[str, ...]:
        """Names the linear layers for whose weights' gradients the norm's output is saved."""
        return (self.linears(Sharding())[0].name,)

    def outer_tensors(
        self, batch: MicroBatch, module: str, norm: str | None, linear: str | None = None
    ) -> list[SavedTensor]:
        """Returns the tensors that the norm before `module` and the dropout after it save.

        `norm` and `linear` are fine-grained offload's names for the norm and for the first linear layer.
        """
        elements, readers = batch.hidden_elements, self.norm_readers()
        output = SavedTensor("norm output", elements, offload=linear, input_of=readers)
        if self.fuses_norm(batch):
            tensors = self.norm_tensors(batch, elements, offload=linear)
            tensors.append(replace(output, dtype=batch.operand_dtype, modules=(module,)))
        else:
            tensors = self.norm_tensors(batch, elements, "layernorm", offload=norm)
            tensors.append(replace(output, modules=("layernorm",)))
        if self.trunk.norms_per_block == 2:
            tensors += self.norm_tensors(batch, elements)
        return [*tensors, *self.dropout_masks(batch)]

    def norm_checkpoint(self, batch: MicroBatch, norm: str) -> list[SavedTensor]:
        if self.fuses_norm(batch):
            return []
        return [SavedTensor("norm input", batch.hidden_elements, modules=("layernorm",), offload=norm)]

    def outer_forward(self, batch: MicroBatch) -> list[Operation]:
        return [*self.residual_forward(batch), *linears_forward(batch, *self.linears(batch.sharding))]

    def outer_backward(self, batch: MicroBatch) -> list[Operation]:
        return [*self.residual_backward(batch), *linears_backward(batch, *self.linears(batch.sharding))]

    def residual_forward(self, batch: MicroBatch) -> list[Operation]:
        masks = 0.5 if self.trunk.hidden_dropout else 0  # a byte for each two-byte element
        unfused, norms = self._unfused_residual_operators(batch), self.trunk.norms_per_block
        modules = () if self.fuses_norm(batch) else ("layernorm",)
        return [
            Stream("norm", 2 * norms * batch.hidden_bytes, modules=modules),
            Launches("norm", 2 * norms, modules=modules),
            Stream("residual", (3 + masks + 2 * unfused) * batch.hidden_bytes, 2 + unfused),
            Launches("residual", 2 + unfused),
        ]

    def residual_backward(self, batch: MicroBatch) -> list[Operation]:
        # Passes over the hidden states: the residual's and the norms', then dropout's and the bias's.
        passes = 3 + 4 * self.trunk.norms_per_block
        passes_more = (2.5 if self.trunk.hidden_dropout else 0) + (1 if self.trunk.add_bias_linear else 0)
        return [
            Stream("norm and residual", (passes + passes_more) * batch.hidden_bytes, 5),
            Launches("norm and residual", 1 + self.trunk.norms_per_block),
        ]

    def _unfused_residual_operators(self, batch: MicroBatch) -> int:
        """Unless they are fused with the residual, the bias and the dropout each make a pass of their own."""
        if batch.kernels.bias_dropout_fusion:
            return 0
        return sum([self.trunk.add_bias_linear, self.trunk.hidden_dropout > 0])


def forward_product(weight: Parameter, tokens: Array, **details: Any) -> Matmul:
    details |= {"quantized": weight.quantized, "weight": weight}
    return Matmul(weight.name, tokens, weight.outputs, weight.inputs, **details)


def backward_products(weight: Parameter, tokens: Array, **details: Any) -> tuple[Matmul, Matmul]:
    """Returns the product for the input's gradient, and the product for the weight's gradient."""
    name, details = weight.name, details | {"quantized": weight.quantized}
    of_weight: dict[str, Any] = details | {"result_bytes": ADDED_BYTES, "for_weights": True}
    return (
        Matmul(f"{name} input gradient", tokens, weight.inputs, weight.outputs, weight=weight, **details),
        Matmul(f"{name} gradient", weight.outputs, weight.inputs, tokens, **of_weight),
    )


def casts(batch: MicroBatch, *operands: Array) -> list[Operation]:
    """Returns the operations that quantize tensors with these numbers of elements."""
    if not (quantization := batch.kernels.quantization):
        return []
    return [
        Stream("casts", quantization.cast_bytes * sum(operands), 2 * len(operands)),
        Launches("casts", CAST_OPERATORS * len(operands)),
    ]


def linears_forward(batch: MicroBatch, column: Parameter, row: Parameter) -> list[Operation]:
    first, second = forward_product(column, batch.tokens), forward_product(row, batch.tokens)
    return [
        *(first, second),
        *pipelined(batch, first, _gathered_operand_bytes(batch)),
        *pipelined(batch, second, batch.gathered_bytes),
        *casts(batch, batch.hidden_elements, batch.tokens * row.inputs),
        Launches("linears", 2 + _collective_operators(batch)),
    ]


def linears_backward(batch: MicroBatch, column: Parameter, row: Parameter) -> list[Operation]:
    column_input, column_weight = backward_products(column, batch.tokens)
    row_input, row_weight = backward_products(row, batch.tokens)
    sharded, operand_bytes = np.where(batch.sequence_parallel, 1, 0), _gathered_operand_bytes(batch)
    halves = 2 - sharded  # a reduce-scatter, or a whole all-reduce
    return [
        *(row_input, row_weight, column_input, column_weight),
        *pipelined(batch, row_input, operand_bytes, repeats=sharded),
        # The column-parallel layer always hides its collectives behind its two products.
        tensor_transfer("input", operand_bytes, beside=[column_input], repeats=sharded, for_weights=True),
        tensor_transfer(
            "input gradient", halves * batch.gathered_bytes, calls=halves, beside=[column_weight]
        ),
        *casts(batch, batch.hidden_elements, batch.tokens * column.outputs),
        Launches("linears", (2 if batch.frozen else 4) + _collective_operators(batch)),
    ]


def _gathered_operand_bytes(batch: MicroBatch) -> Array:
    """Sequence parallelism gathers a product's operand after quantizing it, so it sends fewer bytes."""
    return batch.gathered_bytes * np.where(batch.sequence_parallel, batch.operand_dtype / 2, 1)


def tensor_transfer(name: str, size: Array, **details: Any) -> Transfer:
    """Returns an all-gather or a reduce-scatter over the tensor group, which is half of an all-reduce."""
    return Transfer(name, "gather", size, "tensor", part=TENSOR, **details)


def pipelined(batch: MicroBatch, product: Matmul, size: Array, repeats: Array = 1) -> list[Operation]:
    """Returns a product's collective. With overlap, each piece of the product hides the next transfer."""
    pieces = np.where(batch.table["tp_comm_overlap"], batch.tp, 0)
    overlap = np.maximum(pieces - 1, 0) / batch.tp
    return [
        tensor_transfer(product.name, size, beside=[product], overlap=overlap, repeats=repeats),
        Stream("pieces", 0, pieces, part=TENSOR, repeats=repeats),
    ]


def _collective_operators(batch: MicroBatch) -> Array:
    return np.select([batch.sequence_parallel, batch.tp > 1], [1.5, 0.5], 0)
