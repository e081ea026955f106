"""Sets a run's log beside the prediction for its config, and explains an out-of-memory error."""

from collections.abc import Iterator
from dataclasses import dataclass

from autotune.job.correction import Correction
from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.predictor.prediction import Prediction
from autotune.records.logged import LoggedRun, OutOfMemory
from autotune.units import format_gib, format_seconds

EXPANDABLE_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
LARGE_TIME_GAP, LARGE_MEMORY_GAP = 1.2, 1.1
# PyTorch always holds a little unused memory. From this share of the GPU on, that is worth blaming.
MUCH_OF_GPU = 0.05
_WHEN = {
    "first steps": "in its first steps",
    "later step": "after step {step:,}",
    "evaluation": "during an evaluation",
    "save": "while it saved a checkpoint",
    "load": "while it loaded a checkpoint",
}
_WHY_THEN = {
    "later step": "The same config fitted until then, so the need grew: usually from uneven routing to "
    "experts, a longer batch or fragmentation.",
    "evaluation": "Training steps fit. An evaluation needs its own memory on top of what PyTorch has cached.",
    "save": "Training steps fit. A save makes copies of the weights and the optimizer's state.",
    "load": "Loading holds the optimizer's old and new state at once, which a training step does not.",
}


@dataclass(frozen=True)
class Comparison:
    logged: LoggedRun
    job: Job  # without any correction
    config: Config  # the run's own
    predicted: Prediction

    @property
    def error(self) -> OutOfMemory | None:
        return self.logged.out_of_memory

    @property
    def needed_gib(self) -> float:
        """The least GPU memory that the run needs. An error may come before the step's real peak."""
        predicted, error = self.predicted, self.error
        tensors = max(predicted.peak_allocated_gib, self.logged.peak_allocated_gib or 0)
        needed = predicted.peak_memory_gib + tensors - predicted.peak_allocated_gib
        if error is None or error.place == "host":
            return needed
        if error.wanted is None or error.besides_tensors is None:
            return max(needed, (error.capacity or self.job.gpu.memory_gib) * (1 + 1e-6))
        return max(needed, error.wanted * (1 + 1e-6), tensors + error.besides_tensors)

    @property
    def correction(self) -> Correction:
        """Memory is never corrected downwards, since the fullest rank may not have printed its own."""
        predicted_s = self.predicted.step_time_s
        logged_s = self.logged.step_time_s or predicted_s
        return Correction(
            extra_step_s=max(logged_s - predicted_s, 0),
            time_factor=min(logged_s / predicted_s, 1),
            extra_memory_gib=self.needed_gib - self.predicted.peak_memory_gib,
        )

    @property
    def is_fragmented(self) -> bool:
        """Says whether the run would have fitted had PyTorch been able to use all that it had reserved."""
        error = self.error
        if error is None or not error.unallocated or not error.capacity:
            return False
        is_much = error.unallocated >= MUCH_OF_GPU * error.capacity
        return is_much and self.needed_gib - error.unallocated <= error.capacity

    def sentences(self) -> Iterator[str]:
        yield from self._time()
        yield from self._memory()
        if error := self.error:
            where = "host memory" if error.place == "host" else "GPU memory"
            when = _WHEN[error.during].format(step=self.logged.last_step or 0)
            causes = self._host_causes() if error.place == "host" else self._gpu_causes(error)
            yield " ".join([f"The run ran out of {where} {when}.", *causes])

    def _time(self) -> Iterator[str]:
        if not (logged_s := self.logged.step_time_s):
            return
        predicted_s = self.predicted.step_time_s
        sentence = (
            f"The log measured {format_seconds(logged_s)} per step, and the formulas predict "
            f"{format_seconds(predicted_s)} on {self.job.gpu_type}."
        )
        if logged_s > LARGE_TIME_GAP * predicted_s:
            sentence += (
                f" So the run is {logged_s / predicted_s:.1f} times as slow as predicted. The usual causes "
                "are another --gpu-type, a slow network or data loader, one slow GPU, and missing fused "
                "kernels. No knob mends those."
            )
        elif predicted_s > LARGE_TIME_GAP * logged_s:
            sentence += (
                f" So the run is {predicted_s / logged_s:.1f} times as fast as predicted. The usual causes "
                "are another --gpu-type, and short or packed documents, which --mean-length describes."
            )
        yield sentence

    def _memory(self) -> Iterator[str]:
        if not (logged_gib := self.logged.peak_allocated_gib):
            return
        predicted_gib = self.predicted.peak_allocated_gib
        sentence = (
            f"The log measured a peak of {format_gib(logged_gib)} allocated, and the formulas predict "
            f"{format_gib(predicted_gib)}."
        )
        if logged_gib > LARGE_MEMORY_GAP * predicted_gib:
            sentence += (
                " The usual causes of so much more are unfused attention, uneven routing to experts, and "
                "layers or tensors of your own."
            )
        elif predicted_gib > LARGE_MEMORY_GAP * logged_gib:
            sentence += (
                " The fullest rank's line may be missing, or a line may be from the first step, which ends "
                "before the true peak. So the larger figure is used."
            )
        yield sentence

    def _host_causes(self) -> Iterator[str]:
        if self.config.offloads:
            need = format_gib(self.predicted.host_memory_gib)
            yield f"Its config offloads to the host, and is predicted to need {need} per node."
        else:
            yield "Its config offloads nothing, so no knob will help."
        if self.error and self.error.during == "save":
            yield "A save copies each rank's state to the host. Ask for more host memory."
        else:
            yield "Data loaders take host memory too. Ask for more of it, or lower --num-workers."

    def _gpu_causes(self, error: OutOfMemory) -> Iterator[str]:
        if error.requested and error.free is not None:
            yield f"It asked for {format_gib(error.requested)} with {format_gib(error.free)} free."
        if (taken := error.of_other_processes) >= MUCH_OF_GPU * (error.capacity or 1):
            yield f"Other processes held {format_gib(taken)} of that GPU, so look for them first."
        if self.is_fragmented:
            ((name, value),) = EXPANDABLE_SEGMENTS.items()
            yield (
                f"The cause is fragmentation: PyTorch held {format_gib(error.unallocated or 0)} that it had "
                f"reserved but could not use. First set {name}={value}, which is free and may be enough."
            )
        elif error.wanted:
            yield f"That is real need, not fragmentation: it needs at least {format_gib(self.needed_gib)}."
        else:
            yield "The error is from outside PyTorch's allocator, as from NCCL or cuBLAS, and has no figures."
        if error.during in _WHY_THEN and not (self.is_fragmented and error.during == "later step"):
            yield _WHY_THEN[error.during]
