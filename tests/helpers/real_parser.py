"""Megatron-LM's parser and validator. They need Transformer Engine's stand-ins, and so a process."""

import argparse
import contextlib
import functools
import io
import os
import sys
import warnings
from enum import Enum
from types import SimpleNamespace
from unittest.mock import patch


@functools.cache
def _megatron():
    from autotune.trials import runtime

    runtime.prepare(on_gpu=False, transformer_engine=True)
    warnings.simplefilter("ignore")
    from autotune.trials.standins import cuda, te

    te.install(cuda.run_on_cpu())
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda empty: parser  # built once: it takes a second
    return arguments, parser


def flags():
    return list(_megatron()[1]._option_string_actions)


def parse(words, env, gpus, capability):
    """The arguments, Megatron-Core's configs from them, and what Megatron printed."""
    arguments, _ = _megatron()
    from megatron.training import argument_utils, training

    with (
        patch.dict(os.environ, env | {"WORLD_SIZE": str(gpus)}, clear=True),
        patch.object(sys, "argv", ["pretrain.py", *words]),
        patch.object(arguments, "get_device_arch_version", lambda: int(capability)),
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        try:
            args = arguments.validate_args(arguments.parse_args())
        except SystemExit:
            raise ValueError(f"Megatron-LM's parser refuses {words}") from None
        holders = {
            "transformer": argument_utils.core_transformer_config_from_args(args),
            "ddp": training.get_megatron_ddp_config(args),
            "optimizer": training.get_megatron_optimizer_config(args)[0],
        }
    return (
        _plain_fields(args),
        {name: _plain_fields(holder) for name, holder in holders.items()},
        log.getvalue(),
    )


def _plain_fields(holder):
    return SimpleNamespace(**{name: _plain(value) for name, value in vars(holder).items()})


def _plain(value):
    """Returns what the other process can take without importing torch or Megatron."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else str(value)
