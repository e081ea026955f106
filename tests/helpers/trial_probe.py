"""The trial's own program, with a look inside it and faults planted by the folder's name."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from autotune.trials import runtime
from autotune.trials.builtin.__main__ import main
from autotune.trials.plan import RankPlan


def master_weights(trainer):
    return torch.cat([weight.flatten() for weight in trainer.master_weights()]).numpy()


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Planted by the test.")


def hold_model_still(trainer):
    """Updates reach only the master weights, so two runs see the same gradients at every step."""
    held = [(weight, weight.detach().clone()) for chunk in trainer.chunks for weight in chunk.parameters()]
    step = trainer.optimizer.step

    def step_and_restore():
        outcome = step()
        for weight, value in held:
            weight.data.copy_(value)
        return outcome

    trainer.optimizer.step = step_and_restore


def probed_run(trial):
    from autotune.trials.builtin import checkpoint

    trainer, folder, rank = trial.training, trial.heartbeat.folder, trial.heartbeat.rank
    match folder.name:
        case "skips-updates":
            trainer.optimizer.step = lambda: (True, 1.0, 0)
        case "one-rank-skips" | "one-rank-rounds" if rank == 1:
            still = torch.ones(64, dtype=torch.float32 if "skips" in folder.name else torch.bfloat16)
            trainer.master_weights = lambda: [still]
        case "overridden":
            trainer.chunks[0].ddp_config.grad_reduce_in_fp32 = True
        case "one-rank-fails" if rank == 1:
            trainer.optimizer.zero_grad = fail
        case "save-fails" if rank == 1:
            checkpoint.save = fail
        case "load-restores-nothing":
            checkpoint.load = lambda *_: None
    sizes = {name: p.numel() for chunk in trainer.chunks for name, p in chunk.named_parameters()}
    (folder / f"sizes{rank}.json").write_text(json.dumps(sizes))
    if folder.name.startswith("held"):
        hold_model_still(trainer)
    before = folder.name.startswith("held") and master_weights(trainer)
    yield from trial.unprobed_run()
    if folder.name.startswith("held"):
        np.save(folder / f"update{rank}.npy", master_weights(trainer) - before)


if __name__ == "__main__":
    folders = [Path(name) for name in sys.argv[1:]]
    runtime.start(RankPlan.read(folders[0]))
    from autotune.trials.probe import Probe

    Probe.unprobed_run, Probe.run = Probe.run, probed_run
    runtime.leave(main(folders))
