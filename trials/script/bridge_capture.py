"""Captures a Megatron-Bridge script, once Bridge has completed its config."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..hooks import after_import, around
from .capture import Capture, tokenizer_facts


def arm(capture: Capture) -> None:
    after_import("megatron.bridge.training.config", lambda module: hook(module, capture))


def hook(module: Any, capture: Capture) -> None:
    def runtime_config_update(original: Callable[[Any], None], config: Any) -> None:
        capture.divert_output()
        model = config.model
        shards = model.tensor_model_parallel_size * model.pipeline_model_parallel_size
        world_size = capture.world_size_for(shards * model.context_parallel_size)
        module.get_world_size_safe = lambda: world_size
        original(config)
        # CUDA reads these as it starts. A trial starts it before Bridge would set the recipe's variables.
        early = [name for name in getattr(config, "env_vars", ()) if name.startswith(("CUDA_", "PYTORCH_"))]
        capture.env = {name: os.environ[name] for name in early if name in os.environ} | capture.env
        tokenizers = import_module("megatron.bridge.training.tokenizers.tokenizer")
        vocabulary = tokenizer_facts(lambda: tokenizers.build_tokenizer(config.tokenizer))
        capture.report(trainer="bridge", values=config.to_dict(), **vocabulary)

    around(module, "runtime_config_update", runtime_config_update)
