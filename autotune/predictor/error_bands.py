"""Says how far a real run may be from its prediction, judging by published runs. See docs/accuracy.md."""

from typing import NamedTuple

from autotune.job.job import Job
from autotune.models.blocks.mixer import Mixer
from autotune.models.blocks.sparse_attention import SparseAttention

COVERAGE = 0.8  # the fraction of published runs that fall within a band


class Band(NamedTuple):
    """The range of measured values, as multiples of the predicted value."""

    low: float
    high: float

    def around(self, predicted: float) -> tuple[float, float]:
        return self.low * predicted, self.high * predicted


class ErrorBands(NamedTuple):
    step_time: Band
    peak_memory: Band


_BANDS = {
    "dense": ErrorBands(Band(0.92, 1.09), Band(0.97, 1.03)),
    "experts or fp8": ErrorBands(Band(0.89, 1.17), Band(0.97, 1.06)),
    "hybrid": ErrorBands(Band(0.93, 1.43), Band(0.97, 1.10)),
}
# This is for borrowed efficiencies. It comes from predicting every published run with a typical GPU's.
_BORROWED_TIME = Band(0.85, 1.36)


def kind_of(job: Job) -> str:
    if any(isinstance(block, Mixer | SparseAttention) for block in job.model.blocks):
        return "hybrid"
    return "experts or fp8" if job.model.moe or job.quantization else "dense"


def error_bands(job: Job) -> ErrorBands | None:
    """Returns the job's bands, or None for CPU ranks, for which no runs are published."""
    if job.gpu_type == "cpu":
        return None
    bands = _BANDS[kind_of(job)]
    if not job.gpu.borrowed_from:
        return bands
    low, high = zip(bands.step_time, _BORROWED_TIME, strict=True)
    return bands._replace(step_time=Band(min(low), max(high)))


def likely_ranges(job: Job, step_time_s: float, peak_memory_gib: float) -> dict[str, tuple[float, float]]:
    """Returns the likely range of each predicted figure, by name. It is empty for a job without bands."""
    if (bands := error_bands(job)) is None:
        return {}
    fastest, slowest = bands.step_time.around(step_time_s)
    return {
        "step_time_s": (fastest, slowest),
        "tokens_per_s_per_gpu": (job.tokens_per_s_per_gpu(slowest), job.tokens_per_s_per_gpu(fastest)),
        "peak_memory_gib": bands.peak_memory.around(peak_memory_gib),
    }
