"""Runs a trial in a Megatron-Bridge script, with the export's overrides and the user's outputs off."""

from collections.abc import Callable
from typing import Any

from ..hooks import after_import, around
from . import bridge_fine_tuning
from .checkpoints import checkpoint_values
from .trial import ScriptTrial


def hook(trial: ScriptTrial) -> None:
    settings, folder = trial.plan.trainer, trial.heartbeat.folder

    def runtime_config_update(original: Callable[[Any], None], config: Any) -> None:
        from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

        trial.enter_build()
        # The overrides go through the same call that the export tells the user to make.
        overrides = folder / f".overrides{trial.heartbeat.rank}.yaml"
        overrides.write_text(settings["overrides"])
        process_config_with_overrides(config, config_filepath=str(overrides))
        overrides.unlink()

        values = settings["values"] | checkpoint_values(trial)
        if settings["same_weights"] and config.dataset.dataloader_type == "cyclic":
            values["dataloader_type"] = "single"  # The cyclic order would depend on the layout.
        values |= bridge_fine_tuning.trial_values(config, trial)
        if settings["seed_weights"]:  # The vocabulary must have the same padding under every layout.
            config.model.vocab_size = config.model.vocab_size or settings["padded_vocab_size"]
        for name in settings["sections_off"]:
            setattr(config, name, None)
        for section in vars(config).values():
            for name, value in values.items():
                if hasattr(section, name):
                    setattr(section, name, value)
        original(config)

    def on_training(module: Any) -> None:
        from .bridge_training import BridgeTraining

        BridgeTraining.take_over(module, trial)

    after_import(
        "megatron.bridge.training.config",
        lambda module: around(module, "runtime_config_update", runtime_config_update),
    )
    after_import("megatron.bridge.training.train", on_training)
    bridge_fine_tuning.hook(trial)
