"""Runs a trial in ms-swift, with the trial's flags, random weights and the longest rows."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...files import CHECKPOINT_FOLDER
from ...hooks import after_import, around
from ..checkpoints import checkpoint_values
from ..megatron_lm import edit_flags
from ..trial import ScriptTrial
from . import ARGUMENTS_MODULE, TRAINER_MODULE, start_with_megatron

_PER_TOKEN = ("input_ids", "labels", "loss_scale")


def hook(trial: ScriptTrial) -> None:
    settings = trial.plan.trainer

    def complete(original: Callable[[Any], None], args: argparse.Namespace) -> None:
        trial.enter_build()
        if args.adapters or args.mcore_adapter:  # ms-swift would infer this from the settings that we clear.
            args.tuner_type = "lora" if args.tuner_type == "full" else args.tuner_type
        values = settings["values"] | _checkpoint_values(trial, args)
        if settings["same_weights"]:  # The shuffled order would depend on the layout.
            values["train_dataloader_shuffle"] = False
        if trial.plan.device == "meta":
            values |= {"dataloader_num_workers": 0, "dataloader_persistent_workers": False}
        vars(args).update({name: value for name, value in values.items() if hasattr(args, name)})
        original(args)
        args.megatron_extra_kwargs = (args.megatron_extra_kwargs or {}) | settings["shape"]

    def build(original: Callable[[Any], None], trainer: Any) -> None:
        import torch

        with torch.device("meta") if trial.plan.device == "meta" else contextlib.nullcontext():
            original(trainer)

    def add_adapters(original: Callable[..., Any], trainer: Any, chunks: list[Any]) -> Any:
        from ..weights import seed_modules

        trainer.bridge.load_weights = lambda *_, **__: None
        if trial.plan.save_after or trial.plan.load_from:  # A checkpoint has no frozen weights.
            seed_modules(chunks, trial.plan.seed)
        return original(trainer, chunks)

    def on_trainer(module: Any) -> None:
        from .training import SwiftTraining

        around(module.BaseMegatronTrainer, "prepare_model", build)
        around(module.BaseMegatronTrainer, "_prepare_peft_model", add_adapters)
        around(module.BaseMegatronTrainer, "_get_data_collator", _collator_of_longest)
        SwiftTraining.take_over(module, trial)

    trial.before_run = lambda: edit_flags(settings["remove"], settings["add"])
    start_with_megatron()
    after_import(ARGUMENTS_MODULE, lambda m: around(m.MegatronSftArguments, "__post_init__", complete))
    after_import(TRAINER_MODULE, on_trainer)
    after_import(  # It tokenizes or packs the whole data set.
        "swift.megatron.pipelines.train.sft",
        lambda module: around(module.MegatronSft, "_prepare_dataset", trial.build_datasets),
    )
    if trial.plan.device == "meta":
        after_import("swift.megatron.trainers.utils", _find_documents_on_host)


def _checkpoint_values(trial: ScriptTrial, args: argparse.Namespace) -> dict[str, Any]:
    given = checkpoint_values(trial)
    values = {
        "output_dir": given.get("save", str(trial.heartbeat.folder / CHECKPOINT_FOLDER)),
        "save_steps": given.get("save_interval", trial.plan.trainer["values"]["save_interval"]),
    }
    if trial.plan.load_from:
        (saved,) = Path(trial.plan.load_from).glob("checkpoint-*")
        values |= {
            "mcore_adapter" if args.tuner_type == "lora" else "mcore_model": str(saved),
            "finetune": False,
        }
    return values


def _collator_of_longest(original: Callable[[Any], Any], trainer: Any) -> Any:
    if trainer.args.is_multimodal:  # Its tokens must match its images.
        return original(trainer)
    return functools.partial(_collate_longest, original(trainer), trainer.args.seq_length)


def _collate_longest(collate: Callable[..., Any], length: int, rows: list[Any]) -> Any:
    """ms-swift does not pad to the sequence length, so a row's last sample is repeated until it is full."""

    def stretched(sample: dict[str, Any], size: int) -> dict[str, Any]:
        columns = {name: sample[name] for name in _PER_TOKEN if sample.get(name) is not None}
        longer = {name: list(itertools.islice(itertools.cycle(each), size)) for name, each in columns.items()}
        return sample | longer | {"length": size}

    def full(row: Any) -> Any:
        if not isinstance(row, list):
            return stretched(row, length)
        *others, last = row
        room = length - sum(len(sample["input_ids"]) for sample in others)
        return [*others, stretched(last, max(room, len(last["input_ids"])))]

    return collate(list(map(full, rows)))


def _find_documents_on_host(module: Any) -> None:
    """ms-swift finds where documents start from their positions, which have no values on the meta device."""
    positions: list[Any] = []

    def move(original: Callable[..., Any], args: Any, batch: dict[str, Any], **options: Any) -> Any:
        positions[:] = [batch.get("text_position_ids", batch.get("position_ids"))]
        return original(args, batch, **options)

    around(module, "get_batch_on_this_pp_rank", move)
    around(module, "get_packed_seq_params", lambda original, args, _: original(args, positions[0]))
