"""Captures an ms-swift command, once ms-swift has completed its arguments."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...hooks import after_import, around
from ..capture import Capture
from . import ARGUMENTS_MODULE, start_with_megatron


def arm(capture: Capture) -> None:
    start_with_megatron()
    after_import(ARGUMENTS_MODULE, lambda module: hook(module.MegatronSftArguments, capture))


def hook(arguments: Any, capture: Capture) -> None:
    def complete(original: Callable[[Any], None], args: Any) -> None:
        import torch

        capture.divert_output()
        # ms-swift turns the first off where Apex is missing, and makes a null of the second's "none".
        typed = {
            name: getattr(args, name) for name in ("gradient_accumulation_fusion", "recompute_granularity")
        }
        original(args)
        plain = (str, int, float, list, dict, enum.Enum, torch.dtype)
        values = {name: value for name, value in vars(args).items() if isinstance(value, plain)}
        values |= typed | {"model_dir": str(Path(args.model_dir).absolute())}
        capture.report(trainer="ms-swift", values=values)

    arguments._init_distributed = arguments._init_output_dir = lambda _: None  # Both need the other ranks.
    around(arguments, "__post_init__", complete)
