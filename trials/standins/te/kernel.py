"""Makes a PyTorch function look like one GPU kernel to the memory tracker."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

# The keys are the values of Transformer Engine's `DType`.
TORCH_DTYPES = {
    0: torch.uint8,
    2: torch.int32,
    4: torch.float32,
    5: torch.float16,
    6: torch.bfloat16,
    7: torch.float8_e4m3fn,
    8: torch.float8_e5m2,
}


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A dispatch mode, such as the one that tracks memory, sees the results and none of the temporaries."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with _disable_current_modes(), torch.no_grad():
            results = function(*arguments, **options)
        for result in tree_leaves(results):
            for part in result.get_data_tensors() if hasattr(result, "get_data_tensors") else [result]:
                if isinstance(part, torch.Tensor):
                    part.detach()  # This operator returns the same storage, so the tracker sees it.
        return results

    return call


def patch(owner: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def refuse(unsupported: Any, what: str) -> None:
    if unsupported:
        raise NotImplementedError(f"The stand-ins for Transformer Engine's kernels do not cover {what}.")
