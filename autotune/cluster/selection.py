"""Chooses the nodes and GPUs for `--backend` and `--gpus`, or raises an error that lists the options."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from autotune.cluster.node_info import Node, problems, survey, trainer_problem
from autotune.cluster.nvml import Device, visible_devices
from autotune.cluster.packages import Interpreter
from autotune.cluster.resources import Resources, Slot
from autotune.cluster.slurm import Allocation, current_allocation
from autotune.errors import AutotuneError, InputError, unknown_name
from autotune.job.gpus import DEFAULT_GPU, Gpu, load_gpu, match_gpu
from autotune.job.software import STANDIN_KERNELS
from autotune.units import format_gib

T = TypeVar("T")
BACKENDS = ("auto", "cuda", "cpu", "predict")
CPU_RANK_GIB = 0.4  # torch and Megatron, before any model
_PREDICT = "plan without trials with `--backend predict`"


def select_resources(
    backend: str,
    gpus: int,
    gpu_type: str | None = None,
    gpus_per_node: int | None = None,
    interpreter: Interpreter | None = None,
) -> Resources:
    interpreter = interpreter or Interpreter()
    if backend not in BACKENDS:
        raise unknown_name("backend", backend, BACKENDS)
    if gpus < 1 or (gpus_per_node is not None and gpus_per_node < 1):
        raise InputError("--gpus and --gpus-per-node must be at least 1.")
    named = load_gpu(gpu_type) if gpu_type else None
    gpus_per_node = gpus_per_node and min(gpus_per_node, gpus)
    if backend == "predict":
        return _predict(named, gpus_per_node)
    if gpus % (gpus_per_node or 1):
        raise InputError(f"{gpus} GPUs do not fill nodes of {gpus_per_node}. Set --gpus or --gpus-per-node.")
    allocation = current_allocation()
    nodes = allocation.survey(backend, interpreter) if allocation else [survey(backend, interpreter)]
    if backend != "cpu" and not any(node.devices or "driver" in node.broken for node in nodes):
        if backend == "auto":
            return _predict(
                named, gpus_per_node, "No GPU is visible, so every figure is predicted, not measured."
            )
        raise AutotuneError(
            f"No GPU is visible{_mask()}. Run on a GPU node, submit the study with `--slurm`, "
            f"try a small model with `--backend cpu`, or {_PREDICT}."
        )
    if found := problems(nodes, cuda=backend != "cpu"):
        raise AutotuneError(f"{found[0]} Or {_PREDICT}.")
    place = _cpu if backend == "cpu" else _cuda
    resources = place(nodes, allocation, gpus, named, gpus_per_node)
    return replace(
        resources, python=interpreter.python, paths=nodes[0].paths, trainer_problem=trainer_problem(nodes[0])
    )


def _predict(gpu: Gpu | None, gpus_per_node: int | None, *notes: str) -> Resources:
    if gpu is None:
        with suppress(AutotuneError):
            gpu = next((match_gpu(device.name, device.memory_gib) for device in visible_devices()), None)
    return Resources(
        backend="predict", gpu=gpu or load_gpu(DEFAULT_GPU), gpus_per_node=gpus_per_node, notes=notes
    )


def _cpu(
    nodes: list[Node], allocation: Allocation | None, gpus: int, named: Gpu | None, per_node: int | None
) -> Resources:
    per_node = per_node or gpus // max(n for n in range(1, len(nodes) + 1) if gpus % n == 0)
    memory = min(node.memory_gib for node in nodes)
    if gpus // per_node > len(nodes):
        raise InputError(
            f"{gpus} ranks at {per_node} per node need {gpus // per_node} nodes, not {len(nodes)}. "
            "Leave --gpus-per-node out, or submit the study with `--slurm`."
        )
    if per_node * CPU_RANK_GIB > memory:
        raise InputError(
            f"{per_node} CPU ranks do not fit in {format_gib(memory)}. Lower --gpus, or {_PREDICT}."
        )
    notes = ["Trials run on CPU ranks: their speeds say nothing about GPUs."]
    if named and named.name != "cpu":
        notes.append(f"--gpu-type {named.name} is not used, since no trial runs on one.")
    if engine := nodes[0].te_standin.version:
        notes.append(STANDIN_KERNELS)
    groups = _groups([node.name for node in nodes], gpus // per_node) if allocation else [()]
    return Resources(
        backend="cpu",
        gpu=load_gpu("cpu"),
        gpus_per_node=per_node,
        host_memory_gib=memory,
        versions=nodes[0].versions | ({"transformer-engine": engine} if engine else {}),
        notes=(*notes, *_placement(allocation, gpus // per_node, len(groups))),
        standin_kernels=bool(engine),
        places=tuple(Slot(group) for group in groups),
        allocation=allocation,
    )


def _cuda(
    nodes: list[Node], allocation: Allocation | None, gpus: int, named: Gpu | None, per_node: int | None
) -> Resources:
    most = max(len(node.devices) for node in nodes)
    per_node = per_node or max(n for n in range(1, most + 1) if gpus % n == 0)
    able = [node for node in nodes if len(node.devices) >= per_node]
    if len(able) * per_node < gpus:
        raise _too_few(nodes, allocation, gpus, per_node)
    if per_node == gpus:
        # Use only idle GPUs if there are enough of them.
        idle = [(node, [i for i, d in enumerate(node.devices) if not d.busy]) for node in able]
        shares = [([node], group) for node, free in idle for group in _groups(free, gpus)]
        shares = shares or [([able[0]], tuple(range(gpus)))]
    else:
        shares = [(list(group), tuple(range(per_node))) for group in _groups(able, gpus // per_node)]
    devices = [node.devices[i] for group, own in shares for node in group for i in own]
    gpu, notes = _identify(devices, named)
    if " MIG " in devices[0].name and gpus > 1:
        raise InputError("NCCL cannot join MIG slices, so a job can use only one slice. Pass --gpus 1.")
    if (multicast := nodes[0].multicast) is not None:
        gpu = gpu.but(multicast=multicast)
    if tolerated := next((device for device in devices if device.in_use and not device.busy), None):
        notes.append(f"{tolerated.occupancy()}. Trials go ahead, and their peaks may include it.")
    if "transformer-engine" not in nodes[0].versions:
        notes.append(
            "Transformer Engine is not installed, so trials run Megatron's local layers, without offload, "
            "context parallelism or TP overlap. See `autotune doctor`."
        )
    used = [node for group, _ in shares for node in group]
    if starved := next((node for node in used if node.cores < per_node * used.count(node)), None):
        notes.append(
            f"{starved.name} grants {starved.cores} CPU cores to {per_node * used.count(starved)} ranks, "
            "which will slow their steps. Ask for at least one core per GPU."
        )
    return Resources(
        backend="cuda",
        gpu=gpu,
        gpus_per_node=per_node,
        host_memory_gib=min(node.memory_gib / used.count(node) for node in used),
        versions=nodes[0].versions,
        notes=(*notes, *_placement(allocation, gpus // per_node, len(shares))),
        fusion=all(node.fusion for node in nodes),
        hybrid_ep=all(node.hybrid_ep for node in nodes),
        places=tuple(Slot(tuple(n.name for n in group) if allocation else (), own) for group, own in shares),
        allocation=allocation,
    )


def _identify(devices: list[Device], named: Gpu | None) -> tuple[Gpu, list[str]]:
    if len(names := sorted({device.name for device in devices})) > 1:
        raise InputError(
            f"The GPUs are of different types ({', '.join(names)}), so their trials cannot be compared. "
            "Choose one type with CUDA_VISIBLE_DEVICES, or with Slurm's --constraint."
        )
    memory = round(min(device.memory_gib for device in devices), 2)
    detected = match_gpu(names[0], memory)
    if gpu := named or detected:
        differs = detected and detected.name != gpu.name
        notes = [f"Trials run on {names[0]}, with its memory; --gpu-type {gpu.name} only guides the search."]
        untested = [f"Trials have not been tested on AMD GPUs such as {names[0]}, so they may fail."]
        on_amd = (detected or gpu).vendor == "amd"
        return gpu.but(memory_gib=memory), (notes if differs else []) + (untested if on_amd else [])
    raise InputError(
        f"The GPU {names[0]!r} is not a known type. Pass --gpu-type with the nearest one, like a100-80gb, "
        "or with a YAML file that describes it. Its own memory size is used either way."
    )


def _too_few(nodes: list[Node], allocation: Allocation | None, gpus: int, per_node: int) -> InputError:
    total = sum(len(node.devices) for node in nodes)
    where = f"Slurm job {allocation.job_id}" if allocation else "this machine"
    has = f"{total}{_mask()}" if total < gpus else f"{total}, but not as {gpus // per_node} x {per_node}"
    usable = 2 ** (total.bit_length() - 1) if total else gpus
    no_srun = not allocation and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    return InputError(
        f"The job needs {gpus} GPUs, and {where} has {has}. "
        + ("The allocation's other nodes are out of reach, as srun is not on the PATH. " if no_srun else "")
        + (f"Add `--measure-on {usable}` to tune for {gpus} GPUs on the ones here. " if usable < gpus else "")
        + f"Change --gpus, run in a larger Slurm allocation, submit the study with `--slurm`, or {_PREDICT}."
    )


def _placement(allocation: Allocation | None, nodes: int, slots: int) -> list[str]:
    notes = []
    if allocation:
        notes.append(
            f"Each trial runs on {nodes} of Slurm job {allocation.job_id}'s {allocation.nodes} nodes."
        )
    if slots > 1:
        notes.append(f"{slots} trials run side by side.")
    return notes


def _mask() -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if mask is None else f" (CUDA_VISIBLE_DEVICES is {mask!r})"


def _groups(items: Sequence[T], size: int) -> list[tuple[T, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items) - size + 1, size)]
