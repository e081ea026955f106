"""Stands in for the fused kernels of sparse attention, which are cuDNN's or TileLang's.

On CPU ranks Megatron falls back on its own PyTorch code. On meta tensors, these functions keep the tensors
that the autograd functions in Megatron's `dsa_cudnn_kernels.py` keep, but have none of their temporaries.
"""

from typing import Any

import torch

from ..hooks import after_import, around
from .te.kernel import patch


def install(device: torch.device) -> None:
    def declined(*_: Any, **__: Any) -> None:
        return None

    kernels = {
        "run_fused_qk_topk": _top_keys,
        "run_fused_qk_topk_with_loss": _top_keys_with_loss,
        "run_fused_absorbed_sparse_attention": _attention,
    }
    chosen = kernels if device.type == "meta" else dict.fromkeys(kernels, declined)
    after_import(
        "megatron.core.transformer.experimental_attention_variant.dsa_kernels",
        lambda module: patch(module, run_fused_dsa_attention=declined, **chosen),
    )
    if device.type == "meta":
        after_import("megatron.core.transformer.experimental_attention_variant.dsa", _trust_other_ranks)
    after_import(
        "megatron.core.transformer.transformer_config",
        lambda module: patch(module, _validate_dsa_kernel_backend_dependencies=declined),
    )


def _trust_other_ranks(module: Any) -> None:
    """Skips sparse attention's check of the other ranks' lengths.

    Megatron asks the context-parallel ranks for their lengths, and skips that if it has no group.
    """
    if hasattr(module, name := "_validate_nonpacked_cp_uniform_length"):
        around(module, name, lambda check, **given: check(**given | {"cp_group": None}))


class _Keeping(torch.autograd.Function):
    """Returns an empty tensor of a shape, and keeps `kept` and that result until the backward pass."""

    @staticmethod
    def forward(ctx: Any, shape: Any, kept: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        output = inputs[0].new_empty(shape)
        ctx.save_for_backward(output, *inputs, *kept)
        ctx.inputs = len(inputs)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, *map(torch.empty_like, ctx.saved_tensors[1 : 1 + ctx.inputs])


def _top_keys(config: Any, query: Any, key: Any, weights: Any, topk: int, *_: Any, **__: Any) -> Any:
    tokens, samples = query.shape[:2]
    return query.new_empty((samples, tokens, min(topk, len(key))), dtype=torch.int32), None


def _top_keys_with_loss(
    config: Any, query: Any, key: Any, weights: Any, topk: int, /, *_: Any, **__: Any
) -> Any:
    """The real one keeps the three inputs' gradients, which are as large as the inputs."""
    return *_top_keys(config, query, key, weights, topk), _Keeping.apply((), [], query, key, weights).float()


def _attention(config: Any, query: Any, key: Any, chosen: Any, scale: float, width: int, **_: Any) -> Any:
    statistics = query.new_empty(query.shape[:3], dtype=torch.float32)
    return _Keeping.apply((*query.shape[:3], width), [chosen, statistics], query, key)
