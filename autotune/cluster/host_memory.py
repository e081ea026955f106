"""Finds how much host memory this process may use, and whether the kernel has killed any for lack of it."""

import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from autotune.units import GIB, MIB


def memory_limit_gib(root: Path = Path("/")) -> float:
    """Returns the least of the RAM, the limits of this cgroup and those above it, and what Slurm granted."""
    limits: list[int | None] = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _slurm_grant()]
    for group in _cgroups(root):
        limits += [_number(group / name, r"\A(\d+)") for name in ("memory.max", "memory.limit_in_bytes")]
    return min(limit for limit in limits if limit) / GIB


def locked_memory_limit_gib() -> float | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY else limit / GIB


def oom_kills(root: Path = Path("/")) -> int:
    """Returns the kernel's count of out-of-memory kills, from the nearest cgroup that keeps one."""
    files = [group / name for group in _cgroups(root) for name in ("memory.events", "memory.oom_control")]
    counts = (_number(file, r"^oom_kill (\d+)") for file in [*files, root / "proc/vmstat"])
    return next((count for count in counts if count is not None), 0)


def _cgroups(root: Path) -> Iterator[Path]:
    """Yields this process's memory cgroup and those above it. A container may mount only the top one."""
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.*)$", _read(root / "proc/self/cgroup"), re.M):
        if controllers == "" or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / part for part in (Path(path), *Path(path).parents))


def _slurm_grant() -> int:
    def count(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdigit() else 0

    per_cpu, per_gpu = (
        count("MEM_PER_CPU") * count("CPUS_ON_NODE"),
        count("MEM_PER_GPU") * count("GPUS_ON_NODE"),
    )
    return MIB * (count("MEM_PER_NODE") or per_cpu or per_gpu)


def _number(file: Path, pattern: str) -> int | None:
    match = re.search(pattern, _read(file), re.M)
    return int(match[1]) if match else None


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
