"""Adds what the loop of a user's script needs to run without a GPU."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..errors import note_made_up_value
from ..hooks import after_import, around
from . import gpu
from .te.kernel import patch


@functools.cache
def run_training_loop_on(device: torch.device) -> None:
    import torch._dynamo  # It must load before CUDA seems to be there, or it looks for Triton's devices.

    gpu.claim()
    vars(torch.cuda).update(
        device_count=lambda: 1,
        set_device=lambda *_: None,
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
        # On a GPU, PyTorch's Adam updates all tensors at once, with temporaries as large as they are.
        adam = sys.modules["torch.optim.optimizer"]
        patch(adam, _get_foreach_kernels_supported_devices=lambda: ["meta"])
        after_import("megatron.core.rerun_state_machine", _never_rerun)
        if sys.modules.get("transformer_engine"):
            for package in ("fusions", "ops.norm"):  # It moved in 0.21.
                after_import(f"megatron.core.{package}.fused_layer_norm", _as_with_apex)
        for name in ("megatron.training.training", "megatron.bridge.training.setup"):
            after_import(name, _build_on_meta)


def _on_gloo(original: Callable[..., None], backend: Any = None, *rest: Any, **options: Any) -> None:
    if not dist.is_initialized():
        options.pop("device_id", None)
        original(backend if "fake" in str(backend) else "gloo", *rest, **options)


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
        if tensor.is_meta:
            note_made_up_value()
            tensor = torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
        return original(tensor, *rest, **options)

    def to_host(original: Callable[..., Any], tensor: torch.Tensor, *rest: Any, **options: Any) -> Any:
        """Transformer Engine's stand-ins move weights to the host without values."""
        is_weight = tensor.dim() and tensor.is_floating_point() and sys.modules.get("transformer_engine")
        return original(tensor) if is_weight else read(original, tensor, *rest, **options)

    for name in ("tolist", "numpy", "__format__"):
        around(torch.Tensor, name, read)
    around(torch.Tensor, "cpu", to_host)


def _never_rerun(module: Any) -> None:
    """The loop asks all ranks whether to run the passes again, and would read a made-up yes."""
    module.RerunStateMachine._reduce_any = lambda self, asked: tuple(asked) if type(asked) is list else asked


def _as_with_apex(module: Any) -> None:
    """BERT's head takes its norm from Apex, which a container with Transformer Engine has too."""

    def apply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, shape: Any, eps: float) -> Any:
        return torch.nn.functional.layer_norm(x, shape, weight, bias, eps)

    module.HAVE_FUSED_LAYER_NORM = True
    module.FusedLayerNormAffineFunction = SimpleNamespace(forward=apply, apply=apply)


def _build_on_meta(module: Any) -> None:
    """torch.nn's own layers would start on the CPU, and lose Megatron's marks when they are moved."""

    def build(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with torch.device("meta"):
            return original(*arguments, **options)

    for name in ("setup_model_and_optimizer", "_build_distributed_model"):
        if hasattr(module, name):
            around(module, name, build)
