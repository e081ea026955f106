"""One rank of many trials, which also writes what each step did to `counts.json` in the trial's folder.

The first argument is `reused` or `new`. A new process is a fork of one that has only imported Megatron.
"""

import json
import os
import sys
from pathlib import Path

from autotune.trials import runtime
from autotune.trials.hooks import around
from autotune.trials.plan import RankPlan

how, folders = sys.argv[1], [Path(name) for name in sys.argv[2:]]
runtime.start(RankPlan.read(folders[0]))

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from autotune.trials.builtin import __main__ as builtin  # noqa: E402
from autotune.trials.builtin import trainer  # noqa: E402, F401
from autotune.trials.probe import Probe  # noqa: E402
from autotune.trials.standins.te.host_buffers import on_host  # noqa: E402

offloaded = 0


def copy(original, target, *rest, **options):
    global offloaded
    offloaded += on_host(target)
    return original(target, *rest, **options)


def so_far():
    groups = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups), offloaded


def step(original, probe, phase, micro_batches):
    before = so_far()
    result = original(probe, phase, micro_batches)
    if phase != "warmup" and dist.get_rank() == 0:
        path = probe.heartbeat.folder / "counts.json"
        counts = json.loads(path.read_text()) if path.exists() else {}
        counts[str(micro_batches)] = [now - then for now, then in zip(so_far(), before, strict=True)]
        path.write_text(json.dumps(counts))
    return result


around(torch.Tensor, "copy_", copy)
around(Probe, "_step", step)
if how == "reused":
    runtime.leave(builtin.main(folders))
for folder in folders:
    if not (child := os.fork()):
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
        runtime.leave(builtin.main([folder]))
    if os.waitpid(child, 0)[1]:
        runtime.leave(1)
