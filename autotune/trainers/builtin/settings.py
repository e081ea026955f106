"""A job and a config as the fields of Megatron-Core's config classes, for the built-in trainer.

Whatever is not a knob follows Megatron-LM's command-line defaults.
"""

from collections.abc import Sequence
from typing import Any

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.kernels import kernels_of
from autotune.knobs.pipeline import GROUP_SIZE
from autotune.models.model import Model
from autotune.trainers.arguments import Arguments
from autotune.trainers.megatron_lm.knob_flags import UPDATE_FLAGS
from autotune.trainers.megatron_lm.listed_values import read_settings
from autotune.trainers.megatron_lm.other_flags import NOT_IN_TRIALS

# Megatron starts at 2^32 and skips updates until the scale fits, which would take a whole trial.
INITIAL_LOSS_SCALE = 2**10


def builtin_settings(job: Job, config: Config, software: Software) -> dict[str, Any]:
    """Plain data. Ranks read `model` and `kernels` by the names that their classes have here."""
    model, values = job.model, megatron_values(job, config, software)

    def knobs(holder: str) -> dict[str, Any]:
        return {name: value for name, value in values.items() if holder in KNOBS[name].holders}

    kernels = kernels_of(config, job, software)
    ddp: dict[str, Any] = {
        "check_for_nan_in_grad": job.dtype != "fp16",  # under fp16 a NaN is the loss scaler's signal
        "align_param_gather": config.virtual_pipeline_model_parallel_size is not None,
        "reuse_grad_buf_for_mxfp8_param_ag": _reuses_gradient_buffer(job, config),
    }
    if config.use_megatron_fsdp:
        ddp |= {
            "megatron_fsdp_main_grads_dtype": "fp32" if config.grad_reduce_in_fp32 else job.dtype,
            "megatron_fsdp_use_decoupled_grad": config.use_precision_aware_optimizer,
        }
    variants = {
        name: value
        for part in (model.moe, model.mla)
        if part
        for name, value in part.model_dump(mode="json").items()
    }
    derived = {
        **_details(model),
        "masked_lm": model.masked_lm,
        "learned_positions": model.learned_positions,
        "padded_vocab_size": model.padded_vocab_size(config.tensor_model_parallel_size),
    }
    return {
        "model": model.model_dump(mode="json", exclude={"details"}) | variants | derived,
        "kernels": {"transformer_engine": kernels.transformer_engine, "attention": kernels.attention},
        "knobs_in_use": [name for name in config.changes() if KNOBS[name].holders],
        "transformer": knobs("transformer") | _transformer(job, config, software),
        "ddp": knobs("ddp") | ddp,
        "optimizer": knobs("optimizer") | _optimizer(job, config),
    }


def users_optimizer(user_arguments: Sequence[str]) -> dict[str, float]:
    """What a user's arguments say of the update itself, where trials have values of their own."""
    values = {flag[2:].replace("-", "_"): Arguments(user_arguments).number(flag) for flag in UPDATE_FLAGS}
    return {name: float(value) for name, value in values.items() if value is not None}


def add_users_settings(
    settings: dict[str, Any], user_arguments: Sequence[str], *, as_in_trials: bool = False
) -> None:
    """Adds the fields of the transformer's config that the user's flags set, and that `Model` lacks."""
    own = read_settings(Arguments(user_arguments), NOT_IN_TRIALS if as_in_trials else ())
    settings["transformer"] |= own
    settings["model_fields_in_use"] = list(own)


def _details(model: Model) -> dict[str, Any]:
    details = model.details.model_dump(exclude={"unexpressed", "recipe", "first_read", "recorded"})
    if not model.mla:
        return details
    # The config of latent attention has YaRN's settings as fields, without the prefix.
    shared = ("original_max_position_embeddings", "beta_fast", "beta_slow")
    return details | {name: details[f"yarn_{name}"] for name in shared}


