"""Patches the parts of PyTorch that Transformer Engine uses and Megatron does not."""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .. import gpu
from .host_buffers import allow_pinning, on_host
from .kernel import as_one_kernel, patch

_FUSED_MODULES = ("megatron.core.fusions.", "megatron.core.activations", "transformer_engine.")


def pose_as_gpu(device: torch.device) -> None:
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    import_module("torch._dynamo")  # as it loads, it would look for the GPU that is about to be claimed
    gpu.claim()
    wrapper: Any = torch.Tensor._make_wrapper_subclass  # how fp8 tensors are made
    patch(
        torch.Tensor,
        # The offloading optimizer copies back only the weights that it finds to be on the host.
        is_cuda=property(lambda tensor: tensor.device.type == device.type and not on_host(tensor)),
        _make_wrapper_subclass=staticmethod(
            lambda *given, **named: wrapper(*given, **named | {"device": device})
        ),
    )
    patch(torch, compile=_compile)
    patch(torch.nn.functional, dropout=_dropout)
    allow_pinning(device)
    if device.type == "cpu":
        _allow_repeated_waits()
    else:
        _skip_triton_kernels()
        # The offloading optimizer uses PyTorch's fused Adam, which has a meta kernel but refuses it.
        patch(import_module("torch.optim.adam"), _device_dtype_check_for_fused=lambda *_, **__: None)


def _compile(function: Callable[..., Any] | None = None, **_: Any) -> Any:
    """On a GPU, a compiled activation is one kernel. Run eagerly, its temporaries would set the peak."""
    if function is None:
        return _compile
    if not getattr(function, "__module__", "").startswith(_FUSED_MODULES):
        return function
    kernel = as_one_kernel(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return (function if torch.is_grad_enabled() else kernel)(*arguments, **options)

    return call


def _dropout(x: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """A GPU keeps a byte for each element, where a CPU would keep a 16-bit factor."""
    if not training or not p:
        return x
    dropped = torch.native_dropout(x, p, True)[0]
    return x.copy_(dropped) if inplace else dropped


def _allow_repeated_waits() -> None:
    """Ring attention waits twice for a transfer. NCCL allows it, and gloo would wait for a second one."""

    def waiting_once(start: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, **named: SimpleNamespace(wait=functools.cache(start(*given, **named).wait))

    transfers = {name: waiting_once(getattr(dist, name)) for name in ("isend", "irecv")}
    patch(dist, **transfers)
    patch(dist.distributed_c10d, **transfers)


def _skip_triton_kernels() -> None:
    """Skips Triton's kernels on meta tensors. They only fill tensors that Python has allocated."""
    triton = import_module("triton")
    for launcher in (triton.JITFunction, triton.runtime.Autotuner):
        patch(launcher, run=lambda *_, **__: None)
