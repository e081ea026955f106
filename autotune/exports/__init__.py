"""A tuned config in each trainer's spelling, and a user's own Megatron-LM run as a job and a config."""

from autotune.exports.draft import Export
from autotune.exports.targets import TARGETS, export, target_rules
from autotune.exports.user_run import UserRun, read_user_run

__all__ = ["TARGETS", "Export", "UserRun", "export", "read_user_run", "target_rules"]
