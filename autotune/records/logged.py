"""What a run's own log says about its speed, its memory and its end."""

from typing import Literal

from autotune.schema import Record

Activity = Literal["first steps", "later step", "evaluation", "save", "load"]


class OutOfMemory(Record):
    """The error that ended the run. Only PyTorch's own allocator gives the figures, which are in GiB."""

    place: Literal["gpu", "host"]
    during: Activity
    on_cpu_ranks: bool = False  # whether `autotune simulate` stood in for the GPU
    requested: float | None = None
    capacity: float | None = None
    free: float | None = None
    allocated: float | None = None
    unallocated: float | None = None  # reserved by PyTorch, but in pieces that no tensor uses
    own_process: float | None = None

    @property
    def wanted(self) -> float | None:
        """The GPU memory that would have been in use had the allocation succeeded."""
        if self.capacity is None or self.free is None or self.requested is None:
            return None
        return max(self.capacity - self.free + self.requested, self.capacity)

    @property
    def besides_tensors(self) -> float | None:
        if self.capacity is None or self.free is None or self.allocated is None:
            return None
        return self.capacity - self.free - self.allocated

    @property
    def of_other_processes(self) -> float:
        if self.capacity is None or self.free is None or self.own_process is None:
            return 0.0
        return self.capacity - self.free - self.own_process


class LoggedRun(Record):
    """The figures are those of the log's last launch."""

    last_step: int | None = None
    step_time_s: float | None = None
    # The most on any rank that printed its memory, which Megatron does only in its first steps.
    peak_allocated_gib: float | None = None
    peak_reserved_gib: float | None = None
    out_of_memory: OutOfMemory | None = None
