"""Describes the GPU that the stand-ins claim to be. Megatron and Transformer Engine choose code by it."""

import sys
from types import SimpleNamespace

import torch

from .te.kernel import patch

# This is an H100, which has fused attention and fp8.
_GPU = SimpleNamespace(name="stand-in", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132)


def claim() -> None:
    patch(
        torch.cuda,
        is_available=lambda: True,
        get_device_properties=lambda *_: _GPU,
        get_device_capability=lambda *_: (_GPU.major, _GPU.minor),
    )


def set_capability(capability: float) -> None:
    """It must come before a model is built, since Transformer Engine then remembers what the GPU supports."""
    _GPU.major, _GPU.minor = divmod(round(10 * capability), 10)
    utils = sys.modules.get("transformer_engine.pytorch.utils")
    for member in vars(utils).values() if utils else ():
        if hasattr(member, "cache_clear"):
            member.cache_clear()
