"""Every kind of block that a layer can have."""

from pkgutil import resolve_name

from autotune.models.blocks.layer_block import LayerBlock

# The blocks of a layer run in this order.
_NAMES = (
    "attention:Attention",
    "latent_attention:LatentAttention",
    "mlp:Mlp",
    "experts:Experts",
)
BLOCKS: tuple[type[LayerBlock], ...] = tuple(resolve_name(f"{__package__}.{name}") for name in _NAMES)
