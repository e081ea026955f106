"""Predicts the size and time of the winner's test checkpoint, and what would keep it from working."""

from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import load_peak_gib, predict_config
from autotune.records.study import Setup
from autotune.trainers.registry import TARGETS, adapter_of
from autotune.trials.files import CHECKPOINT_BYTES_PER_PARAMETER
from autotune.units import GIB, format_gib

SKIPPED_BY_USER = "It was skipped with --no-checkpoint."
# A save first copies every shard to pinned memory, whose blocks PyTorch rounds up to powers of two.
HOST_COPY = 1.4
# A guess: disks and shared file systems take from a half to twice this.
DISK_BYTES_PER_S = 1.5e9
MOST_NODES_AT_THAT_RATE = 8


def checkpoint_gib(job: Job) -> float:
    """Returns the size of a checkpoint. Under LoRA, only the adapters are saved."""
    return job.trainable_parameters * CHECKPOINT_BYTES_PER_PARAMETER / GIB


def checkpoint_s(job: Job) -> float:
    """Returns the seconds to write a checkpoint and read it back."""
    return 2 * checkpoint_gib(job) * GIB / (DISK_BYTES_PER_S * min(job.nodes, MOST_NODES_AT_THAT_RATE))


def why_no_checkpoint(setup: Setup, config: Config) -> str | None:
    if not setup.checkpoint:
        return SKIPPED_BY_USER
    if setup.job.lora and not setup.script:
        return "Your trainer saves LoRA's adapters in its own way, so only your own script can test that."
    job, budget_gib = setup.job, setup.budget.host_memory_gib
    training_gib = predict_config(job, config, setup.software).host_memory_gib
    needed_gib = training_gib + HOST_COPY * checkpoint_gib(job) / job.nodes
    if budget_gib and needed_gib > budget_gib:
        return (
            f"Saving it needs about {format_gib(needed_gib)} of host memory per node, "
            f"and the budget is {format_gib(budget_gib)}."
        )
    return None


def load_warning(setup: Setup, config: Config) -> str | None:
    """Returns a warning if the config is predicted to train, but to run out of memory when it resumes."""
    job = setup.job
    peak_gib = load_peak_gib(ConfigTable.of(job, setup.software, [config]))[0]
    doubles = setup.software.transformer_engine and adapter_of(setup.target).doubles_moments_on_load
    if not doubles or peak_gib <= job.gpu.memory_gib:
        return None
    leaner = " or ".join(each.title for each in TARGETS.values() if not each.doubles_moments_on_load)
    return (
        f"`{config}` is predicted to run out of memory when it loads a checkpoint: that takes "
        f"{format_gib(peak_gib)}, since Transformer Engine's Adam then holds its moments twice. "
        f"To resume, use more GPUs or {leaner}."
    )
