"""Lets a Bridge fine-tuning script take short steps, from random weights and on the longest rows."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..hooks import after_import, around
from .trial import ScriptTrial


def hook(trial: ScriptTrial) -> None:
    def split(original: Callable[..., list[Any]], batch: Any, count: int, *rest: Any) -> list[Any]:
        """The `batch` loader shares a whole global batch among a step's micro batches, however few."""
        micro_batches = original(batch, trial.plan.micro_batches, *rest)
        return list(itertools.islice(itertools.cycle(micro_batches), count))

    def on_setup(module: Any) -> None:
        def add_adapters(config: Any, chunks: list[Any]) -> Any:
            if trial.plan.save_after or trial.plan.load_from:
                from .weights import seed_modules

                seed_modules(chunks, trial.plan.seed)  # A checkpoint has no frozen weights.
            return module._apply_peft_transformation(config.peft, chunks)

        # Bridge's own hook first loads the pretrained weights.
        module._create_peft_pre_wrap_hook = lambda config, _: functools.partial(add_adapters, config)
        around(module, "setup_data_iterators", trial.build_datasets)  # It may pack the whole data set.

    after_import("megatron.bridge.training.setup", on_setup)
    after_import(
        "megatron.bridge.data.batch_utils", lambda m: around(m, "split_batch_into_microbatches", split)
    )
    after_import("megatron.bridge.data.samplers", lambda m: around(m, "build_pretraining_data_loader", _load))


def trial_values(config: Any, trial: ScriptTrial) -> dict[str, Any]:
    """Frees the config from its pretrained checkpoint, and returns the settings to change with that."""
    config._checkpoint_load_required = False
    values: dict[str, Any] = {"perform_initialization": True}
    if config.peft:
        vars(config.peft).update(trial.plan.trainer["peft"])  # The export's header has the user do so.
        values["pretrained_checkpoint"] = str(trial.heartbeat.folder)  # Bridge checks that it exists.
    if not getattr(config.dataset, "enable_in_batch_packing", False):
        values["pad_to_max_length"] = True
    return values


def _load(original: Callable[..., Any], dataset: Any, *rest: Any, **options: Any) -> Any:
    """Padding through `dataset_kwargs` would have Bridge pack the data again, under another name."""
    for part in getattr(dataset, "datasets", [dataset]):
        if hasattr(part, "pad_to_max_length") and hasattr(part, "max_seq_length"):
            part.pad_to_max_length = True
            if getattr(part, "enable_in_batch_packing", False):
                options["collate_fn"] = functools.partial(_collate_longest, part)
    return original(dataset, *rest, **options)


def _collate_longest(dataset: Any, samples: list[dict[str, Any]]) -> Any:
    """In-batch packing adds no padding, so each sample is repeated until it is as long as any can be."""
    import numpy as np

    def longest(sample: dict[str, Any]) -> dict[str, Any]:
        columns = {"input_ids": sample["input_ids"], "loss_mask": dataset._build_loss_mask(sample)}
        return sample | {name: np.resize(each, dataset.max_seq_length + 1) for name, each in columns.items()}

    return dataset.collate_fn(list(map(longest, samples)))
