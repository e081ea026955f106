"""What one node has. Under Slurm each node runs this module, in the container if there is one."""

import os
import socket
import sys

from autotune.backends.devices import Device, visible_devices
from autotune.backends.host import memory_limit_gib
from autotune.backends.software import check_imports, installed_versions
from autotune.errors import AutotuneError
from autotune.schema import Record


class Node(Record):
    name: str
    memory_gib: float
    devices: tuple[Device, ...] = ()
    versions: dict[str, str]
    broken: dict[str, str] = {}  # "driver", "cuda" or a package's name, and its error
    fusion: bool = False  # Apex's extension for gradient accumulation fusion


def survey(backend: str, *, always_import: bool = False) -> Node:
    """Imports the stack only where there is a GPU to use it on, since that takes seconds."""
    devices, broken = [], {}
    if backend != "cpu":
        try:
            devices = visible_devices()
        except AutotuneError as error:
            broken["driver"] = str(error)
    imported = check_imports() if devices or always_import else {}
    return Node(
        name=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        memory_gib=memory_limit_gib(),
        devices=tuple(devices),
        versions=installed_versions() | imported.get("versions", {}),
        broken=broken | imported.get("broken", {}),
        fusion=imported.get("fusion", False),
    )


if __name__ == "__main__":
    node = survey(sys.argv[1], always_import="--always-import" in sys.argv)
    print(node.model_dump_json())
