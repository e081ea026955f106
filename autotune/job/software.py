"""The installed software, as far as it decides which knobs work and what they cost."""

from typing import Literal, Self

from autotune.schema import Record

MUON_NEEDS = "Batched Muon needs Python 3.12 or later, megatron-core 0.20.1 and emerging-optimizers 0.3.0."
RULES_ALIKE_SINCE = (0, 20)  # No rule tells later releases of megatron-core apart.
NEW_MOE_DEFAULTS_SINCE = (0, 21)
STANDIN_KERNELS = "Transformer Engine's own Python runs on stand-ins for its kernels."


class Software(Record):
    """The defaults describe a production container."""

    device: Literal["cuda", "cpu"] = "cuda"
    # Without it, trials run Megatron's local layers with PyTorch's scaled_dot_product_attention.
    transformer_engine: bool = True
    gradient_accumulation_fusion: bool = True  # whether Apex's extension for it is installed
    deep_ep: bool = True  # The flex dispatcher needs DeepEP, as well as GPUs and Transformer Engine.
    hybrid_ep: bool = True  # Only some builds of DeepEP have HybridEP.
    # True if Transformer Engine is known to be 2.13 or later. Older Adam kernels widen bf16 moments to fp32.
    bf16_moments_kernel: bool = False
    # megatron-core's release, like (0, 16), if it is known to be older than `RULES_ALIKE_SINCE`.
    old_megatron: tuple[int, int] | None = None
    # True if megatron-core is known to default to grouped GEMM and the alltoall dispatcher.
    new_moe_defaults: bool = False

    def with_megatron(self, release: tuple[int, int] | None) -> Self:
        """Returns the software with what follows from megatron-core's release, if that is known."""
        if release is None:
            return self
        old = release if release < RULES_ALIKE_SINCE else None
        return self.but(old_megatron=old, new_moe_defaults=release >= NEW_MOE_DEFAULTS_SINCE)

    def megatron_before(self, *release: int) -> bool:
        return self.old_megatron is not None and self.old_megatron < release

    @property
    def standin_kernels(self) -> bool:
        """Says whether Transformer Engine's Python runs with PyTorch in place of its kernels."""
        return self.device == "cpu" and self.transformer_engine


def plain_torch(device: Literal["cuda", "cpu"]) -> Software:
    """Describes an environment with only PyTorch and Megatron."""
    return Software(device=device, transformer_engine=False, gradient_accumulation_fusion=False)
