"""Keeps a job that runs on one machine off the network, since PyTorch's store has no authentication."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .hooks import after_import, around

LOOPBACK_VARIABLE = "AUTOTUNE_LOOPBACK"
_ADDRESS = "127.0.0.1"
_served_ports: set[int] = set()


def arm() -> None:
    """Runs as Python starts. Either the launcher or rank 0 can host the store, so both get the hook."""
    if os.environ.get(LOOPBACK_VARIABLE):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # A launch script may have named its cluster's interface.
        after_import("torch.distributed", lambda module: around(module.TCPStore, "__init__", _open_store))


def _open_store(
    original: Callable[..., None],
    store: Any,
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *rest: Any,
    **options: Any,
) -> None:
    """A store listens on every interface whatever address it is given, so we give it a bound socket."""
    if is_master and options.get("master_listen_fd") is None:
        try:
            listener = socket.create_server((_ADDRESS, port))
        except OSError as error:
            # PyTorch shares one server among the stores that a process opens on one port.
            if not (options.get("multi_tenant") and port in _served_ports):
                raise RuntimeError(
                    f"The server socket has failed to listen on port {port}: {error}"
                ) from None
        else:
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
            _served_ports.add(port)
    if is_master or _is_this_machine(host_name):
        host_name = _ADDRESS
    original(store, host_name, port, world_size, is_master, *rest, **options)


def _is_this_machine(host_name: str) -> bool:
    """A socket can be bound only to one of this machine's own addresses."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host_name, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return host_name == socket.gethostname()
