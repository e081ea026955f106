"""Decides how long a trial may go without progress. GPU utilisation is no guide: a hung GPU looks busy."""

from autotune.records.protocol import Progress, TrialRequest

STARTUP_S = {"cuda": 600.0, "cpu": 180.0}  # imports from a cold disk, NCCL's set-up, kernel compilation
STARTUP_FLOOR_S = 120.0
INDEXING_S = 3600.0  # for a script's data sets, which may be a whole corpus
STEP_FLOOR_S = 60.0
EXPECTED_MARGIN = 20  # a deadline is this many times a predicted duration
OBSERVED_MARGIN = 10  # or this many times a measured one


def startup_allowance(backend: str, longest_silence_s: float | None) -> float:
    """Returns the seconds allowed for start-up. It is generous until trials show that less will do."""
    usual = STARTUP_S.get(backend, 0.0)
    if longest_silence_s is None:
        return usual
    return min(usual, max(STARTUP_FLOOR_S, OBSERVED_MARGIN * longest_silence_s))


class Deadline:
    def __init__(
        self,
        request: TrialRequest,
        expected_step_s: float,
        startup_s: float,
        step_s: float | None,
        now: float,
    ) -> None:
        self._micro_batches_per_step = request.warmup_steps + request.timed_steps
        self._expected_step_s = expected_step_s
        self._startup_s = startup_s
        self._step_s = step_s
        self._micro_batch_s: float | None = None  # from the slowest step so far, the first excluded
        self._step_began = self._last_beat = now
        self.progress: Progress | None = None
        self.longest_silence_s = 0.0

    def advance(self, progress: Progress, now: float) -> None:
        """Takes a heartbeat: a new phase or step, or one more micro batch done."""
        self.longest_silence_s = max(self.longest_silence_s, now - self._last_beat)
        before, self._last_beat = self.progress, now
        if progress == before:
            return
        if before and before.phase in ("warmup", "timed") and before.steps_done > 0:
            micro_batches = sum(self._micro_batches_per_step[before.steps_done : progress.steps_done])
            if micro_batches:
                self._micro_batch_s = max(self._micro_batch_s or 0, (now - self._step_began) / micro_batches)
        self.progress, self._step_began = progress, now

    @property
    def allowed_s(self) -> float:
        if self.progress is None or self.progress.phase in ("start", "build", "done"):
            return self._startup_s
        if self.progress.phase == "index":
            return max(INDEXING_S, self._startup_s)
        if self._step_s is not None:
            step_s = self._step_s
        elif self._micro_batch_s is not None:
            step_s = max(
                STEP_FLOOR_S, OBSERVED_MARGIN * self._micro_batch_s * max(self._micro_batches_per_step)
            )
        else:
            step_s = max(STEP_FLOOR_S, EXPECTED_MARGIN * self._expected_step_s)
        # The first step compiles kernels, a profile is written out, and a checkpoint goes to disk.
        ordinary_step = self.progress.phase in ("warmup", "timed") and self.progress.steps_done > 0
        return step_s if ordinary_step else step_s + self._startup_s

    def passed(self, now: float) -> bool:
        return now - self._last_beat > self.allowed_s
