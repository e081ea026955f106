"""Makes the system calls that Python's `os` lacks, by name."""

import ctypes
import os
import platform
from functools import cache

import system_calls

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


@cache
def numbers() -> dict[str, int]:
    """Returns the number of each system call that this machine's architecture has."""
    machine = platform.machine()
    return dict(system_calls.syscalls().load_arch_table({"aarch64": "arm64"}.get(machine, machine)))


def syscall(name: str, *arguments: object) -> int:
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in (numbers()[name], *arguments))
    if (result := _libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)
