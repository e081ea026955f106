"""Moved to `trainers.arguments`."""

from autotune.trainers.arguments import Arguments, flag_name, flag_values

__all__ = ["Arguments", "flag_name", "flag_values"]
