"""Captures a Megatron-LM script, as its arguments are validated."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..hooks import after_import, around, before_import
from .capture import Capture, tokenizer_facts


def arm(capture: Capture) -> None:
    after_import("megatron.training.arguments", lambda module: hook(module, capture))
    after_import("megatron.training.initialize", allow_no_cuda)
    before_import("megatron.arguments", lambda: capture.refuse("Its Megatron-LM is older than 0.12."))


def hook(module: Any, capture: Capture) -> None:
    found: dict[str, Any] = {"typed": sys.argv[1:], "flags": [], "own_flags": []}

    def parse_args(
        original: Callable[..., Any], extra_args_provider: Any = None, *rest: Any, **more: Any
    ) -> Any:
        def note_flags(parser: Any) -> Any:
            megatrons = set(parser._option_string_actions)
            parser = extra_args_provider(parser) if extra_args_provider else parser
            found["flags"] = list(parser._option_string_actions)
            found["own_flags"] = [flag for flag in found["flags"] if flag not in megatrons]
            return parser

        capture.divert_output()
        found["typed"] = sys.argv[1:]
        args = original(note_flags, *rest, **more)
        if getattr(args, "yaml_cfg", None):
            capture.refuse("Its --yaml-cfg replaces every flag, so no knob can be set. Use flags.")
        return args

    def validate_args(original: Callable[..., Any], args: Any, *rest: Any, **more: Any) -> None:
        shards = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
        args.world_size = capture.world_size_for(shards * args.context_parallel_size)
        module.get_device_arch_version = lambda: 10  # the newest asks the least of the environment
        padded_vocab_size = getattr(args, "padded_vocab_size", None)
        original(args, *rest, **more)
        values = vars(args) | {"padded_vocab_size": padded_vocab_size}
        tokenizers = import_module("megatron.training.global_vars")
        vocabulary = tokenizer_facts(lambda: tokenizers.build_tokenizer(args))
        capture.report(trainer="megatron-lm", values=values, **found, **vocabulary)

    around(module, "parse_args", parse_args)
    around(module, "validate_args", validate_args)


def allow_no_cuda(module: Any) -> None:
    """Up to 0.17, Megatron-LM asks for a GPU before it parses the arguments."""
    module.initialize_megatron = functools.partial(module.initialize_megatron, allow_no_cuda=True)
