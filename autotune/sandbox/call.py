"""Reads, changes or answers the system call at which a traced process has stopped."""

import ctypes
import os
import platform
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from autotune.sandbox.libc import numbers, syscall

_GETREGSET, _SETREGSET = 0x4204, 0x4205
_NT_PRSTATUS, _NT_ARM_SYSTEM_CALL = 1, 0x404
_PAGE = 4096
_RED_ZONE = 128  # A function may keep its variables in this many bytes below the stack pointer.


class _Registers(NamedTuple):
    """These are the places in an architecture's `user_regs_struct` that hold each part of a call."""

    size: int
    number: int
    result: int
    stack: int
    arguments: tuple[int, ...]


_REGISTERS = {
    "x86_64": _Registers(size=27, number=15, result=10, stack=19, arguments=(14, 13, 12, 7, 9, 8)),
    "aarch64": _Registers(size=34, number=8, result=0, stack=31, arguments=(0, 1, 2, 3, 4, 5)),
}


@cache
def _names() -> dict[int, str]:
    return {number: name for name, number in numbers().items()}


class Call:
    def __init__(self, pid: int) -> None:
        self.pid, self._places = pid, _REGISTERS[platform.machine()]
        self._registers = (ctypes.c_int64 * self._places.size)()
        self._transfer(_GETREGSET, _NT_PRSTATUS, self._registers)
        self.name = _names().get(self._registers[self._places.number], "unknown")
        self.arguments: list[int] = [self._registers[place] for place in self._places.arguments]
        self.was_changed = False
        self.on_return: Callable[[int], int] | None = None  # It may give the process another result.
        self._texts: dict[int, str] = {}
        self._free = self._registers[self._places.stack] - _RED_ZONE

    def number(self, index: int) -> int:
        """Returns an argument whose type in C is `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            if os.pwrite(memory.fileno(), data, address) < len(data):
                raise OSError("The process has no memory there.")

    def text(self, index: int) -> str:
        """Returns the string that an argument points to. A null pointer gives an empty one."""
        if index not in self._texts:
            self._texts[index] = self._text_at(self.arguments[index]) if self.arguments[index] else ""
        return self._texts[index]

    def pointers(self, index: int) -> list[int]:
        """Returns the entries of an array such as `argv`, which a null pointer ends."""
        found: list[int] = []
        address = self.arguments[index]
        while address and 0 not in found:
            page = self.read(address, _PAGE - address % _PAGE)
            found += memoryview(page).cast("q") or [0]
            address += len(page)
        return found[: found.index(0)] if found else []

    def texts(self, index: int) -> list[str]:
        return [self._text_at(address) for address in self.pointers(index)]

    def replace(self, index: int, value: str | Sequence[str | int]) -> None:
        """Points an argument to another string, or to an array of strings and of pointers to them."""
        self._registers[self._places.arguments[index]] = self._store(value)
        self._transfer(_SETREGSET, _NT_PRSTATUS, self._registers)
        self.was_changed = True

    def answer(self, result: int) -> None:
        """Skips the call. The process gets `result`, which is a negative `errno` for a failure."""
        self._registers[self._places.result] = result
        self._become(-1)

    def exit_instead(self) -> None:
        """Ends the process as if it had succeeded."""
        self._registers[self._places.arguments[0]] = 0
        self._become(numbers()["exit_group"])

    def finish(self) -> None:
        """Runs as the call returns, and undoes `replace`, since compiled code relies on those registers."""
        self._transfer(_GETREGSET, _NT_PRSTATUS, self._registers)
        if self.on_return:
            with suppress(OSError):  # The process may have been killed meanwhile.
                self._registers[self._places.result] = self.on_return(self._registers[self._places.result])
        for place, value in zip(self._places.arguments, self.arguments, strict=True):
            if place != self._places.result:
                self._registers[place] = value
        self._transfer(_SETREGSET, _NT_PRSTATUS, self._registers)

    def _become(self, number: int) -> None:
        if platform.machine() == "aarch64":
            self._transfer(_SETREGSET, _NT_ARM_SYSTEM_CALL, ctypes.c_int(number))
        else:
            self._registers[self._places.number] = number
        self._transfer(_SETREGSET, _NT_PRSTATUS, self._registers)

    def _text_at(self, address: int) -> str:
        data = b""
        while b"\0" not in data:
            if not (page := self.read(address + len(data), _PAGE - (address + len(data)) % _PAGE)):
                raise ProcessLookupError
            data += page
        return os.fsdecode(data[: data.index(b"\0")])

    def _store(self, value: str | Sequence[str | int]) -> int:
        """Writes a value into the unused part of the process's stack, and returns its address."""
        if isinstance(value, str):
            data = os.fsencode(value) + b"\0"
        else:
            entries = [self._store(entry) if isinstance(entry, str) else entry for entry in value]
            data = struct.pack(f"{len(entries) + 1}q", *entries, 0)
        self._free = (self._free - len(data)) // 16 * 16
        self.write(self._free, data)
        return int(self._free)

    def _transfer(self, request: int, kind: int, buffer: ctypes.Array[ctypes.c_int64] | ctypes.c_int) -> None:
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), ctypes.sizeof(buffer))
        syscall("ptrace", request, self.pid, kind, vector)
