"""The entries in which a block states its cost: parameters, saved tensors and operations.

Sizes are those on one rank. Each is a number, or an array with a value for each config.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

Array = Any  # a number, or an array that broadcasts to (pipeline stages, configs)
# A process group. "dispatch" is the expert and the expert-tensor groups together.
Group = Literal["tensor", "context", "expert", "expert_tensor", "dispatch"]

# The parts of a step's time that operations add to.
MATMUL, ATTENTION, STREAM = "matrix products", "attention", "memory-bound kernels"
TENSOR, CONTEXT, LAUNCH = "tensor-parallel traffic", "context-parallel traffic", "waiting for kernel launches"
EXPERT = "expert-parallel traffic"
# They follow a wait for the GPU, so no queued kernel hides them. They are shown as part of LAUNCH.
SYNC = "launches after a wait"


class Dtype(IntEnum):
    """The bytes of one element."""

    BYTE = 1
    HALF = 2  # bf16 or fp16
    FLOAT = 4


def largest(*sizes: Array) -> Array:
    return reduce(np.maximum, sizes)


class Sharding(NamedTuple):
    """The parallel sizes over which a layer's weights are split."""

    tp: Array = 1
    ep: Array = 1
    expert_tp: Array = 1


@dataclass(frozen=True)
class Parameter:
    name: str
    outputs: Array
    inputs: Array = 1
    _: KW_ONLY
    kind: Literal["matrix", "table", "vector"] = "vector"  # a table is an embedding
    # The side that the tensor group splits: a column-parallel layer's outputs, or a row-parallel's inputs.
    split: Literal["column", "row"] | None = None
    dtype: Dtype = Dtype.HALF
    quantized: bool = False  # whether its products run in fp8 or fp4 in such a job
    expert: bool = False  # whether it belongs to a routed expert, which has its own replicas
    copies: Array = 1  # one for each of the rank's experts

    @property
    def size(self) -> Array:
        return self.outputs * self.inputs * self.copies


@dataclass(frozen=True)
class SavedTensor:
    """A tensor that the forward pass keeps for the backward pass."""

    name: str
    elements: Array
    dtype: Array = Dtype.HALF  # or the bytes of a quantized element, with its share of a scale
    modules: tuple[str, ...] = ()  # recomputing any of these drops it
    _: KW_ONLY
    offload: str | None = None  # the module whose fine-grained offload moves it to the host
    routed: bool = False  # it grows with the tokens that the rank's experts get
    # The linear layers that read it, if only their weights' gradients need it. Frozen ones do not keep it.
    input_of: tuple[str, ...] = ()

    @property
    def size(self) -> Array:
        """The tensor's size in bytes."""
        return self.elements * self.dtype


def saved_bytes(tensors: Iterable[SavedTensor]) -> Array:
    return sum(tensor.size for tensor in tensors)


class Peak(NamedTuple):
    """The bytes that a block holds beyond its saved tensors, at a moment when its memory may peak."""

    temporaries: Array = 0
    logits: Array = 0


@dataclass(frozen=True)
class Operation:
    name: str
    _: KW_ONLY
    part: str
    repeats: Array = 1
    modules: tuple[str, ...] = ()  # recomputing any of these runs it again
    for_weights: bool = False  # only weights' gradients need it, so a frozen model skips it


@dataclass(frozen=True)
class Matmul(Operation):
    """A batch of `batch` products, each of an m x k and a k x n matrix."""

    m: Array
    n: Array
    k: Array
    batch: Array = 1
    part: str = field(default=MATMUL, kw_only=True)
    quantized: bool = field(default=False, kw_only=True)
    kernels: Array = field(default=1, kw_only=True)  # how many kernels run the batch, one after another
    result_bytes: float = field(default=2, kw_only=True)  # the bytes moved for each element of the result
    ragged: bool = field(default=False, kw_only=True)  # whether the products differ in their number of tokens
    weight: Parameter | None = field(default=None, kw_only=True)  # that the m tokens pass through, either way


@dataclass(frozen=True)
class Stream(Operation):
    """Memory-bound kernels that read and write `size` bytes in all."""

    size: Array
    kernels: Array = 1
    part: str = field(default=STREAM, kw_only=True)


@dataclass(frozen=True)
class FusedAttention(Operation):
    """One call of a kernel that never stores the attention scores."""

    queries: Array  # the number of queries, summed over all heads
    keys: Array  # the number of keys that each query attends to
    head_size: float  # the mean of the key size and the value size
    flash: bool  # whether it is flash-attn 2 rather than cuDNN
    part: str = field(default=ATTENTION, kw_only=True)


@dataclass(frozen=True)
class RandomDraws(Operation):
    count: Array
    part: str = field(default=ATTENTION, kw_only=True)


@dataclass(frozen=True)
class Launches(Operation):
    """Operators that the host issues."""

    count: Array
    part: str = field(default=LAUNCH, kw_only=True)
    graph: str | None = field(default=None, kw_only=True)  # the module whose CUDA graph replays them


@dataclass(frozen=True)
class Transfer(Operation):
    """An all-gather or reduce-scatter of `size` bytes in all, or a send or all-to-all of `size` per rank."""

    kind: Literal["gather", "send", "all_to_all"]
    size: Array
    group: Group
    _: KW_ONLY
    ranks: Array | None = None  # set if only some ranks of the group take part
    calls: Array = 1
    beside: Sequence[Operation] = ()  # the kernels that can hide it
    overlap: Array = 1  # the fraction of their time during which it can run


@dataclass(frozen=True)
class Dispatch(Operation):
    """DeepEP's or HybridEP's exchange of `size` bytes of tokens, each of which goes to `topk` experts."""

    size: Array
    topk: int
    reach: float  # the fraction of the experts that one token may choose from
    across_nodes_by_nvlink: Array  # whether it uses NVLink between nodes, on a fabric that spans several
    part: str = field(default=EXPERT, kw_only=True)


def in_graph(module: str, operations: Iterable[Operation]) -> list[Operation]:
    return [replace(op, graph=module) if isinstance(op, Launches) else op for op in operations]


def in_module(module: str, operations: Iterable[Operation]) -> list[Operation]:
    return [replace(operation, modules=(*operation.modules, module)) for operation in operations]
