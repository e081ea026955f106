"""Everything that stands in for a GPU, so that Megatron's own code runs on CPU ranks or on meta tensors.

- `cuda` gives PyTorch's answers when that code asks for CUDA.
- `experts` adds what experts and latent attention need.
- `mixers` replaces the kernels of Mamba and DeltaNet with the plain PyTorch in `recurrences`.
- `sparse_attention` replaces that attention's fused kernels, on meta tensors only.
- `gpu` says which GPU they claim to be.
- `deep_ep` and `graphs` replace DeepEP and CUDA graphs, on meta tensors only.
- `training_loop` adds what the loop of a user's script needs.
- `te` replaces Transformer Engine's kernels.
"""
