"""The built-in trainer: Megatron-Core's GPT, BERT or hybrid model, on synthetic tokens or on proteins."""

# The kinds of block that `layers.py` builds. The driver refuses a model with any other.
BLOCKS = (
    *("Attention", "GatedAttention", "LatentAttention", "SparseAttention", "GatedDeltaNet", "Mamba"),
    *("Mlp", "Experts", "LatentExperts"),
)
