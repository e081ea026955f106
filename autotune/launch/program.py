"""Describes the program that each rank runs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.redaction import Redactor
from autotune.trials.files import DATA_CACHE_FOLDER

if TYPE_CHECKING:
    from autotune.records.protocol import TrialRequest

# torchrun sets these for each rank. A container's hook or a Kubernetes operator may have set them already.
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT"),
)


@dataclass(frozen=True, kw_only=True)
class Program:
    python: str | None = None  # None means the Python that runs autotune on the node.
    arguments: Sequence[str]
    cwd: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict)  # These override the node's. None unsets.
    keep_secrets: bool = False  # whether the ranks get the environment's tokens and passwords
    # A user's script runs in a sandbox, where it can change only these folders. Its shadow is in the first.
    own_folders: Sequence[str] = ()
    build_folders: Sequence[str] = ()  # where its Megatron compiles its C++ helpers on first use

    @property
    def redactor(self) -> Redactor:
        """Hides this program's secrets in what its ranks print."""
        env = {name: value for name, value in self.env.items() if value}
        return Redactor({**os.environ, **env}, self.arguments)


def builtin_program(
    python: str | None, module: str, arguments: Sequence[str], env: Mapping[str, str]
) -> Program:
    """Runs a module of `trials/`. The working folder is kept off the path, since it may hide a package."""
    return Program(
        python=python,
        arguments=["-m", f"autotune_trials.{module}", *arguments],
        env={"PYTHONSAFEPATH": "1", **env},
    )


def trial_environment(request: TrialRequest) -> dict[str, str]:
    return request.env | request.config.env(request.job)


def trial_program(
    request: TrialRequest, folder: Path, script: Program | None, shared: Sequence[Path] = ()
) -> Program:
    """Returns the built-in trainer, or the user's script with the probe in it, for the request in `folder`.

    `shared` are the folders that later trials in the same processes write to, a scratch folder first.
    """
    env = trial_environment(request)
    if script is None:
        return builtin_program(request.python, "builtin", [str(folder)], env)
    return replace(
        script,
        python=request.python,
        arguments=["-m", "autotune_trials.script.rank", str(folder), *script.arguments],
        env={**script.env, **env},
        own_folders=[str(path) for path in shared or (folder / DATA_CACHE_FOLDER, folder)],
    )
