"""The trainer in `trials/`, which runs a study's trials and `autotune train`."""

from autotune.trainers.builtin.adapter import (
    NOT_IN_TRIALS,
    WHY_NOT,
    check_trainable,
    check_whole_model,
    trainable_config,
    trial_rules,
)

__all__ = [
    "NOT_IN_TRIALS",
    "WHY_NOT",
    "check_trainable",
    "check_whole_model",
    "trainable_config",
    "trial_rules",
]
