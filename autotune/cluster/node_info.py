"""Surveys one node. Under Slurm each node runs this module, in the container if there is one."""

import json
import os
import socket
import sys
from importlib import metadata

from autotune.cluster.host_memory import locked_memory_limit_gib, memory_limit_gib
from autotune.cluster.nvml import Device, visible_devices
from autotune.cluster.packages import Interpreter, survey_packages, te_install_command
from autotune.errors import AutotuneError
from autotune.schema import Record

DISTRIBUTION = "megatron-autotune"
_REMEDIES = {
    "python": "Trials cannot run: {}. Name another with --python.",
    "driver": "{} Check `nvidia-smi`; a container needs `--gpus all` or `--nv`.",
    "torch": "torch does not import ({}). Reinstall it.",
    "cuda": "A GPU is present, but torch cannot use it ({}). Install a build for this driver's CUDA.",
    "transformer-engine": "Transformer Engine is installed but does not import ({}). "
    "Complete it with `{te}`, or uninstall it.",
    "megatron-core": "megatron-core does not import ({}). Install a release that matches this torch.",
}


class Standin(Record):
    """The stand-ins for Transformer Engine's kernels."""

    version: str | None = None  # of the Transformer Engine that can run on them
    why_not: str | None = None


class Node(Record):
    name: str
    autotune: str = ""  # A container may have another version than the driver.
    memory_gib: float
    locked_memory_gib: float | None = None  # `ulimit -l`, where there is a limit
    cores: int  # Only those that this process may use are counted.
    devices: tuple[Device, ...] = ()
    versions: dict[str, str]
    paths: dict[str, str] = {}  # These are the paths of the interpreter and its packages.
    broken: dict[str, str] = {}  # "driver", "cuda" or a package's name, and its error
    fusion: bool = False  # Apex's extension for gradient accumulation fusion
    hybrid_ep: bool = False  # whether its DeepEP has HybridEP
    multicast: bool | None = None  # whether its first GPU has CUDA multicast, if the driver says
    te_standin: Standin = Standin()


def survey(backend: str, interpreter: Interpreter, always_import: bool = False) -> Node:
    """Describes this node. Importing torch takes seconds, so by default it is tried only with a GPU."""
    devices, broken = [], {}
    if backend != "cpu":
        try:
            devices = visible_devices()
        except AutotuneError as error:
            broken["driver"] = str(error)
    installed = survey_packages(interpreter)
    imported = survey_packages(interpreter, imports=True) if devices or always_import else installed
    return Node(
        name=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        autotune=metadata.version(DISTRIBUTION),
        memory_gib=memory_limit_gib(),
        locked_memory_gib=locked_memory_limit_gib(),
        cores=len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        devices=tuple(devices),
        versions=installed.get("versions", {}) | imported.get("versions", {}),
        paths=installed.get("paths", {}),
        broken=broken | imported.get("broken", {}),
        fusion=imported.get("fusion", False),
        hybrid_ep=imported.get("hybrid_ep", False),
        multicast=imported.get("multicast"),
        te_standin=installed.get("te_standin", {}),
    )


def trainer_problem(node: Node) -> str | None:
    """Returns why the built-in trainer cannot run. A user's own script does not need it."""
    if "trainer" not in node.broken:
        return None
    return (
        f"The built-in trainer cannot run on megatron-core {node.versions.get('megatron-core')} "
        f"({node.broken['trainer']}). It needs 0.14 to 0.21. Name such a Python with --python, "
        "or tune your own launch command after `--`."
    )


def problems(nodes: list[Node], *, cuda: bool) -> list[str]:
    """Lists what keeps any trial from running on these nodes, with the remedy for each."""
    found: dict[str, list[str]] = {}
    for node in nodes:
        for problem in _problems(node, cuda and bool(node.devices)) or _differences(node, nodes[0]):
            found.setdefault(problem, []).append(node.name)
    return [
        problem if len(names) == len(nodes) else f"On {', '.join(names)}: {problem}"
        for problem, names in found.items()
    ]


def _problems(node: Node, cuda: bool) -> list[str]:
    missing = [name for name in ("torch", "megatron-core") if name not in node.versions]
    if missing and "python" not in node.broken:
        where = node.paths.get("python", "this Python")
        return [
            f"{name} is not installed for {where}. Name your training environment's interpreter with "
            f"--python, or `pip install {name}`."
            for name in missing
        ]
    broken = [name for name in _REMEDIES if name in node.broken and (cuda or name != "cuda")]
    if cuda and not broken and "nccl" not in node.versions:
        return ["This torch was built without NCCL. Install a CUDA build for Linux."]
    return [
        _REMEDIES[name].format(node.broken[name], te=te_install_command(node.versions)) for name in broken
    ]


def _differences(node: Node, first: Node) -> list[str]:
    return [
        f"{name} is {node.versions.get(name, 'missing')}, but {version} on {first.name}. Install the same."
        for name, version in first.versions.items()
        if node.versions.get(name) != version
    ]


if __name__ == "__main__":
    backend, interpreter, always_import = json.loads(sys.argv[1])
    node = survey(backend, Interpreter(*interpreter), always_import)
    print(node.model_dump_json())
