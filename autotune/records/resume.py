"""The checkpoint that a study's answer has to resume, and what the study holds for its sake."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autotune.job.job import Job
from autotune.job.lora import Lora
from autotune.job.software import Software
from autotune.knobs.arrays import Mask
from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import SavedShape
from autotune.knobs.table import ConfigTable
from autotune.records.result import ShortConfig
from autotune.schema import Record


class Checkpoint(Record):
    format: CheckpointFormat
    trainer: str = "megatron-lm"
    folder: str  # as the user's arguments name it, without any secret
    inspected: bool = False  # whether the format comes from its files, and not from the arguments
    config: ShortConfig  # the user's config, which saved it
    gpus: int | None = None  # the size of the run that saved it, if that is known
    optimizer: str = "adam"
    precision: str = "bf16"
    lora: Lora | None = None

    def needs(self, job: Job) -> dict[str, Any]:
        """Returns the value that each knob must have in this job, for the knobs that the checkpoint pins."""
        values = {name: value for name, value in vars(self.config).items() if self._holds(name)}
        for name in values:
            if for_gpus := KNOBS[name].for_gpus:
                before = for_gpus(self.config, self.gpus or job.gpus)
                values[name] = values[name] if before == for_gpus(self.config, job.gpus) else before
        return values

    def broken_by(self, job: Job, config: Config) -> list[str]:
        """Returns the settings that keep the checkpoint from resuming under this config."""
        broken = [name for name, value in self.needs(job).items() if not _has(job, config, name, value)]
        table = ConfigTable.of(job, Software(), [config])
        broken += [shape.what for shape in self.shapes.values() if self.changes_shape(shape, table)[0]]
        return broken if self.format.endswith("weights") else [*broken, *self._other_state(job)]

    def _other_state(self, job: Job) -> Iterator[str]:
        """Yields the job's settings that give the optimizer a different state from the saved one."""
        if job.optimizer != self.optimizer:
            yield "the optimizer"
        if (
            self.lora
            and job.lora
            and (self.lora.rank, self.lora.targets) != (job.lora.rank, job.lora.targets)
        ):
            yield "LoRA's rank or targets"
        # The precision-aware optimizer picks the type of its master weights by the fp8 recipe.
        by_recipe = self.config.use_precision_aware_optimizer or self.config.fp8_param_gather
        if job.precision_name != self.precision and (by_recipe or "fp16" in (job.precision, self.precision)):
            yield "the precision"

    @property
    def shapes(self) -> dict[str, SavedShape]:
        """The saved shapes that must not change either, by the knob that declares each."""
        declared = {name: knob.saved_shape for name, knob in KNOBS.items() if not self._holds(name)}
        return {name: shape for name, shape in declared.items() if shape and self.format in shape.formats}

    def changes_shape(self, shape: SavedShape, table: ConfigTable) -> Mask:
        own = shape.of(ConfigTable.of(table.job, table.software, [self.config]))[0]
        return np.not_equal(shape.of(table), own)

    def resaved(self) -> "Checkpoint | None":
        """Returns this checkpoint in the format that frees the layout, if it can be saved again that way."""
        if self.format == "torch weights":
            return self.but(format="torch_dist weights")
        return self.but(format="torch_dist reshardable") if self.format in ("torch", "torch_dist") else None

    def _holds(self, name: str) -> bool:
        return self.format not in KNOBS[name].resumes


def _has(job: Job, config: Config, name: str, value: Any) -> bool:
    if for_gpus := KNOBS[name].for_gpus:
        return bool(for_gpus(config, job.gpus) == for_gpus(config.but(**{name: value}), job.gpus))
    return bool(getattr(config, name) == value)


class Gain(Record):
    """The predicted winner of a search with fewer pinned knobs, and how much faster it would be."""

    config: ShortConfig
    speed: float | None  # the relative gain; None if nothing is predicted to fit with the knobs pinned


class Resume(Record):
    """Holds what a study of the user's own run pins. Studies from early releases have no such record."""

    checkpoint: Checkpoint | None = None  # None with --new-run, or where there is none to load
    held: dict[str, str] = {}  # the knobs that the search would otherwise have varied, with their values
    as_new_run: Gain | None = None
    if_resaved: Gain | None = None  # if the checkpoint were saved again in the fully reshardable format
    # The knobs that are held because they decide which tokens the experts drop.
    held_for_routing: dict[str, str] = {}
