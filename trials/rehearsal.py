"""Rehearses what production does besides training: it evaluates, saves a checkpoint and loads it."""

import json
import math
import shutil
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .disk import DiskActivity
from .files import CHECKPOINT_BYTES_PER_PARAMETER, CHECKPOINT_FOLDER, partial_report_path, write_json
from .memory import Peak
from .plan import RankPlan
from .progress import Heartbeat
from .training import Training, sample

GIB = 2**30
DISK_MARGIN = 1.25
UNFINISHED = "It did not finish."


def rehearse(
    plan: RankPlan, trainer: Training, micro_batches: int, heartbeat: Heartbeat, report: dict[str, Any]
) -> list[dict[str, Any]]:
    """Runs the rehearsals until one fails, after which the process group is of no further use."""
    heartbeat.enter("rehearse")
    rehearsal = _Rehearsal(trainer, micro_batches, heartbeat)
    checkpoint = {"checkpoint save": rehearsal.save, "checkpoint load": rehearsal.load}
    size = plan.parameters * CHECKPOINT_BYTES_PER_PARAMETER
    why_not = plan.why_no_checkpoint or rehearsal.lack_of_disk(size * DISK_MARGIN)
    done: list[dict[str, Any]] = []
    for name, action in {"evaluation": rehearsal.evaluate, **checkpoint}.items():
        if why_not and name in checkpoint:
            done.append({"name": name, "skipped": why_not})
            continue
        so_far = report | {"rehearsals": [*done, {"name": name, "error": UNFINISHED}]}
        write_json(partial_report_path(heartbeat.folder, heartbeat.rank), so_far)
        if name == "checkpoint load":  # A resumed run has no gradients and no cached activations yet.
            trainer.optimizer.zero_grad()
            torch.cuda.empty_cache()
        done.append(rehearsal.attempt(name, action))
        if "error" in done[-1]:
            break
    shutil.rmtree(rehearsal.scratch, ignore_errors=True)
    return done


class _Rehearsal:
    def __init__(self, trainer: Training, micro_batches: int, heartbeat: Heartbeat) -> None:
        self.trainer, self.micro_batches, self.heartbeat = trainer, micro_batches, heartbeat
        self.scratch = heartbeat.folder / CHECKPOINT_FOLDER
        self.failure = heartbeat.folder / "rehearsal.error"
        self.failure.unlink(missing_ok=True)

    def lack_of_disk(self, needed: float) -> str | None:
        free = self.trainer.reduce(shutil.disk_usage(self.heartbeat.folder).free, dist.ReduceOp.MIN)
        sizes = f"It needs {needed / GIB:.1f} GiB of disk, and {free / GIB:.1f} GiB is free."
        return sizes if free < needed else None

    def evaluate(self) -> None:
        for chunk in self.trainer.chunks:
            if getattr(chunk, "remove_forward_pre_hook_handles", None):
                chunk.disable_forward_pre_hook()  # This completes the last update's parameter gather.
        if not math.isfinite(loss := self.trainer.evaluate(self.micro_batches)):
            raise ValueError(f"The evaluation loss is {loss}.")

    def save(self) -> None:
        self.trainer.save(self.scratch)

    def load(self) -> None:
        """Zeroes the weights and then loads them, so that a load which restores nothing is noticed."""
        trainer = self.trainer
        kinds = {"master weights": trainer.master_weights, "model's weights": trainer.model_weights}
        saved = {name: sample(weights()) for name, weights in kinds.items()}
        for weights in kinds.values():
            for weight in weights():
                weight.zero_()
        trainer.load(self.scratch)
        for name, weights in kinds.items():
            if not torch.equal(saved[name], sample(weights())):
                raise ValueError(f"The loaded {name} differ from the saved ones.")

    def attempt(self, name: str, action: Callable[[], None]) -> dict[str, Any]:
        """When one rank raises, the others wait in a collective for ever. So each works in a thread that it
        can abandon, and the one that failed tells them through a file."""
        peak = Peak(self.trainer.device)
        finished = threading.Event()

        def perform() -> None:
            try:
                if self.trainer.device.type == "cuda":
                    torch.cuda.set_device(self.trainer.device)  # Each thread has its own current device.
                with peak.watch():
                    action()
                dist.barrier()
                torch.cuda.synchronize()
                finished.set()
            except Exception as error:
                traceback.print_exc()
                if not self.failure.exists():
                    write_json(self.failure, f"{type(error).__name__} on rank {dist.get_rank()}: {error}")

        thread = threading.Thread(target=perform, daemon=True)
        thread.start()
        disk = DiskActivity(self.scratch)
        while thread.is_alive() and not self.failure.exists():
            thread.join(1.0)
            if disk.advanced():  # A long save or load is not a hang.
                self.heartbeat.beat()
        if not finished.is_set():
            return {"name": name, "error": json.loads(self.failure.read_text())}
        return {"name": name, "peak_memory_gib": peak.device_bytes / GIB}
