"""Spells a job's LoRA and packed rows as overrides for one of Bridge's fine-tuning recipes."""

import math
from collections.abc import Iterator
from typing import Any

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.knobs.config import Config

_LORA = "megatron.bridge.peft.lora.LoRA"
_PACKING = "megatron.bridge.data.packing.PackedSequenceSpecs"


def with_fine_tuning(keys: dict[str, Any], job: Job, config: Config) -> dict[str, Any]:
    keys = dict(keys)
    if fields := _lora_fields(job):
        keys |= {f"peft.{name}": value for name, value in {"_target_": _LORA, **fields}.items()}
    if not job.fine_tunes:
        return keys
    keys.pop("dataset.create_attention_mask", None)  # Only the pretraining data sets have it.
    keys["dataset.enable_offline_packing"] = job.packed
    keys |= _packing(job, config) if job.packed else {"dataset.offline_packing_specs": None}
    if job.packed or _needs_whole_rows(config):
        keys["dataset.dataset_kwargs.pad_to_max_length"] = True
    if config.context_parallel_size > 1:
        keys["model.calculate_per_token_loss"] = True
    return keys


def lora_lines(job: Job) -> list[str]:
    """Returns the header's lines for LoRA. Bridge's merge puts back any `peft` that the recipe had."""
    if not (fields := _lora_fields(job)):
        return []
    return [
        "The merge leaves a recipe's own LoRA as it is, so then set:",
        *(f"  config.peft.{name} = {value!r}" for name, value in fields.items()),
        "The recipe's alpha and dropout stay. Dropout needs memory that is not predicted.",
    ]


def fine_tuning_warnings(job: Job, config: Config) -> Iterator[str]:
    if job.fine_tunes and config.context_parallel_size > 1 and not config.calculate_per_token_loss:
        yield (
            "calculate_per_token_loss is turned on, since Bridge needs it to fine-tune with context "
            "parallelism. Every token of a step then has the same weight in the loss."
        )
    if job.packed and job.model.masked_lm:
        yield "Bridge packs only a language model's rows, so your recipe's own loader has to pack these."


def _lora_fields(job: Job) -> dict[str, Any]:
    if job.lora is None:
        return {}
    of_experts = {"share_expert_adapters": job.lora.share_expert_adapters} if job.model.moe else {}
    return {"dim": job.lora.rank, "target_modules": list(job.lora.targets), **of_experts}


def _packing(job: Job, config: Config) -> dict[str, Any]:
    if config.micro_batch_size > 1:
        raise InputError(
            "Megatron-Bridge needs micro_batch_size=1 with packed rows. Make the rows longer instead."
        )
    cp, tp = config.context_parallel_size, config.tensor_model_parallel_size
    specs = {
        "_target_": _PACKING,
        "packed_sequence_size": job.seq_length,
        # Context parallelism gives each rank two pieces of every document.
        "pad_seq_to_mult": math.lcm(2 * cp, cp * tp if config.sequence_parallel else 1) if cp > 1 else 1,
        "pad_cu_seqlens": config.cuda_graph_impl != "none",
    }
    keys = {f"dataset.offline_packing_specs.{name}": value for name, value in specs.items()}
    return keys | {"dataset.enable_in_batch_packing": False}


def _needs_whole_rows(config: Config) -> bool:
    """Bridge pads only to a batch's longest sample, unless told otherwise. These settings need one shape."""
    sizes = (
        config.pipeline_model_parallel_size,
        config.expert_model_parallel_size,
        config.context_parallel_size,
    )
    return max(sizes) > 1 or config.tp_comm_overlap or config.cuda_graph_impl != "none"
