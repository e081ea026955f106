"""Takes one step on packed rows, and one on the same proteins padded, and saves the losses and gradients."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import torch

from autotune.trials import runtime
from autotune.trials.esm2.esm2_data import NO_LABEL, PAD, packed_proteins, read_proteins
from autotune.trials.plan import RankPlan


def padded_alone(rows, seq_length):
    for row in rows:
        for number in range(1, row[2].max() + 1):
            own = row[:, row[2] == number]
            alone = np.tile([[PAD], [NO_LABEL], [0]], seq_length)
            alone[:, : own.shape[1]] = own[0], own[1], np.ones(own.shape[1])
            yield alone


def one_step(plan, device, rows):
    from autotune.trials.builtin.trainer import Trainer

    trainer = Trainer(plan, device, lambda step, place: rows[place])
    trainer.optimizer.step = lambda: (True, 0.0, 0)
    loss = trainer.step("timed", len(rows) // plan.knobs["micro_batch_size"]).loss
    return loss, {name: weight.main_grad.clone() for name, weight in trainer.chunks[0].named_parameters()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    plan = RankPlan.read(folder)
    device = runtime.start(plan)
    runtime.join(device)
    source = packed_proteins(read_proteins(folder.parent / "proteins.fasta", 100), plan.seq_length, 4, 0, 1)
    packed = [source(0, place) for place in range(4)]
    unpacked = dataclasses.replace(
        plan, trainer=plan.trainer | {"packed_lengths": None}, knobs=plan.knobs | {"micro_batch_size": 1}
    )
    padded = list(padded_alone(packed, plan.seq_length))
    steps = {"packed": one_step(plan, device, packed), "padded": one_step(unpacked, device, padded)}
    torch.save(steps | {"proteins": len(padded)}, folder / "steps.pt")
    runtime.leave(0)
