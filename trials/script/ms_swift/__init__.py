"""Puts the probe inside ms-swift's `megatron sft`, which has its own arguments and its own training loop."""

import inspect
import os
from importlib import import_module
from typing import Any

from ...hooks import before_import

ARGUMENTS_MODULE, TRAINER_MODULE = "swift.megatron.arguments.sft_args", "swift.megatron.trainers.base"


def start_with_megatron() -> None:
    """ms-swift loads Transformer Engine first, so our set-up for Megatron would come too late."""
    before_import("swift.megatron", _start)


def _start() -> None:
    import_module("megatron")
    torch: Any = import_module("torch")
    if inspect.isbuiltin(torch.zeros):  # No stand-in has replaced it, so the GPU is real.
        return
    torch.jit._state.disable()  # TorchScript cannot compile the stand-ins for PyTorch's tensor factories.
    # ms-swift asserts that each of a node's ranks has a GPU.
    torch.cuda.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1))
