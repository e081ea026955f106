"""A throw-away block, which tests/models/test_new_block.py copies into the package as its one new file."""

from typing import Self

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.layer_block import SizeRule, narrow, tensor_rule
from autotune.models.blocks.mlp import Mlp
from autotune.models.blocks.residual import ResidualBlock
from autotune.models.costs import Operation, Parameter, Peak, SavedTensor, Sharding, Stream, in_module
from autotune.models.trunk import LayerPattern, Size


class Convolution(ResidualBlock):
    """A short convolution between two linear layers. Its layers have no attention and no dense MLP."""

    section, switch, pattern = "conv", "conv_channels", "conv_layer_freq"
    replaces = (Attention, Mlp)
    recompute_modules = ("conv",)

    conv_channels: Size
    conv_kernel_size: Size = 4
    conv_bias: bool = False
    conv_layer_freq: LayerPattern = 1

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        hidden, channels = self.trunk.hidden_size, self.conv_channels / sharding.tp
        return [
            *self.outer_parameters("norm"),
            Parameter("in_proj", channels, hidden, kind="matrix", split="column"),
            Parameter("conv", channels, self.conv_kernel_size + self.conv_bias),
            Parameter("out_proj", hidden, channels, kind="matrix", split="row"),
        ]

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        inner = SavedTensor("channels", 2 * batch.tokens * self.conv_channels / batch.tp, modules=("conv",))
        return [*self.outer_tensors(batch, "conv", "conv_norm"), inner]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        return [*self.outer_forward(batch), *in_module("conv", [self._convolution(batch)])]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        return [*self.outer_backward(batch), self._convolution(batch)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [Peak(batch.hidden_bytes)]

    def size_rules(self) -> list[SizeRule]:
        return [tensor_rule(self.conv_channels, f"the {self.conv_channels} channels")]

    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        return self.but(conv_channels=narrow(self.conv_channels, real.tp, proxy.tp))

    def _convolution(self, batch: MicroBatch) -> Operation:
        return Stream("convolution", 2 * self.conv_kernel_size * batch.tokens * self.conv_channels / batch.tp)
