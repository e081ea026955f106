"""Finds this node's GPUs through NVML, which creates no CUDA context."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import AutotuneError
from autotune.units import GIB, format_gib

# A GPU that lists a process is busy above this, which is less than any CUDA context takes.
CONTEXT_GIB = 0.25
# A container may not see other processes, so a GPU is also busy above the share that an idle one uses.
IDLE_SHARE = 0.02
# These lend their memory to the operating system, whose page cache can spill into it.
_SHARE_MEMORY_WITH_HOST = ("GH200", "GB200", "GB300")
_MASK_WORDS = 16  # Each word of an affinity mask covers 64 cores.
ALLOW_BUSY_VARIABLE = "AUTOTUNE_ALLOW_BUSY_GPUS"


class Device(NamedTuple):
    id: str  # as CUDA_VISIBLE_DEVICES spells it
    name: str
    memory_gib: float
    used_gib: float
    pids: list[int]
    near_cores: tuple[int, ...] = ()  # These are the cores of its NUMA node.

    @property
    def in_use(self) -> bool:
        return self.used_gib > (CONTEXT_GIB if self.pids else max(1.0, IDLE_SHARE * self.memory_gib))

    @property
    def busy(self) -> bool:
        """No trial may start on a GPU that is busy."""
        lent_to_host = not self.pids and any(name in self.name for name in _SHARE_MEMORY_WITH_HOST)
        return self.in_use and not lent_to_host and os.environ.get(ALLOW_BUSY_VARIABLE) != "1"

    def occupancy(self) -> str:
        owners = f" by process {', '.join(map(str, self.pids))}" if self.pids else ""
        return f"GPU {self.id} has {format_gib(self.used_gib)} in use{owners}"


def visible_devices() -> list[Device]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES allows. A GPU that does not answer is an error."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is not None and mask.strip().lower() in ("", "-1", "none", "nodevfiles"):
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if absent and not any(Path("/dev").glob("nvidia[0-9]*")):
            return []
        raise AutotuneError(f"The NVIDIA driver does not answer: {error}.") from None
    try:
        every = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
        ids = every if mask is None else [word.strip() for word in mask.split(",") if word.strip()]
        return [_describe(pynvml, id, every) for id in dict.fromkeys(ids) if every and id != "-1"]
    except pynvml.NVMLError as error:
        raise AutotuneError(f"A GPU does not answer: {error}.") from None
    finally:
        pynvml.nvmlShutdown()


def _describe(nvml: Any, id: str, every: list[str]) -> Device:
    if id.startswith("MIG-"):
        handle = nvml.nvmlDeviceGetHandleByUUID(id)
    else:
        # Only the GPUs asked for are touched: another one may be faulty.
        handles = (nvml.nvmlDeviceGetHandleByIndex(int(i)) for i in every if i == id or id not in every)
        handle = next((h for h in handles if id in every or nvml.nvmlDeviceGetUUID(h).startswith(id)), None)
    if handle is None:
        raise AutotuneError(f"CUDA_VISIBLE_DEVICES names GPU {id!r}, but this node has {len(every)} GPUs.")
    try:
        # Version 2 reports separately the NVIDIA driver's reserve, which CUDA cannot allocate.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except nvml.NVMLError:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    pids = []
    with suppress(nvml.NVMLError):
        pids = [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    cores: list[int] = []
    with suppress(nvml.NVMLError):
        words = nvml.nvmlDeviceGetCpuAffinity(handle, _MASK_WORDS)
        cores = [core for core in range(64 * _MASK_WORDS) if words[core // 64] >> core % 64 & 1]
    total = memory.total - getattr(memory, "reserved", 0)
    return Device(id, nvml.nvmlDeviceGetName(handle), total / GIB, memory.used / GIB, pids, tuple(cores))
