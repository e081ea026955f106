"""One rank of a trial: `python -m autotune_trials.builtin FOLDER...`, started by torchrun.

Trials run one after another in the same processes, which saves their start-up: the folders given, and then
each that the driver names. They must agree on the device and the number of ranks.
"""

from __future__ import annotations

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .. import runtime
from ..affinity import bind_near_gpu
from ..plan import RankPlan
from ..progress import Heartbeat

if TYPE_CHECKING:
    import torch


def main(folders: list[Path]) -> int:
    while folders:
        heartbeat = Heartbeat(folders.pop(0))
        try:
            heartbeat.enter("start")
            plan = RankPlan.read(heartbeat.folder)
            device = run_trial(plan, heartbeat)
            runtime.wait_for_peers(plan, heartbeat)
            gc.collect()  # frees the model before the next is built
            if plan.stay:
                from ..reuse import next_folder

                folders.append(next_folder(heartbeat, device))
            elif folders and plan.transformer_engine:  # whose caches would be missing from the next peak
                from ..reuse import release_memory

                release_memory()
        except Exception as error:
            heartbeat.fail(error)
            return 1
    return 0


def run_trial(plan: RankPlan, heartbeat: Heartbeat) -> torch.device:
    device = runtime.start(plan)
    runtime.join(device)
    from ..memory import forget_existing_objects  # these import Megatron, which has to wait for `start`
    from ..probe import Probe
    from .trainer import Trainer

    heartbeat.enter("build")
    forget_existing_objects()
    for _ in Probe(plan, Trainer(plan, device, on_micro_batch=heartbeat.beat), heartbeat).run():
        pass
    return device


if __name__ == "__main__":
    bind_near_gpu()
    runtime.leave(main([Path(name) for name in sys.argv[1:]]))
