"""Adds what the loop of a user's script needs to run without a GPU."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..hooks import after_import, around

_DEVICE = SimpleNamespace(
    name="stand-in", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132
)


def run_training_loop_on(device: torch.device) -> None:
    import torch._dynamo  # It must load before CUDA seems to be there, or it looks for Triton's devices.

    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda *_: None,
        get_device_properties=lambda *_: _DEVICE,
        get_device_capability=lambda *_: (_DEVICE.major, _DEVICE.minor),
        device_memory_used=lambda *_: 0,
    )
    # Data loaders ask for pinned memory.
    torch.accelerator.is_available = lambda: False
    if not sys.modules.get("transformer_engine"):  # Its stand-ins pin memory in their own way.
        torch.Tensor.pin_memory = lambda self, *_, **__: self  # type: ignore[method-assign]
    around(dist, "init_process_group", _on_gloo)
    after_import("megatron.core.datasets.utils", _skip_make_in_a_wheel)
    after_import("megatron.core.pipeline_parallel.utils", _leave_affinity)
    if device.type == "meta":
        _answer_reads_with_ones()
        for name in ("megatron.training.training", "megatron.bridge.training.setup"):
            after_import(name, _build_on_meta)


def _on_gloo(original: Callable[..., None], backend: Any = None, *rest: Any, **options: Any) -> None:
    if not dist.is_initialized():
        options.pop("device_id", None)
        original("gloo", *rest, **options)


def _skip_make_in_a_wheel(module: Any) -> None:
    """A wheel has the compiled helpers and no Makefile, and Megatron exits when `make` fails."""
    if not Path(module.__file__).with_name("Makefile").exists():
        module.compile_helpers = lambda: None


def _leave_affinity(module: Any) -> None:
    """Fine-grained offload asks the driver which cores are near the GPU."""
    module.set_ideal_affinity_for_current_gpu = lambda: None


def _answer_reads_with_ones() -> None:
    """Meta tensors have no values, but the loop reads some for its logs."""

    def read(original: Callable[..., Any], tensor: torch.Tensor, *rest: Any, **options: Any) -> Any:
        known = torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor
        return original(known, *rest, **options)

    for name in ("tolist", "cpu", "numpy", "__format__"):
        around(torch.Tensor, name, read)


def _build_on_meta(module: Any) -> None:
    """torch.nn's own layers would start on the CPU, and lose Megatron's marks when they are moved."""

    def build(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with torch.device("meta"):
            return original(*arguments, **options)

    for name in ("setup_model_and_optimizer", "_build_distributed_model"):
        if hasattr(module, name):
            around(module, name, build)
