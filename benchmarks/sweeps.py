"""Published runs that come as fields and not as a command line: the sweeps, some of other trainers.

They have no `args` for the product's reader, and need not be legal in Megatron. No accuracy figure comes from
them. A setting that is null takes Megatron's default.
"""

import math
import re
from typing import Any

from published import Inputs, Run, run_inputs

from autotune.errors import InputError
from autotune.job.gpus import DEFAULT_GPU, Gpu, load_gpu, match_gpu
from autotune.job.job import Job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import KNOBS, Config
from autotune.models.model import STORED_KEYS, Model
from autotune.schema import normal_key

GIB_PER_MARKETED_GB = 0.989  # an 80 GB card shows 79.1 GiB


def any_run_inputs(run: Run) -> Inputs:
    if run.get("args"):
        return run_inputs(run)
    settings, extra = _known(run.get("config")), _known(run.get("extra"))
    flags = _known(extra.get("flags"))
    config = _config(settings, extra)
    job = _job(run, config, extra, flags)
    # A trainer that is not built on Megatron is taken for plain PyTorch, unless it says otherwise.
    megatron = bool(re.search(r"(?<!not )megatron|nemo", str(run.get("framework") or "megatron").lower()))
    attention = str(settings.get("attention", "auto")).lower()
    config = config.but(
        attention_backend="flash"
        if "flash" in attention
        else attention
        if attention in ("auto", "fused")
        else "unfused",
        create_attention_mask_in_dataloader=megatron and not job.model.masked_lm,
    )
    return Inputs(job, config, Software() if megatron or config.transformer_impl else plain_torch("cuda"))


def unread_settings(run: Run) -> str:
    """The run's settings that are not knobs, as they were published."""
    return str(
        sorted((key, str(value)) for key, value in _known(run.get("config")).items() if key not in KNOBS)
    )


def _known(mapping: dict[str, Any] | None) -> dict[str, Any]:
    return {normal_key(key): value for key, value in (mapping or {}).items() if value is not None}


def _config(settings: dict[str, Any], extra: dict[str, Any]) -> Config:
    values = {"use_distributed_optimizer": False, "grad_reduce_in_fp32": settings.get("precision") != "fp16"}
    for name, value in ({"recompute_modules": extra.get("recompute_modules")} | settings).items():
        try:
            values[name] = KNOBS[name].parse(value)
        except (KeyError, InputError):
            continue
    granularity = values.get("recompute_granularity")
    method, layers = values.pop("recompute_method", None), values.pop("recompute_num_layers", None)
    if granularity == "full" and settings.get("recompute_num_layers") == 0:
        values["recompute_granularity"] = None
    elif granularity == "full":
        values |= {"recompute_method": method or "uniform", "recompute_num_layers": layers or 1}
    if granularity != "selective":
        values["recompute_modules"] = None
    return Config(**values)


def _job(run: Run, config: Config, extra: dict[str, Any], flags: dict[str, Any]) -> Job:
    gpu = _gpu(str(run.get("gpu") or ""), run.get("gpu_memory_gib"))
    replica = config.tensor_model_parallel_size * config.pipeline_model_parallel_size
    replica *= config.context_parallel_size
    gpus = run.get("num_gpus") or replica * 8
    seq_length = run.get("seq_length") or 2048
    fills_pipeline = config.micro_batch_size * max(gpus // replica, 1) * config.pipeline_model_parallel_size
    return Job(
        model=_model(_known(run.get("model")), seq_length, config, extra, flags),
        gpus=gpus,
        gpu=gpu,
        gpu_type=gpu.name,
        gpus_per_node=math.gcd(gpus, run.get("gpus_per_node") or gpu.gpus_per_node),
        seq_length=seq_length,
        global_batch_size=run.get("global_batch_size") or 2 * fills_pipeline,
        precision="fp16" if _known(run.get("config")).get("precision") == "fp16" else "bf16",
    )


def _gpu(name: str, marketed_gb: float | None) -> Gpu:
    """A type that is not shipped runs as the default one, with its own memory where that is given."""
    if marketed_gb:
        memory = marketed_gb * GIB_PER_MARKETED_GB
        return match_gpu(name, memory) or load_gpu(DEFAULT_GPU).but(memory_gib=memory)
    for word in (name, *re.split(r"[\s_-]+", name)):
        try:
            return load_gpu(word)
        except InputError:
            continue
    return load_gpu(DEFAULT_GPU)


def _model(shape: dict[str, Any], seq_length: int, config: Config, extra: dict, flags: dict) -> Model:
    family = shape.get("family")
    dropout = shape.get("dropout", 0.1)
    positions = shape.get("position_embedding_type", "learned_absolute")
    values = {name: value for name, value in (flags | shape).items() if name in STORED_KEYS}
    values |= {
        "name": str(family),
        "family": family if family in ("esm2", "bert", "llama") else "gpt",
        "vocab_size": shape.get("vocab_size", 50257),
        "normalization": "RMSNorm" if "rms" in shape.get("normalization", "").lower() else "LayerNorm",
        "position_embedding_type": positions if positions == "learned_absolute" else "rope",
        "max_position_embeddings": max(int(flags.get("max_position_embeddings", 0)), seq_length),
        "share_embeddings_and_output_weights": shape.get("tied_embeddings", True),
        "num_tokentypes": 2 if family == "bert" else 0,
        "hidden_dropout": dropout,
        "attention_dropout": extra.get("attention_dropout", dropout),
    }
    values.setdefault("kv_channels", shape["hidden_size"] // shape["num_attention_heads"])
    if padded := extra.get("padded_vocab_size"):
        values |= {"vocab_size": padded, "make_vocab_size_divisible_by": 1}
    return Model.parse(values)
