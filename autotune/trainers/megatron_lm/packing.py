"""Spells packed rows for Megatron-LM's own scripts."""

from collections.abc import Sequence

from autotune.job.job import Job
from autotune.trainers.arguments import Words

SFT, MASKING = "--sft", "--dataloader-inter-document-masking"
MASKING_NOTE = (
    f"{MASKING} keeps a row's documents from attending to each other, and needs Megatron-LM 0.19 or later. "
    f"To fine-tune on conversations, put {SFT} in its place. That reads a JSONL file in which each line "
    "already holds one row's conversations."
)


def refusal(job: Job) -> str | None:
    if job.lora:
        return "it has no LoRA."
    return "it cannot pack BERT's rows." if job.packed and job.model.family == "bert" else None


def packing_flags(job: Job, user_arguments: Sequence[str] = ()) -> list[Words]:
    """Returns the flags that a packed job adds. ESM-2's goes on its launch line, like --token-dropout."""
    is_packed_already = SFT in user_arguments or MASKING in user_arguments
    return [(MASKING,)] if job.packed and not job.model.masked_lm and not is_packed_already else []
