"""Spells a job's LoRA and packed rows as overrides for one of Bridge's fine-tuning recipes."""

import math
from collections.abc import Iterator
from typing import Any

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.trainers.bridge.read_fine_tuning import FineTuning
from autotune.trainers.bridge.recipe import own_fine_tuning

_LORA = "megatron.bridge.peft.lora.LoRA"
_PACKING = "megatron.bridge.data.packing.PackedSequenceSpecs"


def with_fine_tuning(keys: dict[str, Any], job: Job, config: Config, old: Config | None) -> dict[str, Any]:
    """`old` is the config of the user's own run, if the study began from one."""
    keys, own = dict(keys), own_fine_tuning(job)
    if fields := lora_fields(job):
        keys |= {f"peft.{name}": value for name, value in {"_target_": _LORA, **fields}.items()}
    if not (job.fine_tunes or own):
        return keys
    keys.pop("dataset.create_attention_mask", None)  # Only the pretraining data sets have it.
    if own and job.packed == (own.packing == "offline"):
        keys |= _changes_to_loader(own, job, config, old)
    else:
        keys["dataset.enable_offline_packing"] = job.packed
        keys |= _packing(job, config) if job.packed else {"dataset.offline_packing_specs": None}
        if job.packed or _needs_whole_rows(config):
            keys["dataset.dataset_kwargs.pad_to_max_length"] = True
    if config.context_parallel_size > 1:
        keys["model.calculate_per_token_loss"] = True
    return keys


def lora_lines(job: Job) -> list[str]:
    """Returns the header's lines for LoRA. Bridge's merge puts back any `peft` that the recipe had."""
    if not (fields := lora_fields(job)):
        return []
    return [
        "The merge leaves a recipe's own LoRA as it is, so then set:",
        *(f"  config.peft.{name} = {value!r}" for name, value in fields.items()),
        "The recipe's alpha and dropout stay. Dropout needs memory that is not predicted.",
    ]


def fine_tuning_warnings(job: Job, config: Config, old: Config | None) -> Iterator[str]:
    if (own := own_fine_tuning(job)) and not job.packed and _starts_padding(own, config, old):
        yield (
            "pad_to_max_length is turned on, since this layout needs rows of one length. If most of your "
            "samples are short, that makes your run slower. Packing avoids it."
        )
    if job.fine_tunes and config.context_parallel_size > 1 and not config.calculate_per_token_loss:
        yield (
            "calculate_per_token_loss is turned on, since Bridge needs it to fine-tune with context "
            "parallelism. Every token of a step then has the same weight in the loss."
        )
    if job.packed and job.model.masked_lm:
        yield "Bridge packs only a language model's rows, so your recipe's own loader has to pack these."


def _changes_to_loader(own: FineTuning, job: Job, config: Config, old: Config | None) -> dict[str, Any]:
    """Any other change would have Bridge pack the data again, or would lose the recipe's own settings."""
    keys: dict[str, Any] = {}
    if job.packed:
        _require_one_row(config)
        multiple = math.lcm(own.pad_seq_to_mult, _document_multiple(config))
        specs = {"packed_sequence_size": job.seq_length} if job.seq_length != own.row_length else {}
        specs |= {"pad_seq_to_mult": multiple} if multiple != own.pad_seq_to_mult else {}
        keys = {f"dataset.offline_packing_specs.{name}": value for name, value in specs.items()}
    if _starts_padding(own, config, old):
        keys[f"dataset.{'dataset_kwargs.' * own.has_dataset_kwargs}pad_to_max_length"] = True
    return keys


def _starts_padding(own: FineTuning, config: Config, old: Config | None) -> bool:
    if own.is_padded or own.packing in ("in_batch", "other"):
        return False
    return _needs_whole_rows(config) and not (old and _needs_whole_rows(old))


def lora_fields(job: Job) -> dict[str, Any]:
    """Returns the settings of the job's LoRA, unless the user's recipe has that already."""
    own = own_fine_tuning(job)
    if job.lora is None or (own and own.lora and own.lora.on(job.model) == job.lora):
        return {}
    of_experts = {"share_expert_adapters": job.lora.share_expert_adapters} if job.model.moe else {}
    return {"dim": job.lora.rank, "target_modules": list(job.lora.targets), **of_experts}


def _require_one_row(config: Config) -> None:
    if config.micro_batch_size > 1:
        raise InputError(
            "Megatron-Bridge needs micro_batch_size=1 with packed rows. Make the rows longer instead."
        )


def _document_multiple(config: Config) -> int:
    """Context parallelism gives each rank two pieces of every document."""
    cp, tp = config.context_parallel_size, config.tensor_model_parallel_size
    return math.lcm(2 * cp, cp * tp if config.sequence_parallel else 1) if cp > 1 else 1


def _packing(job: Job, config: Config) -> dict[str, Any]:
    _require_one_row(config)
    specs = {
        "_target_": _PACKING,
        "packed_sequence_size": job.seq_length,
        "pad_seq_to_mult": _document_multiple(config),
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
