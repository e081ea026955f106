"""Describes what the driver asks of the ranks, as plain data. `autotune.trainers.rank_plan` writes it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import PLAN_FILE


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    """Steps run in this order: warm-up, timed, then any that memory and the profile need."""

    device: str  # cuda, cpu or meta
    ranks: int
    meta_rank: int  # the rank that the one process on meta tensors stands for
    compute_capability: float = 9.0  # of the GPU that it stands for
    transformer_engine: bool
    fused_attention: bool
    env: dict[str, str]
    seed: int

    knobs: dict[str, Any]
    # The knobs to read back: each one's value as Megatron holds it, and the config objects that hold it.
    expected: dict[str, Any]
    holders: dict[str, list[str]]
    seq_length: int
    micro_batches: int  # in a step of the whole global batch

    warmup_steps: list[int]
    timed_steps: list[int]
    give_up_above_s: float | None
    measure_memory: bool
    profile: bool
    rehearse: bool
    why_no_checkpoint: str | None
    save_after: int | None = None  # the step after which a script saves a checkpoint for another trial
    load_from: str | None = None  # the folder of such a checkpoint
    stay: bool  # for another trial
    parameters: int  # those that a checkpoint holds, which under LoRA are only the adapters

    trainer: dict[str, Any]  # what only this trainer's own code reads

    @classmethod
    def read(cls, folder: Path) -> "RankPlan":
        return cls(**json.loads((folder / PLAN_FILE).read_text()))
