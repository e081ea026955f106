"""The hardware and software that a study runs on."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autotune.cluster.slurm import Allocation
from autotune.errors import AutotuneError, InputError
from autotune.job.gpus import Gpu
from autotune.job.job import Job
from autotune.job.software import MUON_NEEDS, Software, plain_torch

MUON_REMEDY = f"{MUON_NEEDS} In a clone: pip install '.[muon]'."


class Slot(NamedTuple):
    """The nodes and GPUs on which one trial runs."""

    nodes: tuple[str, ...] = ()  # Slurm's names for them; empty for this machine
    devices: tuple[int, ...] = ()  # positions among each node's visible GPUs; empty on a CPU


@dataclass(frozen=True, kw_only=True)
class Resources:
    backend: Literal["cuda", "cpu", "predict"]
    gpu: Gpu
    gpus_per_node: int | None = None
    host_memory_gib: float | None = None  # This is one trial's share of a node's memory.
    versions: dict[str, str] = field(default_factory=dict)
    python: str | None = None  # the interpreter of the ranks, where that is not autotune's own
    paths: dict[str, str] = field(default_factory=dict)  # These are that interpreter's and its packages'.
    notes: tuple[str, ...] = ()  # sentences to announce
    fusion: bool = False  # Apex's extension for gradient accumulation fusion is there
    hybrid_ep: bool = False  # DeepEP's build has HybridEP
    standin_kernels: bool = False  # Transformer Engine runs on CPU ranks
    trainer_problem: str | None = None  # why the built-in trainer cannot run
    unset_variables: tuple[str, ...] = ()  # The ranks must not inherit these.
    assumed_software: Software = field(default_factory=Software)  # Predictions assume it if no trial runs.
    places: tuple[Slot, ...] = (Slot(),)
    allocation: Allocation | None = None  # None where ranks start on this machine, without srun

    @property
    def slots(self) -> int:
        """The number of trials that can run side by side."""
        return len(self.places)

    @property
    def software(self) -> Software:
        if self.backend == "predict":
            return self.assumed_software
        megatron = self._release("megatron-core")
        if self.backend == "cuda" and "transformer-engine" in self.versions:
            engine = self._release("transformer-engine")
            return Software(
                gradient_accumulation_fusion=self.fusion,
                deep_ep="deep-ep" in self.versions,
                hybrid_ep=self.hybrid_ep,
                bf16_moments_kernel=engine is not None and engine >= (2, 13),
            ).with_megatron(megatron)
        software = Software(device="cpu") if self.standin_kernels else plain_torch(self.backend)
        return software.but(new_moe_defaults=software.with_megatron(megatron).new_moe_defaults)

    def _release(self, package: str) -> tuple[int, int] | None:
        numbers = re.match(r"(\d+)\.(\d+)", self.versions.get(package, ""))
        return (int(numbers[1]), int(numbers[2])) if numbers else None

    @property
    def stack_line(self) -> str:
        """Names the interpreter, the versions that matter most, and the folder of its Megatron."""
        names = ("python", "torch", "transformer-engine", "megatron-core")
        versions = ", ".join(f"{name} {self.versions[name]}" for name in names if name in self.versions)
        return f"{self.paths.get('python')} ({versions} from {self.paths.get('megatron-core')})"

    def check_job(self, job: Job, *, builtin_trainer: bool = True) -> None:
        """Refuses a job that this software cannot run."""
        if builtin_trainer and self.trainer_problem:
            raise AutotuneError(self.trainer_problem)
        if self.standin_kernels and job.recipe not in (None, "tensorwise", "delayed"):
            raise InputError(
                f"The stand-in kernels cover fp8 with one scale per tensor, not {job.precision_name}."
            )
        if job.optimizer == "muon" and self.backend != "predict" and not runs_muon(self.versions):
            names = ("python", "megatron-core", "emerging-optimizers")
            found = ", ".join(f"{name} {self.versions.get(name, 'missing')}" for name in names)
            raise InputError(f"{MUON_REMEDY} Found: {found}. `--backend predict` needs none of them.")


def runs_muon(versions: dict[str, str]) -> bool:
    def at_least(name: str, *wanted: int) -> bool:
        version = versions.get(name, "0")
        return version == "unknown" or tuple(map(int, re.findall(r"\d+", version)[:3])) >= wanted

    # From 0.21 on, megatron-core uses parts of emerging-optimizers that its release 0.3.0 lacks.
    newer = versions.get("megatron-core") != "unknown" and at_least("megatron-core", 0, 21)
    return at_least("megatron-core", 0, 20, 1) and at_least("emerging-optimizers", 0, 3, 1 if newer else 0)
