"""Describes what an adapter finds in the user's file or captured command."""

from typing import Any, NamedTuple

from autotune.job.lora import Lora
from autotune.models.model import Model
from autotune.space.rules import ExtraRules
from autotune.trainers.values import Values


class Source(NamedTuple):
    values: Values
    typed: tuple[str, ...] | None = None  # the command line. A log or a config has only the values
    script: str = ""
    gpus: int | None = None
    gpus_per_node: int | None = None
    vocab_size: int | None = None  # if the tokenizer or the user has said it
    facts: dict[str, Any] = {}  # from the comment in one of autotune's own exports
    own_layers: dict[str, Any] = {}  # fields of the model that the script's code sets, and no setting can
    unknown: Values = {}  # settings that autotune does not know, and that the export passes on
    unmodelled: tuple[str, ...] = ()  # what the predictor lacks, besides anything in `values`
    own_flags: tuple[str, ...] = ()  # those that the script added to the trainer's, with their values
    rules: ExtraRules = {}  # what the user's release of the trainer cannot run
    notes: tuple[str, ...] = ()
    model: Model | None = None  # if the trainer takes it from a Hugging Face config, and not from `values`
    lora: Lora | None = None
    packed: bool = False  # besides what `values` say
    data_file: str | None = None  # It has the training documents, whose lengths are worth reading.
