"""Lets a rank see the files that it wrote to the sandbox's shadow when it asks whether they exist.

Importing Megatron asks about 50,000 files, and each question that stops at the tracer costs time. So the
sandbox leaves those questions alone until the rank has imported. They change nothing, so it is safe without.
"""

import ctypes
import os
import struct

FILTER_VARIABLE = (
    "AUTOTUNE_STAT_FILTER"  # seccomp's number, its operation, its flags, and a BPF program in hex
)


def finish_importing() -> None:
    if words := os.environ.pop(FILTER_VARIABLE, "").split():
        program = bytes.fromhex(words.pop())
        buffer = ctypes.create_string_buffer(program)
        described = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
        ctypes.CDLL(None).syscall(*(ctypes.c_long(int(word)) for word in words), described)
