"""Every kind of block that a layer can have."""

from pkgutil import resolve_name

from autotune.models.blocks.layer_block import LayerBlock

# The blocks of a layer run in this order.
_NAMES = (
    "attention:Attention",
    "gated_attention:GatedAttention",
    "chunked_attention:ChunkedAttention",
    "latent_attention:LatentAttention",
    "sparse_attention:SparseAttention",
    "delta_net:GatedDeltaNet",
    "mamba:Mamba",
    "mlp:Mlp",
    "experts:Experts",
    "latent_experts:LatentExperts",
)
BLOCKS: tuple[type[LayerBlock], ...] = tuple(resolve_name(f"{__package__}.{name}") for name in _NAMES)
