"""The messages between the driver and a trial: one request in, and one report from each rank out.

They pass through the trial's folder, as the files named here and in `autotune.trials.files`.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from autotune.job.job import Job
from autotune.knobs.checkpoints import CheckpointFormat
from autotune.records.result import Rehearsal, StoredConfig
from autotune.records.script import Script
from autotune.records.stack import StoredSoftware
from autotune.schema import Record
from autotune.trials import files

REQUEST_FILE = "request.json"
LOG_FILE = files.LOG_FILE


class TrialRequest(Record):
    """Steps run in this order: warm-up, timed, then any that memory and the profile need, then the rehearsal.

    Weights depend on the seed alone, and data on the seed, the step and the sample's place in the global
    batch. So two configs that run the same steps on the same number of samples can be compared.
    """

    job: Job
    config: StoredConfig
    software: StoredSoftware = Field(alias="stack")
    python: str | None = None  # the ranks' interpreter, if it is not the driver's
    env: dict[str, str] = {}  # the variables that the study recorded
    script: Script | None = None  # the user's script, if it runs in place of the built-in trainer
    user_arguments: tuple[str, ...] = ()  # that script's arguments
    shape: dict[str, Any] = {}  # the Megatron-Core settings that shrink a script's model to a proxy's
    same_weights: bool = False  # whether it must start from the weights that any other layout would
    meta: bool = False  # whether one process on meta tensors stands for `meta_rank`, to trace its memory
    meta_rank: int = 0
    seed: int = 0
    # The number of micro batches in each step.
    warmup_steps: tuple[int, ...]
    timed_steps: tuple[int, ...]
    # Stop early once the step time at the job's global batch is clearly above this.
    give_up_above_s: float | None = None
    measure_memory: bool = True  # False only skips the extra steps that tracking costs on a CPU
    profile: bool = True
    rehearse: bool = False  # whether to run an evaluation step, and to save and load a checkpoint
    why_no_checkpoint: str | None = None  # the reason to rehearse only the evaluation
    # A script's trial can save a checkpoint after one of its steps, or start from the one that another saved.
    save_after: int | None = None
    load_from: str | None = None
    checkpoint_format: CheckpointFormat | None = None  # the format that it saves or loads
    fresh: bool = True  # whether it needs new processes, and not those that stayed from the last trial
    stay: bool = False  # whether its processes wait for another trial


class Step(Record):
    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    phase: Literal["warmup", "timed", "memory", "profile"]
    micro_batches: int
    seconds: float
    loss: float  # the mean over the step's global batch, the same on every rank
    grad_norm: float
    applied: bool  # the optimizer reported success, and this rank's master weights changed


class RankReport(Record):
    rank: int
    host: str
    pipeline_stage: int
    steps: tuple[Step, ...]
    ended_early: bool = False
    # None only where the request turned `measure_memory` off.
    peak_allocated_bytes: int | None
    peak_device_bytes: int | None  # allocator reserve, CUDA context and NCCL; on a CPU, the allocated bytes
    peak_host_bytes: int
    peak_offloaded_bytes: int = 0  # in host buffers; only the stand-in kernels report this
    # The mean and maximum number of tokens that this rank's experts got per layer and micro batch.
    routed_tokens: tuple[float, int] | None = None
    effective_config: dict[str, Any]  # read back from Megatron's own objects
    unread_knobs: tuple[str, ...] = ()  # knobs that none of Megatron's objects could confirm
    # Seconds of the profiled step in "compute", "communication" (exposed), "copies", "optimizer" and "idle",
    # and with a pipeline "pipeline wait".
    profile_s: dict[str, float] = {}
    collectives: dict[str, int] = {}  # calls in the profiled step, by name
    rehearsals: tuple[Rehearsal, ...] = ()


class Idle(Record):
    leftover_bytes: int  # device memory still in use after the rank has freed what it can


class Progress(Record):
    pid: int
    phase: Literal["start", "build", "index", "warmup", "timed", "memory", "profile", "rehearse", "done"]
    steps_done: int


class RankError(Record):
    time: float  # seconds since the epoch: the earliest error is the real one
    phase: str
    kind: str  # the exception's class
    message: str
    traceback: str
    root_cause: str = ""  # the class and message of the first error, if this one was raised from another
    place: str = ""  # the file and the line that raised that first error
    deliberate: bool = False  # whether the training code raised it as its own check of a setting
