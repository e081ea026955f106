"""Measures peak memory. On a GPU it asks the allocator and CUDA, and elsewhere it follows every tensor."""

import contextlib
import functools
import gc
import resource
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .standins.te.host_buffers import HOST_MARK, OUTSIDE_MARK


class Peak:
    """Records the most memory that was in use inside `watch`."""

    def __init__(self, device: torch.device, limit_bytes: int | None = None) -> None:
        self.device, self.limit_bytes = device, limit_bytes  # The limit holds only without a GPU.
        self.allocated_bytes = 0
        self.device_bytes = 0
        self.offloaded_bytes = 0  # On a GPU this stays 0, and they count as the process's host memory.

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        with self._watch_gpu() if self.device.type == "cuda" else self._watch_tensors():
            yield

    @contextlib.contextmanager
    def _watch_gpu(self) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        before = _outside_pytorch()
        yield
        self.allocated_bytes = max(self.allocated_bytes, torch.cuda.max_memory_allocated())
        whole = torch.cuda.max_memory_reserved() + max(before, _outside_pytorch())
        self.device_bytes = max(self.device_bytes, whole)

    @contextlib.contextmanager
    def _watch_tensors(self) -> Iterator[None]:
        gc.collect()
        with _Tracker(self.device, self.limit_bytes) as tracker, tracker.following_resizes():
            yield
        self.allocated_bytes = self.device_bytes = max(self.allocated_bytes, tracker.on_device.peak)
        self.offloaded_bytes = max(self.offloaded_bytes, tracker.on_host.peak)


def _outside_pytorch() -> int:
    """Returns the bytes of the CUDA context, NCCL's buffers and the loaded kernels."""
    free, total = torch.cuda.mem_get_info()
    return max(0, total - free - torch.cuda.memory_reserved())


def bytes_in_use(device: torch.device) -> int:
    """Returns what PyTorch holds, plus what CUDA and NCCL have allocated since the first call."""
    if device.type != "cuda":
        with _Tracker(device) as tracker:
            return tracker.on_device.live
    return torch.cuda.memory_reserved() + max(0, _outside_pytorch() - _first_outside_pytorch())


@functools.cache
def _first_outside_pytorch() -> int:
    """This is first read after one trial, so it includes the loaded kernels, which every trial has."""
    return _outside_pytorch()


def reset_peak_host_bytes() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def forget_existing_objects() -> None:
    """Hides all that exists so far from the tracker, and from the garbage collector, whose scans of
    PyTorch's and Megatron's modules would stall timed steps."""
    gc.freeze()
    gc.enable()


def peak_host_bytes() -> int:
    """Returns the process's peak resident memory, which includes pinned buffers."""
    with contextlib.suppress(OSError, IndexError):
        # Unlike `ru_maxrss`, this does not start from the peak of the process that launched us.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@dataclass
class _Bytes:
    live: int = 0
    peak: int = 0

    def add(self, count: int) -> None:
        self.live += count
        self.peak = max(self.peak, self.live)


class _Tracker(TorchDispatchMode):
    """Counts the storages that are alive on entry, and each that an operator returns, until it is freed."""

    def __init__(self, device: torch.device, limit_bytes: int | None = None) -> None:
        super().__init__()
        self.device, self.limit_bytes = device, limit_bytes
        self.on_device, self.on_host = _Bytes(), _Bytes()
        self._sizes: dict[int, int] = {}
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._lock = threading.RLock()  # gloo's threads free tensors too.

    def __enter__(self) -> "_Tracker":
        for candidate in gc.get_objects():
            if issubclass(type(candidate), torch.Tensor):
                self._see(candidate)
                self._see(candidate.grad if candidate.is_leaf else None)
        return super().__enter__()

    def following_resizes(self) -> contextlib.AbstractContextManager[Any]:
        """FSDP and some kinds of recompute free a tensor by emptying its storage, which no operator shows."""
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            if storage.device == self.device:
                self._count(storage)
            return resized

        return patch.object(torch.UntypedStorage, "resize_", resize_and_count)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, before = func(*args, **(kwargs or {})), self.on_device.live
        for value in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            self._see(value)
        if self.limit_bytes and self.on_device.live > max(self.limit_bytes, before):
            raise torch.OutOfMemoryError(  # These are the words of PyTorch's own error.
                f"CUDA out of memory. Tried to allocate {self.on_device.live - before} bytes. "
                f"CPU rank {torch.distributed.get_rank()} has a total capacity of {self.limit_bytes} bytes "
                f"of which {max(self.limit_bytes - before, 0)} bytes is free. Of the allocated memory "
                f"{before} bytes is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
            )
        return result

    def _see(self, value: Any) -> None:
        value = getattr(value, "_local_tensor", value)  # FSDP's DTensors claim the size of all shards.
        if isinstance(value, torch.Tensor) and value.device == self.device:
            self._count(value.untyped_storage())

    def _count(self, storage: torch.UntypedStorage) -> None:
        if hasattr(storage, OUTSIDE_MARK):
            return
        key, size = id(storage), storage.nbytes()
        place = self.on_host if hasattr(storage, HOST_MARK) else self.on_device
        with self._lock:
            if key not in self._references:
                self._references[key] = weakref.ref(storage, lambda _: self._free(key, place))
            place.add(size - self._sizes.get(key, 0))
            self._sizes[key] = size

    def _free(self, key: int, place: _Bytes) -> None:
        with self._lock:
            del self._references[key]
            place.add(-self._sizes.pop(key))
