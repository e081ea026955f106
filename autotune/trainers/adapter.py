"""Describes what every trainer's adapter does: read a user's run, render an export, and set up a trial."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from autotune.job.job import Job
from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import Config
from autotune.knobs.knob import Knob
from autotune.models.model import Model
from autotune.records.best import Best
from autotune.records.protocol import TrialRequest
from autotune.space.rules import ExtraRules
from autotune.trainers.captured import Captured
from autotune.trainers.draft import Draft
from autotune.trainers.values.source import Source


class Adapter(ABC):
    name: str  # as `--target` and `--to` take it
    title: str
    filename: str
    writes_every_knob = False  # if false, its export leaves alone the user's settings that did not change
    default_env: Mapping[str, str] = {}  # what it sets on GPUs, unless the shell already has
    doubles_moments_on_load = True  # whether Adam's moments exist twice while it loads a checkpoint
    can_reuse_processes = True  # whether another trial can follow its script in the same processes
    listing_heading: str | None = None  # the line in its log after which it lists its settings
    # For each checkpoint format, the options that save such a checkpoint again so that it can be resharded.
    resave_options: Mapping[CheckpointFormat, str] = {}

    def refusal(self, job: Job) -> str | None:
        """Returns the reason why the trainer cannot run this job at all, if there is one."""
        return None

    @abstractmethod
    def spellings(self, knob: Knob) -> list[str]:
        """Returns the flags or keys that set the knob. With none, the trainer runs only its default."""

    def supports(self, knob: Knob) -> bool:
        return bool(self.spellings(knob))

    def rules(self) -> ExtraRules:
        """Returns rules against the combinations of supported knobs that it cannot spell."""
        return {}

    @abstractmethod
    def render(self, best: Best) -> Draft: ...

    @abstractmethod
    def read(self, text: str, job: Job) -> Config:
        """Returns the config in a file that `render` wrote."""

    def read_listing(self, text: str) -> Source | None:
        """Reads the trainer's settings from a log, a saved config or a command, if the text has them."""
        return None

    # The next two are for trainers that autotune can run.

    def read_captured(self, captured: Captured, vocab_size: int | None) -> Source:
        raise NotImplementedError

    def trial_settings(self, request: TrialRequest, data_cache: Path | None) -> dict[str, Any]:
        """Returns the plain data that this trainer's code in `trials/` reads."""
        raise NotImplementedError


def other_blocks(model: Model, known: Collection[str]) -> str:
    """Names the model's kinds of block that a trainer does not list. It is empty if there are none."""
    kinds = dict.fromkeys(type(block).__name__ for block in model.blocks)
    return " and ".join(f"{kind} blocks" for kind in kinds if kind not in known)
