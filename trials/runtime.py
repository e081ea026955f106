"""Sets up a rank's environment, device and process group. Importing this module does not import torch."""

from __future__ import annotations

import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from datetime import timedelta
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from . import build_lock
from .errors import SetupError
from .plan import RankPlan
from .progress import Heartbeat
from .standins import te

if TYPE_CHECKING:
    import torch

# This is long enough for a checkpoint. A study has its own, shorter deadlines.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def prepare(on_gpu: bool, transformer_engine: bool) -> None:
    """Hides the packages that must not run. It must come before torch and Megatron are imported."""
    build_lock.arm()
    if transformer_engine and not on_gpu and (reason := te.why_unavailable()):
        raise SetupError(f"Without a GPU, Transformer Engine's layers need stand-in kernels. {reason}")
    if not transformer_engine:
        # Megatron takes its optimizer and final norm from whatever it can import.
        sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
    if not (transformer_engine and on_gpu):
        warnings.filterwarnings("ignore", ".*(Transformer ?Engine|Apex|absl).* not (installed|available)")
    # The warnings that Megatron's own code causes would bury a real one in every log.
    warnings.filterwarnings("ignore", ".*deprecated", module="megatron|torch")
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint|.*\.mimo\.")
    warnings.filterwarnings("ignore", "Please use DTensor|.*Profiler clears events")
    for name in ("megatron.core.rerun_state_machine", "megatron.core.models.gpt.gpt_model"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.WARNING)
    if not on_gpu:
        sys.modules.setdefault("apex", None)  # type: ignore[arg-type]
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"


def start(plan: RankPlan) -> torch.device:
    """Sets the process up for its device. It must come before Megatron is imported."""
    faulthandler.register(signal.SIGUSR2)  # The driver sends this to ask a hung rank for its stack.
    for name, value in plan.env.items():
        os.environ.setdefault(name, value)
    on_gpu = plan.device == "cuda"
    prepare(on_gpu, plan.transformer_engine)
    gc.disable()  # Collecting takes a quarter of the imports' time. `forget_existing_objects` resumes it.
    import torch

    from .standins import cuda, gpu

    if plan.device != "meta" and (ranks := int(os.environ.get("WORLD_SIZE", 0))) != plan.ranks:
        raise SetupError(f"The job has {plan.ranks} ranks, but torchrun started {ranks}.")
    if not on_gpu:
        if plan.device == "meta":
            device = cuda.join_on_meta(plan.meta_rank, plan.ranks, plan.fused_attention)
            gpu.set_capability(plan.compute_capability)
        else:
            device = cuda.run_on_cpu()
        if plan.transformer_engine:
            te.install(device)
        return device
    if not torch.cuda.is_available():
        raise SetupError(f"No CUDA GPUs are available to PyTorch {torch.__version__}.")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    if plan.transformer_engine:  # Megatron would hide a broken install until it builds a layer.
        import_module("transformer_engine.pytorch")
    return device


def join(device: torch.device) -> None:
    """Joins the other ranks, for the built-in trainer."""
    import torch.distributed as dist

    for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        os.environ.pop(name, None)  # Megatron sets these itself, and asserts that no other value is there
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)


def wait_for_peers(plan: RankPlan, heartbeat: Heartbeat) -> None:
    if plan.device != "meta":
        heartbeat.wait_for_reports(plan.ranks, COLLECTIVE_TIMEOUT.total_seconds())


def leave(status: int) -> NoReturn:
    """Exits at once. Tearing down process groups can wait for ever on a peer that has failed."""
    for child in multiprocessing.active_children():  # These are Megatron's checkpoint writers.
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
