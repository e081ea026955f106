"""Experts that work in a narrower space than the hidden states, as in Nemotron 3 Super."""

from autotune.models.block import MicroBatch
from autotune.models.blocks.experts import MOE, Experts
from autotune.models.blocks.layer_block import SizeRule, engine_rule
from autotune.models.blocks.mlp import Mlp
from autotune.models.blocks.residual import backward_products, casts, forward_product
from autotune.models.costs import Launches, Operation, Parameter, SavedTensor, Sharding, in_module
from autotune.models.trunk import Size


class LatentExperts(Experts):
    """Tokens are narrowed before they are sent to their experts. The router and shared experts are not."""

    section, switch = "latent_moe", "moe_latent_size"
    replaces = (Mlp, Experts)

    moe_latent_size: Size

    @property
    def token_size(self) -> int:
        return self.moe_latent_size

    def size_rules(self) -> list[SizeRule]:
        overlap = SizeRule(
            "moe_shared_expert_overlap",
            "Experts in a latent space cannot be combined with moe_shared_expert_overlap.",
            lambda t: t["moe_shared_expert_overlap"],
        )
        return [*super().size_rules(), engine_rule("Experts in a latent space"), overlap]

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        weights = self._projections
        biases = [Parameter(f"{w.name}.bias", w.outputs) for w in weights if self.trunk.add_bias_linear]
        return [*super().parameters(sharding), *weights, *biases]

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        down, up = self._projections
        inputs = {up: batch.own_tokens * up.inputs}
        if batch.kernels.quantization:  # Otherwise it shares the router's input.
            inputs[down] = batch.hidden_elements
        own = (
            SavedTensor(f"{weight.name} input", elements, batch.operand_dtype, MOE, input_of=(weight.name,))
            for weight, elements in inputs.items()
        )
        return [*super().saved_tensors(batch), *own]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        products = [forward_product(weight, batch.own_tokens) for weight in self._projections]
        return [*super().forward(batch), *in_module("moe", [*products, *self._beside(batch, 2)])]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        products = [each for w in self._projections for each in backward_products(w, batch.own_tokens)]
        return [*super().backward(batch), *products, *self._beside(batch, 4)]

    @property
    def _projections(self) -> list[Parameter]:
        """Every rank holds both whole."""
        h, latent = self.trunk.hidden_size, self.moe_latent_size
        sizes = {"fc1_latent_proj": (latent, h), "fc2_latent_proj": (h, latent)}
        return [Parameter(name, *size, kind="matrix", quantized=True) for name, size in sizes.items()]

    def _beside(self, batch: MicroBatch, operators: int) -> list[Operation]:
        latent = batch.own_tokens * self.moe_latent_size
        return [*casts(batch, batch.hidden_elements, latent), Launches("latent projections", operators)]
