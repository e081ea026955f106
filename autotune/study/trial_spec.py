"""What the search, or the confirmation, asks of one trial."""

from dataclasses import dataclass

from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import Config
from autotune.records.study import Role


@dataclass(frozen=True)
class TrialSpec:
    config: Config
    role: Role
    give_up_above_s: float | None = None
    subject: Config | None = None  # the config that a check validates
    whole_batch: bool = False  # a check of one step at the real global batch, and not of several small ones
    fresh: bool = False  # whether it needs new processes
    saves: CheckpointFormat | None = None  # a check that leaves a checkpoint in this format
    loads: int | None = None  # a check that starts from the checkpoint of the trial with this number

    @property
    def tests_resume(self) -> bool:
        return self.saves is not None or self.loads is not None
