"""Runs a trial in a Megatron-LM script, with the trial's flags and with the user's outputs turned off."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from unittest.mock import patch

from ..hooks import after_import, around
from .checkpoints import checkpoint_values
from .trial import ScriptTrial


def hook(trial: ScriptTrial) -> None:
    def set_flags() -> None:
        edit_flags(trial.plan.trainer["remove"], trial.plan.trainer["add"])

    def parse_args(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trial.enter_build()
        set_flags()  # The script may have added flags of its own since it started.
        with patch.object(argparse.ArgumentParser, "error", _reject):
            return original(*arguments, **options)

    def validate_args(original: Callable[..., Any], args: Any, *rest: Any, **more: Any) -> Any:
        settings = trial.plan.trainer
        values = settings["values"] | checkpoint_values(trial)
        if settings["same_weights"] and args.dataloader_type == "cyclic":  # Its order depends on the layout.
            values["dataloader_type"] = "single"
        vars(args).update({name: value for name, value in values.items() if hasattr(args, name)})
        if settings["seed_weights"] and not getattr(args, "padded_vocab_size", None):
            args.padded_vocab_size = settings["padded_vocab_size"]
        return original(args, *rest, **more)

    def on_arguments(module: Any) -> None:
        around(module, "parse_args", parse_args)
        around(module, "validate_args", validate_args)

    def on_training(module: Any) -> None:
        from .megatron_lm_training import MegatronLmTraining

        MegatronLmTraining.take_over(module, trial)
        trial.after_run = module.destroy_global_state

    trial.before_run = set_flags  # Some scripts read the flags themselves, before Megatron does.
    after_import("megatron.training.arguments", on_arguments)
    after_import("megatron.training.training", on_training)


def edit_flags(remove: list[str], add: list[str]) -> None:
    """Makes the change that the user is shown as a diff."""
    kept, removing = [], False
    for word in sys.argv[1:]:
        if re.match(r"--?[A-Za-z]", word):
            removing = word.partition("=")[0].replace("_", "-") in remove
        if not removing:
            kept.append(word)
    sys.argv[1:] = [*kept, *add]


def _reject(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message)
