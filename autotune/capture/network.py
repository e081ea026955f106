"""A captured script may find a free port and look a name up. It may connect to no server but the driver."""

import os
import re
import socket

from autotune.sandbox.call import Call

# The C library asks these services for the names of users and hosts.
_NAME_SERVICES = re.compile(r"(/var)?/(run/nscd|lib/sss/pipes/nss|run/systemd/(userdb|resolve)|run/nslcd)")


def unix_path(call: Call) -> str | None:
    """Returns the file in the address of a `bind` or `connect`, or None if the address is a network's."""
    address = call.read(call.arguments[1], min(call.number(2), 128))
    if int.from_bytes(address[:2], "little") != socket.AF_UNIX:
        return None
    return os.fsdecode(address[2:].partition(b"\0")[0])


def is_lookup(call: Call) -> bool:
    """DNS connects a UDP socket, and so does the usual way to learn this machine's own address."""
    protocol = os.getxattr(f"/proc/{call.pid}/fd/{call.number(0)}", "system.sockprotoname")
    return protocol.startswith(b"UDP") or bool(_NAME_SERVICES.match(unix_path(call) or ""))
