"""The figures that are known about one config, with the evidence for them."""

from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, field_validator

from autotune.knobs.config import KNOBS, Config
from autotune.schema import Record, normal_key

NEGLIGIBLE_GAIN = 0.005  # predictions have no noise, but they cannot resolve a smaller gain than this


def _parse_config(value: Any) -> Config:
    if not isinstance(value, Config | dict):
        raise ValueError("must map each knob's name to its value.")
    return value if isinstance(value, Config) else Config.parse(value)


def changes_of(config: Config) -> dict[str, Any]:
    """Returns the knobs that are not at their defaults, as they are stored."""
    changed = config.changes()
    return {name: value for name, value in config.to_dict().items() if name in changed}


StoredConfig = Annotated[Config, PlainValidator(_parse_config), PlainSerializer(Config.to_dict)]
ShortConfig = Annotated[StoredConfig, PlainSerializer(changes_of)]

Cause = Literal[
    # The config's own failures, which count against it.
    "out_of_memory",
    "host_out_of_memory",
    "invalid_config",  # Megatron rejected it, or read back other values than were asked for
    "bad_numerics",  # NaN, skipped updates, or a loss that leaves the plain config's
    "cannot_resume",  # it fails to save or load a checkpoint where the baseline succeeds
    # These may be transient. They are retried, and count against the config only if they recur.
    "timeout",
    "crash",
    # Never the config's fault.
    "interrupted",
    "environment",
]


class Failure(Record):
    cause: Cause
    message: str  # the first real error
    rank: int | None = None
    phase: str | None = None
    log: str | None = None  # relative to the study's folder
    rerun: str | None = None  # a command that runs the trial alone

    @field_validator("rerun")
    @classmethod
    def _from_earlier_release(cls, command: str | None) -> str | None:
        return command and command.replace(" -m autotune.backends ", " -m autotune rerun ", 1)


class Rehearsal(Record):
    """The outcome of trying something that a production run does besides training steps."""

    name: Literal["evaluation", "checkpoint save", "checkpoint load"]
    peak_memory_gib: float | None = None
    error: str | None = None
    skipped: str | None = None  # why it was not tried


class Projection(Record):
    """Holds how far to trust a projected result. Each band is a ± fraction that covers nine cases in ten."""

    measured_on: int  # GPUs
    speed_band: float
    memory_band: float
    not_exercised: tuple[str, ...] = ()


class Result(Record):
    """A failed trial has a `failure`, and no figures that it did not measure."""

    evidence: Literal["measured", "projected", "traced", "predicted"]
    backend: Literal["cuda", "cpu", "predict"]
    device: str = ""
    tokens_per_s_per_gpu: float | None = None
    real_tokens_per_s_per_gpu: float | None = None  # without padding; only in a padded job's best.yaml
    step_time_s: float | None = None  # at the job's global batch
    peak_memory_gib: float | None = None  # the whole device, on the worst rank
    peak_allocated_gib: float | None = None
    host_memory_gib: float | None = None  # on the worst node
    memory_budget_gib: float | None = None
    failure: Failure | None = None
    # The parts of `step_time_s`. A measurement has only "micro batches" and "once a step", from short steps.
    time_s: dict[str, float] = {}
    stage_allocated_gib: tuple[float, ...] = ()  # the worst rank of each pipeline stage
    projection: Projection | None = None

    # Measured results only.
    noise: float | None = None  # the relative standard error of the speed
    extrapolated: bool = False  # whether the speed comes from steps shorter than the job's
    ended_early: bool = False
    reused_processes: bool = False  # whether it ran only in processes that had run another trial
    per_step_s: float | None = None
    per_micro_batch_s: float | None = None
    startup_s: float | None = None  # the time outside its steps; set only if it rehearsed nothing
    updates_applied: int | None = None
    losses: tuple[float, ...] = ()
    grad_norms: tuple[float, ...] = ()
    rank_peak_memory_gib: tuple[float, ...] = ()
    routing_imbalance: float | None = None  # the most tokens that any rank's experts got, over the mean
    profile_s: dict[str, float] = {}  # one profiled step, which may be a short one
    profiled_micro_batches: int | None = None
    rehearsals: tuple[Rehearsal, ...] = ()

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def ran_out_of_memory(self) -> bool:
        return self.failure is not None and self.failure.cause == "out_of_memory"

    @property
    def speed(self) -> float:
        """The tokens/s/GPU to rank by, which is zero if there is no figure."""
        return self.tokens_per_s_per_gpu or 0.0

    @property
    def memory(self) -> float:
        """The peak GiB to rank by, which is infinite if there is no figure."""
        return float("inf") if self.peak_memory_gib is None else self.peak_memory_gib


def divergence(result: Result, reference: Result, steps: slice = slice(None)) -> tuple[float, float]:
    """Returns the largest differences in loss and in gradient norm, relative to the reference's maxima."""

    def gap(ours: tuple[float, ...], theirs: tuple[float, ...]) -> float:
        pairs = zip(ours[steps], theirs[steps], strict=False)
        return max(abs(a - b) for a, b in pairs) / max(*theirs[steps], 1e-12)

    return gap(result.losses, reference.losses), gap(result.grad_norms, reference.grad_norms)


class Budget(Record):
    memory_gib: float
    host_memory_gib: float | None = None  # per node; None where the node is not known

    def admits(self, result: Result) -> bool:
        host_fits = self.host_memory_gib is None or (result.host_memory_gib or 0) <= self.host_memory_gib
        return result.ok and result.memory <= self.memory_gib and host_fits


class Point(Record):
    config: StoredConfig
    result: Result


def with_later_knobs(record: Any, stored_config: Any) -> Any:
    """Adds the knobs that are newer than a stored record to its `ignored_knobs`.

    The user's arguments may set such a held or second-round knob, but none of the record's trials followed
    it.
    """
    if not (isinstance(record, dict) and record.get("user_arguments") and isinstance(stored_config, dict)):
        return record
    named = set(map(normal_key, stored_config))
    later = [name for name, knob in KNOBS.items() if (knob.held or knob.first_round) and name not in named]
    return record | {"ignored_knobs": list(dict.fromkeys([*record.get("ignored_knobs", ()), *later]))}


def first_config(points: Any) -> Any:
    """Returns the first config in a stored list of points that has not been validated yet."""
    first = points[0] if isinstance(points, list) and points else None
    return first.get("config") if isinstance(first, dict) else None
