"""Turns what any block costs in full training into what it costs with frozen weights and adapters.

The adapters are Megatron-Bridge's `ParallelLinearAdapter`, without dropout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from autotune.job.job import Job
from autotune.job.lora import Lora
from autotune.knobs.table import ConfigTable
from autotune.models.block import Block, MicroBatch
from autotune.models.blocks.residual import ResidualBlock, backward_products, forward_product
from autotune.models.costs import (
    EXPERT,
    TENSOR,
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
    Transfer,
    largest,
)
from autotune.predictor.pipeline import Updates

# An adapter's pass has two of Megatron's own linear layers, a scaling, a copy and a sum. Together they cost
# the host as much as this many of Transformer Engine's modules.
ADAPTER_OPERATORS = 3


def as_trained(block: Block, job: Job) -> Block:
    return FrozenBlock.model_construct(trunk=block.trunk, block=block, lora=job.lora) if job.lora else block


def updates_of(table: ConfigTable, numbers: Sequence[int]) -> Updates:
    return (AdapterUpdates if table.job.lora else Updates)(table, numbers)


class FrozenBlock(Block):
    """A block whose weights get no gradients, with an adapter beside each linear layer that is a target."""

    block: Block
    lora: Lora

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        return self.lora.adapters(self.block.parameters(sharding), sharding)

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        """An adapter keeps its input in 16 bits, and whole even under sequence parallelism."""
        saved = self.block.saved_tensors(batch)
        tensors = [tensor for tensor in saved if not tensor.input_of]
        shared: set[str] = set()  # the inputs that an earlier adapter already keeps
        for product, weight in self._adapted(self.block.forward(batch)):
            own = next((tensor for tensor in saved if weight.name in tensor.input_of), None)
            like = own or SavedTensor("input", 0, modules=product.modules)
            elements = 0 if like.name in shared else like.elements
            shared.add(like.name)
            if weight.split == "column" and not weight.expert:
                elements = np.where(batch.sequence_parallel, product.m * product.k, elements)
            tensors.append(replace(like, elements=elements, dtype=Dtype.HALF))
            if self._follows_fused_norm(batch, weight):
                # A layer that hands its norm's output to an adapter still saves its own part or copy of it.
                differs = batch.sequence_parallel | (batch.kernels.quantization is not None)
                tensors.append(replace(like, elements=np.where(differs, like.elements, 0)))
            narrow = product.m * product.batch * self.lora.rank
            tensors.append(SavedTensor("adapter", narrow, modules=product.modules, routed=weight.expert))
        return tensors

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        return self.block.checkpoint_inputs(batch)

    def forward(self, batch: MicroBatch) -> list[Operation]:
        return self._with_adapters(batch, self.block.forward(batch), backward=False)

    def backward(self, batch: MicroBatch) -> list[Operation]:
        return self._with_adapters(batch, _without_weights(self.block.backward(batch)), backward=True)

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        """The weight's output and the adapter's exist at once."""
        outputs = [2 * p.m * p.batch * p.n for p, _ in self._adapted(self.block.forward(batch))]
        return [*self.block.forward_peaks(batch), Peak(largest(0, *outputs))]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return self.block.backward_peaks(batch)

    def _follows_fused_norm(self, batch: MicroBatch, weight: Parameter) -> bool:
        block = self.block
        return (
            isinstance(block, ResidualBlock)
            and block.fuses_norm(batch)
            and weight.name in block.norm_readers()
        )

    def _adapted(self, operations: Sequence[Operation]) -> Iterator[tuple[Matmul, Parameter]]:
        for operation in operations:
            if isinstance(operation, Matmul) and operation.weight and self.lora.adapts(operation.weight):
                yield operation, operation.weight

    def _with_adapters(self, batch: MicroBatch, own: list[Operation], backward: bool) -> list[Operation]:
        graph = next((operation.graph for operation in own if isinstance(operation, Launches)), None)
        operations = list(own)
        for product, weight in self._adapted(own):
            tokens, parts = product.m * product.batch, self.lora.adapter(weight, batch.sharding)
            added: list[Operation] = [
                Launches("adapter", ADAPTER_OPERATORS, graph=None if weight.expert else graph),
                *_traffic(batch, weight, tokens, self.lora.rank, backward),
            ]
            if backward:  # The input gets two gradients, which are then added.
                added += [each for part in parts for each in backward_products(part, tokens)]
                added.append(Stream("adapter", 6 * tokens * weight.inputs, 2))
            else:  # The weight's output is copied, and the adapter's is added to it.
                added += [forward_product(part, tokens) for part in parts]
                scattered = weight.split == "row" and not weight.expert
                added.append(
                    Stream("adapter", 10 * (batch.own_tokens if scattered else tokens) * weight.outputs, 3)
                )
            operations += [replace(operation, modules=product.modules) for operation in added]
        return operations


def _without_weights(operations: Sequence[Operation]) -> list[Operation]:
    """Leaves out the work for the weights' gradients, which then cannot hide a transfer either."""
    return [
        replace(each, beside=_without_weights(each.beside)) if isinstance(each, Transfer) else each
        for each in operations
        if not each.for_weights
    ]


def _traffic(
    batch: MicroBatch, weight: Parameter, tokens: Array, rank: int, backward: bool
) -> list[Operation]:
    """Returns an adapter's collectives, none of which is hidden. An all-reduce counts as two."""
    if weight.split is None:
        return []
    if weight.expert:
        gather, sharded = partial(Transfer, kind="gather", group="expert_tensor", part=EXPERT), np.False_
    else:
        gather, sharded = (
            partial(Transfer, kind="gather", group="tensor", part=TENSOR),
            batch.sequence_parallel,
        )
    narrow = gather("adapter", size=2 * tokens * rank, repeats=2 if backward or weight.split == "row" else 1)
    if weight.split == "row":  # Its output is gathered, and under sequence parallelism its gradient too.
        wide, repeats = weight.outputs, np.where(sharded, 1, 0) if backward else 1
    else:  # With tp_comm_overlap, the adapter gathers its own input, and the weight's gather is not hidden.
        overlap = np.where(batch.table["tp_comm_overlap"] & sharded, 1, 0)
        wide, repeats = weight.inputs, np.where(sharded, overlap, 2) if backward else 2 * overlap
    return [narrow, gather("adapter", size=2 * tokens * wide, repeats=repeats)]


class AdapterUpdates(Updates):
    """Stages whose buffers hold only the adapters. `frozen` has the model's own weights."""

    def __init__(self, table: ConfigTable, numbers: Sequence[int]) -> None:
        super().__init__(table, numbers)
        self.frozen = Updates(table, numbers)

    @cached_property
    def layer_matrices(self) -> list[list[Parameter]]:
        trained = ([as_trained(block, self.job) for block in layer] for layer in self.kinds)
        return [[part for block in layer for part in block.parameters(self.sharding)] for layer in trained]

    @cached_property
    def layer_parameters(self) -> list[tuple[list[Parameter], Array]]:
        return list(zip(self.layer_matrices, self.kind_weights, strict=True))

    @cached_property
    def _parameters(self) -> list[tuple[list[Parameter], Array]]:
        return self.layer_parameters

    @cached_property
    def output_layer(self) -> Parameter:
        """It has no part in the buffers."""
        return Parameter("output_layer", 0)

    @cached_property
    def mean_matrix_size(self) -> Array:
        parts = [part for layer in self.layer_matrices for part in layer]
        return sum(part.size for part in parts) / sum(part.copies for part in parts)
