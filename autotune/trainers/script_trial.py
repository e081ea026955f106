"""Lists what a trial changes in any user's script: the run's length, its schedule, and where it writes."""

import math
from pathlib import Path
from typing import Any

from autotune.knobs.checkpoints import CheckpointFormat
from autotune.records.protocol import TrialRequest
from autotune.trainers.values.job import INITIAL_LOSS_SCALE, learning_rate

NEVER = 10**9  # as an interval
# One length for most trials, so that they share the data set's indices. The probe ends each sooner.
TRAIN_ITERS = 20
# Trials unset the first list and turn off the second. A trainer skips the names that it does not have.
_UNSET = (
    *("save", "load", "pretrained_checkpoint", "save_retain_interval", "ckpt_step", "ckpt_convert_format"),
    *("non_persistent_save_interval", "non_persistent_ckpt_type", "ckpt_pg_tensors_cache_path"),
    *("save_params_interval", "save_activations_interval", "save_tokens_per_expert_interval"),
    *("save_wgrads_interval", "save_dgrads_interval", "logits_save_dir", "moe_routing_trace_path"),
    *("tensorboard_dir", "wandb_project", "wandb_save_dir", "result_rejected_tracker_filename"),
    *("dump_param_to_param_group_map", "flight_recorder_dump_path", "triton_autotune_record_path"),
    *("exit_interval", "exit_duration_in_mins", "eval_global_batch_size", "eval_micro_batch_size"),
    *("train_samples", "rampup_batch_size", "step_batch_size_schedule", "phase_transition_iterations"),
    *("lr_decay_iters", "lr_decay_samples", "lr_warmup_fraction"),
    *("lr_wsd_decay_iters", "lr_wsd_decay_samples", "step_lr_rescale_schedule", "num_epochs", "max_steps"),
    *("save_config_filepath", "mlflow_experiment", "comet_project", "dataloader_save", "dataloader_load"),
    *("decoupled_lr", "decoupled_min_lr"),
)
_OFF = (
    *("async_save", "use_persistent_ckpt_worker", "finetune", "exit_on_missing_checkpoint"),
    *("moe_use_upcycling", "use_nsys_profiler", "also_save_hf_checkpoint"),
    *("no_save_optim", "no_load_optim", "load_main_params_from_ckpt", "log_progress", "log_straggler"),
    *("enable_one_logger", "otel_enabled", "profile", "use_pytorch_profiler", "record_memory_history"),
    *("run_workload_inspector_server", "exit_signal_handler", "adlr_autoresume", "enable_ft_package"),
    *("inprocess_restart", "train_full_dataset", "full_validation", "multiple_validation_sets"),
    # These expect the data's indices to exist, and a study has a cache of its own.
    *("dataloader_fast_cache_load", "dataloader_defer_npy_index_mmap"),
    *("fast_cache_load", "defer_npy_index_mmap"),
)
# A loss must move from the first step, so that a config which trains wrongly shows it.
_CONSTANT_RATE = {"lr_decay_style": "constant", "lr_warmup_iters": 0, "lr_warmup_samples": 0, "min_lr": 0.0}
# Megatron-LM turns these kernels on by default, and they need a GPU.
_WITHOUT_KERNELS = {
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "apply_rope_fusion": False,
    "no_persist_layer_norm": True,
    "transformer_impl": "local",
}
_ON_META = {"num_workers": 0, "use_gloo_process_groups": False, "enable_gloo_process_groups": False}


def script_settings(request: TrialRequest, data_cache: Path | None) -> dict[str, Any]:
    """Returns the settings that every trainer's module in `trials/script/` applies."""
    job, model = request.job, request.job.model
    assert request.script
    shape = model.to_megatron()
    steps = len(request.warmup_steps) + len(request.timed_steps)
    values: dict[str, Any] = dict.fromkeys(_UNSET) | dict.fromkeys(_OFF, False) | _CONSTANT_RATE
    values |= {
        "train_iters": max(TRAIN_ITERS, steps + 5),
        "cuda_graph_warmup_steps": 1,  # so that graphs are recorded before any step is timed
        "eval_iters": 0,
        "eval_interval": NEVER,
        "save_interval": NEVER,
        "iterations_to_skip": [],
        "config_logger_dir": "",
        **dict.fromkeys(("data_cache_path", "path_to_cache"), data_cache and str(data_cache)),
        **dict.fromkeys(("save_optim", "load_optim"), True),
        "lr": learning_rate(job),
        "initial_loss_scale": INITIAL_LOSS_SCALE,
    }
    values |= request.shape
    if request.checkpoint_format:
        values |= _format_values(request.checkpoint_format)
    if "num_layers" in request.shape:
        values["encoder_num_layers"] = None  # Megatron-LM's other name for it
    if "num_moe_experts" in request.shape:
        values["num_experts"] = request.shape["num_moe_experts"]
    if request.same_weights:
        values |= {name: shape[name] for name in ("hidden_dropout", "attention_dropout")}
    if not request.software.transformer_engine and (request.meta or request.software.device == "cpu"):
        values |= _WITHOUT_KERNELS
    if request.software.standin_kernels and model.mla:
        values["apply_rope_fusion"] = False
    if request.meta:
        values |= _ON_META
    return {
        "values": values,
        "same_weights": request.same_weights,
        # With the layout held, the script's own initialisation is the same in every trial.
        # A checkpoint brings its own weights, and must have the padding that production would give it.
        "seed_weights": request.same_weights and not (request.script.unmodelled or request.checkpoint_format),
        # The vocabulary's padding changes the loss, so every layout pads as the widest tensor group would.
        "padded_vocab_size": model.padded_vocab_size(math.gcd(job.gpus, shape["num_attention_heads"])),
    }


def _format_values(format: CheckpointFormat) -> dict[str, Any]:
    """The user's checkpoint may have another format than their script would save next."""
    if format == "unknown":
        return {}
    name, _, kind = format.partition(" ")
    return {
        "ckpt_format": name,
        "dist_ckpt_optim_fully_reshardable": kind == "reshardable",
        "no_load_optim": kind == "weights",
        "load_optim": kind != "weights",
    }
