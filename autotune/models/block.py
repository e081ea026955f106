"""The base class of all blocks, and what a block is told about the micro batch that it prices."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from autotune.models.costs import Array, Dtype, Operation, Parameter, Peak, SavedTensor, Sharding
from autotune.models.quantization import Quantization
from autotune.models.trunk import Trunk
from autotune.schema import Record


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """The kernels that run: those that the config asks for, as far as they are installed."""

    on_cpu: bool
    transformer_engine: bool  # whether the layers are Transformer Engine's or Megatron's local ones
    fused: bool  # whether norms, activations and Adam use the kernels of Transformer Engine or Apex
    # "fused" (cuDNN or PyTorch) and "flash" never keep the s x s scores. "unfused" does, and so does
    # "math", which is what PyTorch runs on a CPU when attention has dropout.
    attention: Literal["fused", "flash", "unfused", "math"]
    loss_fusion: Literal["native", "te"] | None
    accumulation_fusion: bool
    rope_fusion: bool
    bias_dropout_fusion: bool
    softmax_fusion: bool
    softmax_in_fp32: bool
    layer_scaling: bool  # whether the attention scores are scaled by the layer's number
    deterministic: bool
    quantization: Quantization | None

    @property
    def pytorch_on_cpu(self) -> bool:
        """Whether PyTorch's own CPU operators run. Stand-in kernels do not count: they save what a GPU's do."""
        return self.on_cpu and not self.fused

    @property
    def keeps_scores(self) -> bool:
        return self.attention in ("unfused", "math")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How tokens reach the experts, and which kernels the experts run."""

    # The dispatcher gathers all tokens on every rank, exchanges a copy for each expert, or is DeepEP's or
    # HybridEP's ("flex").
    all_gather: Array
    all_to_all: Array
    flex: Array
    hybrid_ep: Array
    grouped_gemm: Array
    permute_fusion: Array
    router_fusion: Array
    op_fuser: Array  # the activation and the casts run inside the products
    pads_routing: Array  # The routing map is padded for quantized products, which saves a copy.
    shared_overlap: Array
    # A rank's fixed buffers as a multiple of its even share of tokens, or 0 if their size follows the tokens.
    # With fixed buffers, the host never waits for the token counts.
    buffer_factor: Array


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """One micro batch, as one rank sees it."""

    kernels: Kernels
    hidden_size: int
    seq_length: int
    samples: Array
    sharding: Sharding
    routing: Routing
    cp: Array
    sequence_parallel: Array
    tp_comm_overlap: Array
    # Context parallelism passes keys round a ring, splits heads by all-to-all, or gathers all the keys.
    ring_ranks: Array
    all_to_all_ranks: Array
    gathers_keys: Array
    recomputes: Callable[[str], Array]  # whether selective recompute covers a module

    @property
    def tp(self) -> Array:
        return self.sharding.tp

    @property
    def operand_dtype(self) -> Array:
        """The bytes per element of the inputs that linear layers save."""
        return self.kernels.quantization.element_bytes if self.kernels.quantization else Dtype.HALF

    @cached_property
    def tokens(self) -> Array:
        return self.samples * (self.seq_length / self.cp)

    @cached_property
    def gathered_bytes(self) -> Array:
        """The bytes of the hidden states of all the rank's tokens, as a column-parallel layer takes them."""
        return 2 * self.tokens * self.hidden_size

    @cached_property
    def hidden_bytes(self) -> Array:
        """The bytes of the hidden states in the norms and residuals, which sequence parallelism splits."""
        return self.gathered_bytes / np.where(self.sequence_parallel, self.tp, 1)

    @cached_property
    def hidden_elements(self) -> Array:
        return self.hidden_bytes / 2

    @cached_property
    def own_tokens(self) -> Array:
        """The number of tokens in the rank's norms and residuals."""
        return self.hidden_elements / self.hidden_size


class Block(Record):
    """A piece of a model that states its own costs, in the entries of `costs.py`."""

    trunk: Trunk = Field(exclude=True, repr=False)

    @abstractmethod
    def parameters(self, sharding: Sharding) -> list[Parameter]:
        """Returns one rank's parameters, in the order in which Megatron registers them."""

    @abstractmethod
    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]: ...

    @abstractmethod
    def forward(self, batch: MicroBatch) -> list[Operation]: ...

    @abstractmethod
    def backward(self, batch: MicroBatch) -> list[Operation]: ...

    @abstractmethod
    def backward_peaks(self, batch: MicroBatch) -> list[Peak]: ...

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return []

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns the tensors that are saved only when selective recompute covers one of their `modules`."""
        return []

    def attention_flops(self, seq_length: int) -> float:
        """Returns the FLOPs of one token's forward pass that are not products with weights."""
        return 0

    def forward_flops(self, seq_length: int) -> float:
        """Returns the FLOPs of one token's forward pass."""
        multiplied = [
            p for p in self.parameters(Sharding()) if p.kind == "matrix" or p.name == "output_layer"
        ]
        return 2 * sum(map(self.active_size, multiplied)) + self.attention_flops(seq_length)

    def active_size(self, parameter: Parameter) -> float:
        """Returns the number of the parameter's elements that one token passes through."""
        return float(parameter.size)

    def parameter_count(self) -> float:
        return sum(parameter.size for parameter in self.parameters(Sharding()))

    def active_parameter_count(self) -> float:
        return sum(map(self.active_size, self.parameters(Sharding())))

    def matrices(self, sharding: Sharding) -> list[Parameter]:
        return [parameter for parameter in self.parameters(sharding) if parameter.kind == "matrix"]

    def norm_parameters(self, name: str, width: int) -> list[Parameter]:
        parts = ("weight", "bias") if self.trunk.normalization == "LayerNorm" else ("weight",)
        return [Parameter(f"{name}.{part}", width) for part in parts if self.trunk.norm_weights]

    def composite_norm(self, batch: MicroBatch) -> bool:
        """Returns whether a norm runs as a chain of fp32 operators, as PyTorch's RMSNorm does on a CPU."""
        return batch.kernels.pytorch_on_cpu and self.trunk.normalization == "RMSNorm"

    def norm_tensors(
        self, batch: MicroBatch, elements: Array, *modules: str, offload: str | None = None
    ) -> list[SavedTensor]:
        """Returns the tensors that a norm saves for its own backward pass."""
        if self.composite_norm(batch):
            names = ("norm input", "normalised input")
            return [SavedTensor(name, elements, Dtype.FLOAT, modules) for name in names]
        return [
            SavedTensor("norm input", elements, Dtype.HALF, modules, offload=offload),
            SavedTensor("norm statistics", 2 * elements / self.trunk.hidden_size, Dtype.FLOAT, modules),
        ]

    def norm_backward_bytes(self, batch: MicroBatch) -> Array:
        return batch.hidden_bytes * (7 if self.composite_norm(batch) else 1)

    def dropout_masks(self, batch: MicroBatch) -> list[SavedTensor]:
        """Returns the hidden dropout's mask, which has a byte per element, or on a CPU a 16-bit factor."""
        if not self.trunk.hidden_dropout:
            return []
        dtype = Dtype.HALF if batch.kernels.pytorch_on_cpu else Dtype.BYTE
        return [SavedTensor("dropout mask", batch.hidden_elements, dtype)]


def weight_gradient_bytes(batch: MicroBatch, weight: Parameter) -> Array:
    """Returns the size of the temporary gradient that is computed before it is added to the buffer."""
    return 0 if batch.kernels.accumulation_fusion else 2 * weight.size
