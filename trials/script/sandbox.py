"""Lets a rank find the files that went to the sandbox's shadow when it asks whether they exist.

Importing Megatron asks about 50,000 files, and each question that stops at the tracer costs time. So the
sandbox leaves those questions alone until the rank has imported, or writes to a protected folder. They change
nothing, so the sandbox is just as safe meanwhile.
"""

import ctypes
import json
import os
import struct
import sys
from typing import Any

# It holds the arguments of the `seccomp` call, its BPF program in hex, and the folders that have no shadow.
FILTER_VARIABLE = "AUTOTUNE_STAT_FILTER"


def see_shadow() -> None:
    if described := json.loads(os.environ.pop(FILTER_VARIABLE, "null")):
        program = bytes.fromhex(described["program"])
        buffer = ctypes.create_string_buffer(program)
        last = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, described["call"]), last)


def see_shadow_from_first_write() -> None:
    """A script may make its run folder and copy itself there before it parses its arguments."""
    if FILTER_VARIABLE not in os.environ:
        return
    writable = tuple(folder + "/" for folder in json.loads(os.environ[FILTER_VARIABLE])["writable"])

    def watch(event: str, details: tuple[Any, ...]) -> None:
        writes = event == "os.mkdir" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if not writes or isinstance(details[0], int) or FILTER_VARIABLE not in os.environ:
            return
        if not (os.path.realpath(os.fsdecode(details[0])) + "/").startswith(writable):
            see_shadow()

    sys.addaudithook(watch)
