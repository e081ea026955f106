"""Describes what fp8 and fp4 training change in Transformer Engine's linear layers."""

from typing import NamedTuple


class Quantization(NamedTuple):
    bits: int
    element_bytes: float  # including the element's share of its block's scale
    # Whether a whole tensor has one scale, so that its transpose has the same values.
    per_tensor: bool
    # The bytes moved per element of a cast, which runs once by rows and once by columns. Current scaling
    # first reads the tensor for its maximum. Delayed scaling does half of its casts inside the preceding
    # kernel.
    cast_bytes: float
    # Each side of a matrix product is a multiple of this. The tokens are a side of the weight's gradient.
    side_multiple: int = 16
    # Under sequence parallelism a rank casts its own tokens before it gathers them. They are a multiple of
    # this.
    shard_multiple: int = 8
    has_overlap_buffers: bool = True  # whether the buffers of tensor-parallel overlap can hold it


# The keys are Megatron's names for the recipes.
RECIPES = {
    "delayed": Quantization(8, 1, True, 3),
    "tensorwise": Quantization(8, 1, True, 6),
    "blockwise": Quantization(8, 1 + 4 / 128, False, 4, has_overlap_buffers=False),
    "mxfp8": Quantization(8, 1 + 1 / 32, False, 4, side_multiple=32, shard_multiple=32),
    "nvfp4": Quantization(
        4, 1 / 2 + 1 / 16, False, 7, side_multiple=32, shard_multiple=16, has_overlap_buffers=False
    ),
}


def usual_fp8_format(recipe: str) -> str:
    """Gradients fit the narrow range of e4m3 only if each block has its own scale."""
    return "e4m3" if recipe in ("mxfp8", "blockwise") else "hybrid"
