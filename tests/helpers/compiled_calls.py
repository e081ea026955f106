"""The trial's own program, noting each call of a compiled function: what `torch.compile` would guard on."""

import json
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from autotune.trials import runtime
from autotune.trials.builtin.__main__ import main
from autotune.trials.progress import Heartbeat
from autotune.trials.standins.te import pytorch

calls = set()
compile_, enter = pytorch._compile, Heartbeat.enter


def guarded(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.stride(), value.dtype, value.requires_grad
    return value


def compile_and_note(function=None, **_):
    if function is None:
        return compile_and_note
    compiled = compile_(function)
    if not function.__module__.startswith("megatron.core.fusions.fused_bias"):
        return compiled

    def call(*arguments, **options):
        inputs = [guarded(leaf) for leaf in tree_leaves([arguments, options])]
        calls.add(f"{function.__name__} {torch.is_grad_enabled()} {inputs}")
        return compiled(*arguments, **options)

    return call


def enter_and_write(heartbeat, phase):
    if phase != heartbeat.phase:
        path = heartbeat.folder / f"compiled-{heartbeat.phase}-{heartbeat.rank}.json"
        path.write_text(json.dumps(sorted(calls)))
        calls.clear()
    enter(heartbeat, phase)


if __name__ == "__main__":
    pytorch._compile, Heartbeat.enter = compile_and_note, enter_and_write
    runtime.leave(main([Path(name) for name in sys.argv[1:]]))
