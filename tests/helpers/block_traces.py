"""Runs trials on meta tensors, and records what the first layer of each model has, keeps and computes."""

import gc
import json
import sys
from pathlib import Path
from unittest.mock import patch

from autotune.trials import runtime
from autotune.trials.plan import RankPlan


def trace_layer(trainer):
    import torch
    from megatron.core.utils import get_attr_wrapped_model
    from torch.utils.flop_counter import FlopCounterMode

    from autotune.trials.standins.te import gemm

    layer = get_attr_wrapped_model(trainer.chunks[0], "decoder").layers[0]
    weights = {weight.untyped_storage()._cdata for weight in trainer.chunks[0].parameters()}
    saved, counter, hidden_flops = {}, FlopCounterMode(display=False), []

    def product(a, transpose_a, b, transpose_b):
        """Counts a product of Transformer Engine's, which its stand-in hides from PyTorch's counter."""
        result = multiply(a, transpose_a, b, transpose_b)
        hidden_flops.append(2 * result.numel() * a.shape[-1 if transpose_a else 0])
        return result

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            saved[storage._cdata] = storage.nbytes(), list(tensor.shape), str(tensor.dtype)
        return tensor

    def traced(*arguments, **options):
        saved.clear()
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with hooks, counter, patch.object(gemm, "_product", product):
            return forward(*arguments, **options)

    multiply, forward, layer.forward = gemm._product, layer.forward, traced
    trainer.step("timed", 1)
    return {
        "parameters": sum(weight.numel() for weight in layer.parameters()),
        "saved": list(saved.values()),
        "flops": counter.get_total_flops() + sum(hidden_flops),
    }


def main(folders):
    for folder in folders:
        plan = RankPlan.read(folder)
        device = runtime.start(plan)
        runtime.join(device)
        from autotune.trials.builtin.trainer import Trainer

        (folder / "layer.json").write_text(json.dumps(trace_layer(Trainer(plan, device))))
        gc.collect()
    return 0


if __name__ == "__main__":
    runtime.leave(main([Path(name) for name in sys.argv[1:]]))
