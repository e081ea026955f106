"""A job and a config as the fields of Megatron-Core's config classes, for the built-in trainer.

Whatever is not a knob follows Megatron-LM's command-line defaults.
"""

from collections.abc import Sequence
from typing import Any

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.kernels import kernels_of
from autotune.trainers.values import Values
from autotune.trainers.values.flags import key_of, parse
from autotune.trainers.values.hybrid import pattern_values
from autotune.trainers.values.job import INITIAL_LOSS_SCALE, learning_rate, optimizer_values, precision_values
from autotune.trainers.values.knobs import megatron_values
from autotune.trainers.values.listed import changed_settings
from autotune.trainers.values.others import UNPRICED
from autotune.trainers.values.settings import CARRIED, UPDATE_NUMBERS


def builtin_settings(job: Job, config: Config, software: Software) -> dict[str, Any]:
    """Returns plain data for the ranks. Each of Megatron's config classes takes the fields that it has."""
    model, values = job.model, megatron_values(job, config, software)
    shared = precision_values(job.precision_name) | {"params_dtype": job.dtype}
    if config.use_megatron_fsdp:
        shared["megatron_fsdp_main_grads_dtype"] = job.dtype
    for knob in KNOBS.values():
        shared |= knob.implies(config, job.precision_name)

    def fields(holder: str) -> Values:
        return shared | {name: value for name, value in values.items() if holder in KNOBS[name].holders}

    kernels = kernels_of(config, job, software)
    derived: Values = {
        "masked_lm": model.masked_lm,
        "learned_positions": model.learned_positions,
        "padded_vocab_size": model.padded_vocab_size(config.tensor_model_parallel_size),
        "token_dropout": model.details.token_dropout,
    }
    if model.hybrid:  # Its pattern holds the split.
        derived |= pattern_values(model, config) | {"is_hybrid_model": True}
        values["pipeline_model_parallel_layout"] = None
    return {
        "model": _with_lists(model.to_megatron()) | derived,
        "kernels": {"transformer_engine": kernels.transformer_engine, "attention": kernels.attention},
        "packed_lengths": list(job.document_lengths) if job.packed else None,
        "lora": job.lora and job.lora.model_dump(mode="json"),
        "knobs_in_use": [name for name in config.changes() if KNOBS[name].holders],
        "transformer": fields("transformer") | _transformer(job, config, software),
        "ddp": fields("ddp") | _ddp(job, config),
        "optimizer": fields("optimizer") | _optimizer(job, config),
    }


def users_optimizer(user_arguments: Sequence[str]) -> dict[str, float]:
    """Returns the user's learning rate, betas and the like, where trials have values of their own."""
    given = parse(user_arguments, needed=UPDATE_NUMBERS)
    return {key: float(given[key]) for key in UPDATE_NUMBERS if key in given}


def add_users_settings(
    settings: dict[str, Any], user_arguments: Sequence[str], *, as_in_trials: bool = False
) -> None:
    """Adds the fields of the transformer's config that the user's flags set, and that `Model` lacks."""
    skipped = set(map(key_of, UNPRICED)) if as_in_trials else ()
    given = parse(user_arguments, needed=CARRIED)
    own = {key: value for key, value in changed_settings(given).items() if key not in skipped}
    settings["transformer"] |= _with_lists(own)
    settings["model_fields_in_use"] = list(own)


def _with_lists(values: Values) -> Values:
    """Megatron recognises a pattern of layers only as a list."""
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def _transformer(job: Job, config: Config, software: Software) -> Values:
    model, fused = job.model, software.transformer_engine
    activation = model.to_megatron()["activation_func"]
    fusable = (model.gated_linear_unit or model.add_bias_linear) and activation != "squared_relu"
    if model.moe and activation == "gelu":  # no kernel folds the router's probabilities into it
        fusable = False
    return {
        "pipeline_dtype": job.dtype,
        "deallocate_pipeline_outputs": True,
        "batch_p2p_comm": not config.overlaps_sends,
        "bias_activation_fusion": fused and fusable,
        "persist_layer_norm": fused,
    }


def _ddp(job: Job, config: Config) -> Values:
    return {
        "check_for_nan_in_grad": job.dtype != "fp16",  # under fp16 a NaN is the loss scaler's signal
        "align_param_gather": config.virtual_pipeline_model_parallel_size is not None,
        "megatron_fsdp_use_decoupled_grad": config.use_megatron_fsdp and config.use_precision_aware_optimizer,
    }


def _optimizer(job: Job, config: Config) -> Values:
    settings = optimizer_values(job.optimizer) | {"lr": learning_rate(job), "min_lr": 0.0}
    if job.precision == "fp16":
        settings["initial_loss_scale"] = INITIAL_LOSS_SCALE
    if job.optimizer != "muon":
        return settings
    # Megatron-LM rewrites `--optimizer muon --use-distributed-optimizer` so: each rank gets whole matrices.
    return settings | {
        "use_distributed_optimizer": False,
        "use_layer_wise_distributed_optimizer": config.use_distributed_optimizer,
        "muon_momentum": 0.9,
    }
