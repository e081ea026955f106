"""The base class of all blocks, and what a block is told about the micro batch that it prices."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from autotune.models.costs import Array, Dtype, Operation, Parameter, Peak, SavedTensor, Sharding
from autotune.models.quantization import Quantization
from autotune.models.trunk import Trunk
from autotune.schema import Record

Table = Any  # a `ConfigTable`, which this package cannot import because the knobs import it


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
        """Says whether PyTorch's own CPU operators run, which save other tensors than a GPU's kernels."""
        return self.on_cpu and not self.fused

    @property
    def keeps_scores(self) -> bool:
        return self.attention in ("unfused", "math")


class MicroBatch:
    """One micro batch as one rank sees it, for each config of a table. A block reads its own knobs there."""

    def __init__(self, table: Table, kernels: Kernels) -> None:
        self.table, self.kernels = table, kernels
        self.hidden_size, self.seq_length = table.model.hidden_size, table.job.seq_length
        self.tp, self.cp = table.tp, table.cp
        self.sharding = Sharding(table.tp, table.ep, table.expert_tp)
        self.sequence_parallel = table["sequence_parallel"] & (table.tp > 1)
        self.samples = table.mbs
        self.tokens: Array = table.mbs * (self.seq_length / table.cp)
        # A column-parallel layer takes the hidden states of all the rank's tokens.
        self.gathered_bytes: Array = 2 * self.tokens * self.hidden_size
        # Under sequence parallelism, the norms and residuals hold only a part of those tokens.
        self.own_tokens: Array = self.tokens / np.where(self.sequence_parallel, table.tp, 1)
        self.hidden_elements: Array = self.own_tokens * self.hidden_size
        self.hidden_bytes: Array = 2 * self.hidden_elements
        # This is the size of an element of the inputs that linear layers save.
        self.operand_dtype = kernels.quantization.element_bytes if kernels.quantization else Dtype.HALF
        self.frozen = table.job.lora is not None  # whether the model's own weights get no gradients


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
    return 0 if batch.kernels.accumulation_fusion or batch.frozen else 2 * weight.size
