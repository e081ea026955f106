"""Stands in for offload's pinned buffers. Without a GPU, only a mark tells them from device memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .kernel import patch

# The storage gets this attribute, which the memory tracker reads.
HOST_MARK = "is_host_buffer"
OUTSIDE_MARK = "is_outside_allocator"


def outside_allocator(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Returns device memory that PyTorch did not allocate. A trace leaves that to the predictor."""
    with _disable_current_modes():
        buffer = torch.empty(shape, dtype=dtype, device="meta")
    setattr(buffer.untyped_storage(), OUTSIDE_MARK, True)
    return buffer


def on_host(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and hasattr(tensor.untyped_storage(), HOST_MARK)


def allow_pinning(device: torch.device) -> None:
    for name in ("empty", "empty_like", "zeros", "tensor"):
        # A trace's buffers are meta tensors too, unless they have values that someone may read.
        place = device if name.startswith("empty") else torch.device("cpu")
        setattr(torch, name, _marking(getattr(torch, name), place))
    zeros_like, cpu = torch.zeros_like, torch.Tensor.cpu
    patch(
        torch,  # an optimizer makes its state beside its weights
        zeros_like=lambda x, **options: (
            _marked(zeros_like, x, **options) if on_host(x) else zeros_like(x, **options)
        ),
    )
    patch(torch.Tensor, pin_memory=lambda x: _marked(x.clone))
    if device.type == "meta":  # weights go to the host with no values
        patch(torch.Tensor, cpu=lambda x: _marked(x.clone) if x.dim() and x.is_floating_point() else cpu(x))


def _marked(create: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
    with _disable_current_modes():  # the tracker must not see it before it is marked
        buffer = create(*arguments, **options)
    setattr(buffer.untyped_storage(), HOST_MARK, True)
    return buffer


def _marking(factory: Callable[..., torch.Tensor], place: torch.device) -> Callable[..., torch.Tensor]:
    def create(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        if not pin_memory:
            return factory(*arguments, **options)
        return _marked(factory, *arguments, **options | {"device": place})

    return create
