"""What a block of a model is, what it is told about a config, and the pieces that blocks share."""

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
    """The code that runs: what the config asks for, as far as it is installed."""

    on_cpu: bool
    transformer_engine: bool  # its layers; otherwise Megatron's local ones
    fused: bool  # norms, activations and Adam are Transformer Engine's or Apex's
    # "fused" (cuDNN or PyTorch) and "flash" never keep the s x s scores. "unfused" does, and so does
    # "math", which is what PyTorch runs on a CPU when attention has dropout.
    attention: Literal["fused", "flash", "unfused", "math"]
    loss_fusion: Literal["native", "te"] | None
    accumulation_fusion: bool
    rope_fusion: bool
    bias_dropout_fusion: bool
    softmax_fusion: bool
    softmax_in_fp32: bool
    layer_scaling: bool  # of the attention scores
    deterministic: bool
    quantization: Quantization | None

    @property
    def pytorch_on_cpu(self) -> bool:
        """PyTorch's own CPU operators run. The stand-in kernels keep what a GPU's would."""
        return self.on_cpu and not self.fused

    @property
    def keeps_scores(self) -> bool:
        return self.attention in ("unfused", "math")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How tokens reach the experts, and how those run."""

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
    pads_routing: Array  # to the multiple that quantized products need, in place of a copy of the tokens
    shared_overlap: Array
    # With buffers of a fixed size, the host never waits for the counts. 0 where their size follows the
    # tokens.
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
        """Of what a layer's linear layers keep of their inputs."""
        return self.kernels.quantization.element_bytes if self.kernels.quantization else Dtype.HALF

    @cached_property
    def tokens(self) -> Array:
        return self.samples * (self.seq_length / self.cp)

    @cached_property
    def gathered_bytes(self) -> Array:
        """Of the hidden states of all the rank's tokens, which a column-parallel layer takes."""
        return 2 * self.tokens * self.hidden_size

    @cached_property
    def hidden_bytes(self) -> Array:
        """Of the hidden states as the norms and residuals hold them."""
        return self.gathered_bytes / np.where(self.sequence_parallel, self.tp, 1)

    @cached_property
    def hidden_elements(self) -> Array:
        return self.hidden_bytes / 2

    @cached_property
    def own_tokens(self) -> Array:
        """Those that the norms and residuals hold."""
        return self.hidden_elements / self.hidden_size


class Block(Record):
    """A piece of a model that states its own cost."""

    trunk: Trunk = Field(exclude=True, repr=False)

    @abstractmethod
    def parameters(self, sharding: Sharding) -> list[Parameter]:
        """In the order in which Megatron registers them."""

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
        """What selective recompute of a tensor's `modules` keeps, in place of what it drops."""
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
        """On a CPU, PyTorch's RMSNorm is a chain of fp32 operators."""
        return batch.kernels.pytorch_on_cpu and self.trunk.normalization == "RMSNorm"

    def norm_tensors(
        self, batch: MicroBatch, elements: Array, *modules: str, offload: str | None = None
    ) -> list[SavedTensor]:
        """What a norm keeps for its own backward pass."""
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
        """Of the dropout on the hidden states: a byte for each element, or on a CPU a factor."""
        if not self.trunk.hidden_dropout:
            return []
        dtype = Dtype.HALF if batch.kernels.pytorch_on_cpu else Dtype.BYTE
        return [SavedTensor("dropout mask", batch.hidden_elements, dtype)]


def weight_gradient_bytes(batch: MicroBatch, weight: Parameter) -> Array:
    """A weight's own gradient, on its way into the gradient buffer."""
    return 0 if batch.kernels.accumulation_fusion else 2 * weight.size
