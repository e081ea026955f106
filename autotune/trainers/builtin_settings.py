"""Moved to `builtin.settings`."""

from collections.abc import Collection
from typing import Any

from autotune.trainers.arguments import Arguments
from autotune.trainers.builtin import settings as moved
from autotune.trainers.builtin.settings import builtin_settings

__all__ = ["add_users_settings", "builtin_settings", "users_optimizer"]


def users_optimizer(given: Arguments) -> dict[str, float]:
    return moved.users_optimizer([word for flag in given.flags for word in flag])


def add_users_settings(settings: dict[str, Any], given: Arguments, skipped: Collection[str] = ()) -> None:
    moved.add_users_settings(
        settings, [word for flag in given.flags for word in flag], as_in_trials=bool(skipped)
    )
