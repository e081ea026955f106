"""Runs Transformer Engine's own Python on CPU ranks and meta tensors, with PyTorch in place of its kernels.

Only the calling process changes. Nothing here imports `autotune`, and importing this imports no torch.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib import metadata, util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# The compiled functions take their arguments by position, and other releases order them differently.
RELEASES = ("2.20", "2.21")
SWITCH_VARIABLE = "AUTOTUNE_TE_STANDIN"


def why_unused() -> str | None:
    """Returns why a run without a GPU must use Megatron's local layers, or None if it need not."""
    return f"{SWITCH_VARIABLE} is 0." if os.environ.get(SWITCH_VARIABLE) == "0" else why_unavailable()


def why_unavailable() -> str | None:
    try:
        version = metadata.version("transformer_engine")
    except metadata.PackageNotFoundError:
        return "Transformer Engine's Python package is not installed. The `simulate` extra brings it."
    if ".".join(version.split(".")[:2]) not in RELEASES:
        return f"The stand-in kernels fit Transformer Engine {' and '.join(RELEASES)}, not {version}."
    if not util.find_spec("triton"):
        return "Transformer Engine imports Triton, which is not installed. The `simulate` extra brings it."
    return None


@functools.cache
def install(device: torch.device) -> None:
    """Call it once PyTorch sends `cuda` tensors to `device`, and before Megatron is imported."""
    if device.type not in ("cpu", "meta"):
        raise ValueError(f"The stand-in kernels are for a CPU or meta tensors, not for {device}.")
    if sys.modules.get("transformer_engine") or "megatron.core" in sys.modules:
        raise RuntimeError("The stand-in kernels must come before Transformer Engine and Megatron load.")
    if reason := why_unavailable():
        raise RuntimeError(reason)
    from . import extensions, imports, pytorch

    pytorch.pose_as_gpu(device)
    sys.modules.update(extensions.modules())
    imports.load_without_libraries(device)
