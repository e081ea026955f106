"""The gap between what a run's log measured and what the formulas predict for the same config."""

from autotune.schema import Record


class Correction(Record):
    """The gap's cause is unknown, so every config is taken to have it too. That keeps stated gains modest."""

    extra_step_s: float = 0.0  # It is set if the run was slower than predicted.
    time_factor: float = 1.0  # It is under 1 if the run was faster.
    extra_memory_gib: float = 0.0