def megatron_values(job: Job, config: Config, software: Software) -> dict[str, Any]:
    """Each knob as Megatron-Core's config classes hold it."""
    kernels, softmax_fusion = kernels_of(config, job, software), config.masked_softmax_fusion
    return config.to_dict() | {
        "transformer_impl": "transformer_engine" if kernels.transformer_engine else "local",
        "gradient_accumulation_fusion": kernels.accumulation_fusion,
        # Megatron-LM turns it off under YaRN.
        "apply_rope_fusion": kernels.rope_fusion and job.model.position_embedding_type == "rope",
        "bias_dropout_fusion": kernels.bias_dropout_fusion,
        "masked_softmax_fusion": kernels.fused if softmax_fusion is None else softmax_fusion,
        "attention_softmax_in_fp32": config.attention_softmax_in_fp32 or config.apply_query_key_layer_scaling,
        "overlap_p2p_comm": _overlaps_sends(config),
        "expert_tensor_parallel_size": config.expert_tensor_parallel_size
        or config.tensor_model_parallel_size,
        "data_parallel_sharding_strategy": config.data_parallel_sharding_strategy
        if config.use_megatron_fsdp
        else "no_shard",
        "offload_modules": list(config.offload_modules or ()),
        "cuda_graph_modules": list(config.cuda_graph_modules or ()),
        GROUP_SIZE: config.microbatch_group_size_per_vp_stage or config.pipeline_model_parallel_size,
    }


def learning_rate(model: Model) -> float:
    """Moves the loss from the first step, and needs no warm-up.

    Adam's first updates move every weight by the whole rate, and their effects add up over width and depth.
    They add up most under masking, where every predicted place has the same input.
    A large model needs more than that rule gives, or its updates round away in the bf16 weights: the share
    of weights that do change falls with the rate, so the effect goes with its square.
    """
    size = model.hidden_size * model.num_layers
    return min(1e-3, max((0.1 if model.masked_lm else 0.25) / size, (1e-6 / size) ** 0.5))


def _overlaps_sends(config: Config) -> bool:
    return config.overlap_p2p_comm and config.virtual_pipeline_model_parallel_size is not None


def _precision(job: Job) -> dict[str, Any]:
    return {job.dtype: True, "params_dtype": job.dtype}


def _quantization(job: Job, config: Config) -> dict[str, Any]:
    if job.recipe == "nvfp4":
        return {"fp4": "e2m1", "fp4_recipe": job.recipe, "fp4_param": config.fp4_param_gather}
    if job.recipe:
        return {"fp8": job.fp8_format, "fp8_recipe": job.recipe, "fp8_param": config.fp8_param_gather}
    return {}


def _reuses_gradient_buffer(job: Job, config: Config) -> bool:
    return job.recipe == "mxfp8" and config.fp8_param_gather and not config.use_megatron_fsdp


def _transformer(job: Job, config: Config, software: Software) -> dict[str, Any]:
    model, fused = job.model, software.transformer_engine
    activation = model.gate_activation if model.gated_linear_unit else "gelu"
    fusable = (model.gated_linear_unit or model.add_bias_linear) and not model.squared_relu
    if model.moe and activation == "gelu":  # no kernel folds the router's probabilities into it
        fusable = False
    return {
        **_precision(job),
        **_quantization(job, config),
        "multi_latent_attention": model.mla is not None,
        "mtp_num_layers": model.mtp_num_layers or None,
        "window_size": model.window_size and [model.window_size, 0],
        "use_te_rng_tracker": config.cuda_graph_impl != "none",
        "activation_func": "squared_relu" if model.squared_relu else activation,
        "pipeline_dtype": _precision(job)["params_dtype"],
        "cpu_offloading": config.cpu_offloading_num_layers > 0,
        "cpu_offloading_weights": False,  # the default before megatron-core 0.15 was True
        "deallocate_pipeline_outputs": True,
        "batch_p2p_comm": not _overlaps_sends(config),
        "bias_activation_fusion": fused and fusable,
        "persist_layer_norm": fused,
    }


def _optimizer(job: Job, config: Config) -> dict[str, Any]:
    settings = {"optimizer": job.optimizer, "lr": learning_rate(job.model), "min_lr": 0.0, **_precision(job)}
    if job.precision == "fp16":
        settings["initial_loss_scale"] = INITIAL_LOSS_SCALE
    if job.recipe and job.recipe != "nvfp4":
        settings["fp8_recipe"] = job.recipe
        settings["reuse_grad_buf_for_mxfp8_param_ag"] = _reuses_gradient_buffer(job, config)
    if job.optimizer != "muon":
        return settings
    # As Megatron-LM rewrites `--optimizer muon --use-distributed-optimizer`: whole matrices go to each rank.
    return settings | {
        "use_distributed_optimizer": False,
        "use_layer_wise_distributed_optimizer": config.use_distributed_optimizer,
        "muon_tp_mode": "layer_sharded",
        "muon_split_qkv": False,
        "muon_momentum": 0.9,
    }
