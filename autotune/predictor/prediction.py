"""The results of the predictor."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.knobs.arrays import Floats
from autotune.records.result import Result


class Predictions(NamedTuple):
    """Each field has one value for each row of a table."""

    step_time_s: Floats
    peak_memory_gib: Floats  # the whole device, on the worst rank
    peak_allocated_gib: Floats
    host_memory_gib: Floats  # per node


@dataclass(frozen=True, kw_only=True)
class Prediction:
    step_time_s: float
    tokens_per_s_per_gpu: float
    peak_memory_gib: float
    peak_allocated_gib: float
    host_memory_gib: float
    memory_gib: dict[str, float]  # the parts of `peak_memory_gib`
    time_s: dict[str, float]  # the parts of `step_time_s`, as means over the GPUs
    stage_busy_s: tuple[float, ...]  # the time of each pipeline stage's forward and backward passes
    # For each pipeline stage, the most that is allocated in "forward", "backward" and "optimizer step".
    stage_allocated_gib: tuple[dict[str, float], ...]
    peak_stage: int
    peak_phase: str

    def result(self) -> Result:
        return Result(
            evidence="predicted",
            backend="predict",
            tokens_per_s_per_gpu=self.tokens_per_s_per_gpu,
            step_time_s=self.step_time_s,
            peak_memory_gib=self.peak_memory_gib,
            peak_allocated_gib=self.peak_allocated_gib,
            host_memory_gib=self.host_memory_gib,
            time_s=self.time_s,
            stage_allocated_gib=tuple(max(peaks.values()) for peaks in self.stage_allocated_gib),
        )
