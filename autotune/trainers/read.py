"""Reads the user's run, from a file or from a captured command."""

from autotune.trainers.megatron_lm.read_run import read_user_run
from autotune.trainers.read_captured import read_captured
from autotune.trainers.read_checkpoint import checkpoint_of_file, checkpoint_of_script

__all__ = ["checkpoint_of_file", "checkpoint_of_script", "read_captured", "read_user_run"]
