"""Lets a rank run several trials. It frees what one trial held, and waits for the next."""

import contextlib
import functools
import gc
import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import destroy_rerun_state_machine
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher

from .files import NEXT_FILE, idle_path, write_json
from .memory import bytes_in_use, reset_peak_host_bytes
from .progress import Heartbeat

POLL_S = 0.05


def next_folder(heartbeat: Heartbeat, device: torch.device) -> Path:
    """Tells the driver how much memory is still in use. If that is too much, the driver ends the process."""
    release_memory()
    write_json(idle_path(heartbeat.folder, heartbeat.rank), {"leftover_bytes": bytes_in_use(device)})
    while NEXT_FILE not in os.listdir(heartbeat.folder):  # noqa: PTH208  # A listing refreshes NFS's cache.
        time.sleep(POLL_S)
    reset_peak_host_bytes()
    return Path(json.loads((heartbeat.folder / NEXT_FILE).read_text()))


def release_memory() -> None:
    gc.unfreeze()
    if engine := sys.modules.get("transformer_engine.pytorch.module.base"):
        engine.destroy_ub()  # These are the buffers of tensor-parallel overlap.
        getattr(engine, "_dummy_wgrads", {}).clear()  # It keeps a tensor for each shape of weight.
    for name in ("quantization", "fp8"):  # The module's name depends on the release.
        if module := sys.modules.get(f"transformer_engine.pytorch.{name}"):
            module.FP8GlobalStateManager.reset()  # It would go on reducing the old layers' maxima.
    for package in ("pipeline_parallel", "activation_policy.offload"):  # It moved in 0.21.
        if offload := sys.modules.get(f"megatron.core.{package}.fine_grained_activation_offload"):
            offload.PipelineOffloadManager.OFFLOAD_MGR = None  # It would offload what the last model had.
    destroy_groups()
    # Without a reset, later trials would get kernels for dynamic shapes, and after eight shapes none.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    for candidate in gc.get_objects():  # Some caches, such as the rotary embeddings', hold their module.
        if type(candidate) is functools._lru_cache_wrapper and candidate.__module__.startswith("megatron"):
            candidate.cache_clear()
        # A dispatcher keeps the router's output, whose graph holds the model in a cycle hidden from `gc`.
        elif issubclass(type(candidate), MoETokenDispatcher):
            vars(candidate).clear()
    gc.collect()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        with contextlib.suppress(AttributeError):
            torch._C._host_emptyCache()


def destroy_groups() -> None:
    """Megatron only forgets its groups. Each would keep its polling thread, or its NCCL buffers."""
    parallel_state.destroy_model_parallel()
    destroy_rerun_state_machine()
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    if "torch.distributed.tensor" in sys.modules:  # FSDP's tensors remember an earlier mesh's groups.
        getattr(import_module("torch.distributed.tensor.debug"), "_clear_sharding_prop_cache", lambda: None)()
