"""Runs a script as it is, to its end, on CPU ranks. Only the GPU is a stand-in."""

import os
from collections.abc import Callable
from typing import Any

from .. import runtime
from ..hooks import after_import, around, before_import
from ..standins import te
from . import MEMORY_LIMIT_VARIABLE, ms_swift

WATCHED_STEPS = 2  # Only the second step has the optimizer's state, and so the peak.


def arm() -> None:
    before_import("megatron", _start)
    ms_swift.start_with_megatron()


def _start() -> None:
    transformer_engine = not te.why_unused()
    runtime.prepare(on_gpu=False, transformer_engine=transformer_engine)
    import torch

    from ..memory import Peak
    from ..standins.cuda import run_on_cpu
    from ..standins.training_loop import run_training_loop_on

    device = run_on_cpu()
    if transformer_engine:
        te.install(device)
    run_training_loop_on(device)
    limit = int(os.environ.get(MEMORY_LIMIT_VARIABLE) or 0)
    peak, steps = Peak(device, limit or None), 0

    def train_step(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal steps
        steps += 1
        if steps > WATCHED_STEPS and not limit:
            return original(*arguments, **options)
        with peak.watch():
            result = original(*arguments, **options)
        if steps == WATCHED_STEPS:
            rank = torch.distributed.get_rank()
            print(f"\nPeak memory on CPU rank {rank}: {peak.allocated_bytes:,} bytes\n", end="", flush=True)
        return result

    for name in ("megatron.training.training", "megatron.bridge.training.train"):
        after_import(name, lambda module: around(module, "train_step", train_step))
    after_import(ms_swift.TRAINER_MODULE, lambda m: around(m.BaseMegatronTrainer, "train_step", train_step))
