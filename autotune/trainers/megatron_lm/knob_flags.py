"""A config as Megatron-LM flags, in both directions."""

from dataclasses import fields
from typing import Any

from autotune.errors import InputError
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.experts import ExpertKnobs
from autotune.knobs.knob import Knob
from autotune.knobs.pipeline import EMBEDDING, FIRST, LAST, LAYOUT, LOSS
from autotune.models.model import Model
from autotune.models.quantization import usual_fp8_format
from autotune.trainers.arguments import Arguments
from autotune.trainers.draft import Words
from autotune.trainers.spelling import Option, Switch

NO_MASK = "--no-create-attention-mask-in-dataloader"
MUON_FLAGS: list[Words] = [("--muon-tp-mode", "layer_sharded"), ("--muon-no-split-qkv",)]
PRECISION_FLAGS = (
    "--bf16",
    "--fp16",
    "--fp8-format",
    "--fp8-recipe",
    "--fp8-hybrid",
    "--fp8-e4m3",
    "--fp4-format",
    "--fp4-recipe",
)
# Numbers of `OptimizerConfig` that shape the update and not its cost.
UPDATE_FLAGS = (
    *("--lr", "--min-lr", "--weight-decay", "--adam-beta1", "--adam-beta2", "--adam-eps", "--clip-grad"),
    *("--muon-momentum", "--loss-scale", "--initial-loss-scale"),
)
# What goes with --use-megatron-fsdp, and fails without it.
FSDP_FLAGS: list[Words] = [("--ckpt-format", "fsdp_dtensor"), ("--init-model-with-meta-device",)]
_FSDP_GRADIENTS, _REUSE_BUFFER = "--megatron-fsdp-main-grads-dtype", "--reuse-grad-buf-for-mxfp8-param-ag"
_VPP = "virtual_pipeline_model_parallel_size"
_EXPERT_KNOBS = [field.name for field in fields(ExpertKnobs)]


_EXCEPTIONS: dict[str, Option | Switch] = {
    "tensor_model_parallel_size": Option("--tensor-model-parallel-size", rivals=("--model-parallel-size",)),
    "micro_batch_size": Option("--micro-batch-size", rivals=("--batch-size",)),
    "virtual_pipeline_model_parallel_size": Option(
        "--num-virtual-stages-per-pipeline-rank", rivals=("--num-layers-per-virtual-pipeline-stage",)
    ),
    "num_layers_in_first_pipeline_stage": Option("--decoder-first-pipeline-num-layers"),
    "num_layers_in_last_pipeline_stage": Option("--decoder-last-pipeline-num-layers"),
    "microbatch_group_size_per_vp_stage": Option("--microbatch-group-size-per-virtual-pipeline-stage"),
    "overlap_p2p_comm": Switch(off="--no-overlap-p2p-communication"),
    "overlap_p2p_comm_warmup_flush": Switch(on="--overlap-p2p-communication-warmup-flush"),
    "recompute_granularity": Option(
        "--recompute-granularity",
        rivals=("--recompute-activations", "--checkpoint-activations", "--moe-layer-recompute"),
    ),
    "recompute_method": Option("--recompute-method", rivals=("--activations-checkpoint-method",)),
    "recompute_num_layers": Option(
        "--recompute-num-layers", rivals=("--activations-checkpoint-num-layers", "--checkpoint-num-layers")
    ),
    "create_attention_mask_in_dataloader": Switch(off=NO_MASK),
    "use_distributed_optimizer": Switch(on="--use-distributed-optimizer"),
    "grad_reduce_in_fp32": Switch(
        on="--accumulate-allreduce-grads-in-fp32",
        off="--grad-reduce-in-bf16",
        rivals=("--main-grads-dtype", _FSDP_GRADIENTS),
    ),
    "bucket_size": Option("--ddp-bucket-size", rivals=("--ddp-num-buckets",)),
    "average_in_collective": Switch(on="--ddp-average-in-collective"),
    "apply_rope_fusion": Switch(off="--no-rope-fusion"),
    "moe_token_dispatcher_type": Option("--moe-token-dispatcher-type", rivals=("--moe-enable-deepep",)),
    "moe_router_padding_for_quantization": Switch(
        on="--moe-router-padding-for-quantization", rivals=("--moe-router-padding-for-fp8",)
    ),
    "use_megatron_fsdp": Switch(on="--use-megatron-fsdp", rivals=("--use-custom-fsdp",)),
    "fp8_param_gather": Switch(on="--fp8-param-gather", rivals=(_REUSE_BUFFER,)),
    "cuda_graph_impl": Option("--cuda-graph-impl", rivals=("--enable-cuda-graph", "--external-cuda-graph")),
    "cuda_graph_modules": Option("--cuda-graph-modules", rivals=("--cuda-graph-scope",)),
}


def flag_of(knob: Knob) -> Option | Switch:
    """Megatron-LM makes a flag of a field's name, with `no-` in front of one that is on unasked."""
    if knob.name in _EXCEPTIONS:
        return _EXCEPTIONS[knob.name]
    name = knob.name.replace("_", "-")
    if knob.kind != "flag":
        return Option(f"--{name}")
    return Switch(on=f"--{name}") if knob.default is False else Switch(off=f"--no-{name}")


def knob_flags(config: Config, model: Model, optimizer: str, precision: str) -> dict[str, Words]:
    """Each knob's words, with any flags that must go with them. They are empty where leaving them out says
    it."""
    unasked = unasked_knobs(model, precision)
    flags = {name: flag_of(KNOBS[name]).words(value) for name, value in vars(config).items()}
    # Older releases lack some flags, so these are passed only where they change something.
    optional = [name for name, knob in KNOBS.items() if knob.held or knob.second_round]
    if optimizer != "muon":
        optional.append("muon_ns_batch_size")
    if precision == "fp16":
        optional.append("grad_reduce_in_fp32")
    if model.moe is None:
        optional += _EXPERT_KNOBS
    flags |= {name: () for name in optional if getattr(config, name) == getattr(unasked, name)}

    if config.pipeline_model_parallel_layout:  # Megatron-LM derives the size, and refuses to be told it too
        flags[_VPP] = ()
    if config.use_megatron_fsdp:
        # Releases differ in their default strategy, and in whose gradient type counts.
        flags["use_megatron_fsdp"] += tuple(word for flag in FSDP_FLAGS for word in flag)
        flags["data_parallel_sharding_strategy"] = (
            "--data-parallel-sharding-strategy",
            config.data_parallel_sharding_strategy,
        )
        flags["grad_reduce_in_fp32"] += (_FSDP_GRADIENTS, "fp32") if config.grad_reduce_in_fp32 else ()
    elif config.fp8_param_gather and precision == "mxfp8":
        flags["fp8_param_gather"] += (_REUSE_BUFFER,)
    if config.cuda_graph_impl == "full_iteration":
        flags["cuda_graph_impl"] += ("--no-check-for-nan-in-loss-and-grad",)
    return flags


def unasked_knobs(model: Model, precision: str) -> Config:
    return read_knobs(Arguments(word for flag in precision_flags(precision) for word in flag), model)


def precision_flags(precision: str) -> list[Words]:
    """For a precision as `--precision` takes it."""
    if precision in ("bf16", "fp16"):
        return [(f"--{precision}",)]
    if precision == "nvfp4":
        return [("--bf16",), ("--fp4-format", "e2m1"), ("--fp4-recipe", "nvfp4")]
    recipe = "tensorwise" if precision == "fp8" else precision.removeprefix("fp8-")
    return [("--bf16",), ("--fp8-format", usual_fp8_format(recipe)), ("--fp8-recipe", recipe)]


def precision_of(arguments: Arguments) -> str:
    """As `--precision` takes it."""
    in_fp8 = any(flag in arguments for flag in ("--fp8-format", "--fp8-hybrid", "--fp8-e4m3"))
    if "--fp4-format" in arguments:
        if in_fp8:
            raise InputError("Megatron refuses --fp4-format together with --fp8-format. Keep one.")
        return "nvfp4"
    if in_fp8:
        recipe = (arguments.text("--fp8-recipe") or "delayed").lower()
        return {"tensorwise": "fp8", "mxfp8": "mxfp8"}.get(recipe, f"fp8-{recipe}")
    return "fp16" if arguments.switch("--fp16") else "bf16"


def optimizer_of(arguments: Arguments) -> str:
    return (arguments.text("--optimizer") or "adam").lower().removeprefix("dist_")


def has_unbatched_muon(arguments: Arguments) -> bool:
    """Says whether the run uses Muon without the flags that batching its matrices needs."""
    is_batched = all(arguments.values(flag) == tuple(values) for flag, *values in MUON_FLAGS)
    return optimizer_of(arguments) == "muon" and not is_batched


def read_knobs(arguments: Arguments, model: Model) -> Config:
    """The config that Megatron would run: after its own overrides, and without what it ignores."""
    arguments = _with_one_cp_comm_type(arguments)
    values = {
        name: flag_of(knob).read(knob, arguments)
        for name, knob in KNOBS.items()
        if name != "cuda_graph_modules"
    }
    values |= (
        _graphs(arguments, values["cuda_graph_impl"])
        | _experts(arguments, values, model)
        | _state(arguments, values)
    )
    if not values["fine_grained_activation_offloading"]:
        values["offload_modules"] = None
    if values[LAYOUT] and "m" not in values[LAYOUT]:  # early layouts left it out, and it went with the loss
        values[LAYOUT] = values[LAYOUT].replace("L", "m" * model.mtp_num_layers + "L")
    if values["pipeline_model_parallel_size"] == 1:
        values |= {EMBEDDING: False, LOSS: False, FIRST: None, LAST: None, LAYOUT: None}
    stage_layers = (model.num_layers + values[EMBEDDING] + values[LOSS]) // values[
        "pipeline_model_parallel_size"
    ]
    if layers := arguments.count("--num-layers-per-virtual-pipeline-stage"):
        if stage_layers % layers:
            raise InputError(
                f"--num-layers-per-virtual-pipeline-stage {layers} does not divide the {stage_layers} layers "
                "of a pipeline stage."
            )
        values["virtual_pipeline_model_parallel_size"] = stage_layers // layers or None
    values |= _recompute(arguments, values, stage_layers)

    shards = values["tensor_model_parallel_size"] * values["pipeline_model_parallel_size"]
    if buckets := arguments.count("--ddp-num-buckets"):
        values["bucket_size"] = model.parameters // shards // buckets or None
    if not values["overlap_grad_reduce"]:
        values["bucket_size"] = None
    if values["tensor_model_parallel_size"] == 1:
        values["sequence_parallel"] = False
    if (arguments.text("--optimizer") or "").lower() == "dist_muon":
        values["use_distributed_optimizer"] = True
    if "--deepspeed" in arguments and arguments.number("--zero-stage") == 1:
        values["use_distributed_optimizer"] = True
    if optimizer_of(arguments) != "muon":
        values["muon_ns_batch_size"] = 1

    if precision_of(arguments) == "fp16":  # only bf16 turns fp32 gradients on unasked
        values["grad_reduce_in_fp32"] = "--accumulate-allreduce-grads-in-fp32" in arguments
    if arguments.text("--main-grads-dtype") == "bf16":
        values["grad_reduce_in_fp32"] = False
    if values["use_megatron_fsdp"]:  # it heeds no other flag, and takes the weights' type unasked
        values["grad_reduce_in_fp32"] = arguments.text(_FSDP_GRADIENTS) == "fp32"
    if model.masked_lm:
        values["create_attention_mask_in_dataloader"] = False
    if not model.rotary:
        values["apply_rope_fusion"] = None
    if not values["cross_entropy_loss_fusion"]:
        values["cross_entropy_fusion_impl"] = "native"
    if "--use-flash-attn" in arguments and values["transformer_impl"] == "local":
        # Megatron's legacy layers with flash-attn keep the same tensors as Transformer Engine's.
        values |= {"transformer_impl": None, "attention_backend": "flash"}
    return Config(**values)


def _graphs(arguments: Arguments, impl: str) -> dict[str, Any]:
    """With the spellings of earlier releases."""
    if arguments.switch("--enable-cuda-graph"):
        impl = "local"
    if arguments.switch("--external-cuda-graph"):
        impl = "transformer_engine"
    modules = arguments.values("--cuda-graph-modules", "--cuda-graph-scope") or ()
    if impl != "none" and "full_iteration" in modules:
        impl = "full_iteration"
    by_module = impl in ("local", "transformer_engine") and "full" not in modules
    return {
        "cuda_graph_impl": impl,
        "cuda_graph_modules": KNOBS["cuda_graph_modules"].parse(modules) if by_module else None,
    }


def _experts(arguments: Arguments, values: dict[str, Any], model: Model) -> dict[str, Any]:
    if model.moe is None:
        return {name: KNOBS[name].default for name in _EXPERT_KNOBS if name != "expert_model_parallel_size"}
    changes: dict[str, Any] = {}
    if values["expert_tensor_parallel_size"] == values["tensor_model_parallel_size"]:
        changes["expert_tensor_parallel_size"] = None
    if values["moe_token_dispatcher_type"] != "flex":
        changes["moe_flex_dispatcher_backend"] = KNOBS["moe_flex_dispatcher_backend"].default
    if "--moe-router-padding-for-fp8" in arguments:
        changes["moe_router_padding_for_quantization"] = True
    if not model.moe.moe_shared_expert_intermediate_size:
        changes["moe_shared_expert_overlap"] = False
    return changes


def _state(arguments: Arguments, values: dict[str, Any]) -> dict[str, Any]:
    idle: list[str] = []
    changes: dict[str, Any] = {}
    if values["use_megatron_fsdp"] or "--use-custom-fsdp" in arguments:
        changes |= {"use_megatron_fsdp": True, "use_distributed_optimizer": True}
    else:
        idle.append("data_parallel_sharding_strategy")
    if not (values["optimizer_cpu_offload"] and values["optimizer_offload_fraction"]):
        idle += ["optimizer_cpu_offload", "optimizer_offload_fraction", "overlap_cpu_optimizer_d2h_h2d"]
    return changes | {name: KNOBS[name].default for name in idle}


def has_cp_comm_type_by_layer(arguments: Arguments) -> bool:
    return len(set(arguments.values("--cp-comm-type") or ())) > 1


def _with_one_cp_comm_type(arguments: Arguments) -> Arguments:
    """The flag takes a value for each layer too. Where those differ, the default stands in for them."""
    kinds = arguments.values("--cp-comm-type") or ()
    if len(kinds) < 2:
        return arguments
    kind = "p2p" if has_cp_comm_type_by_layer(arguments) else kinds[0]
    single = Arguments([*(word for flag in arguments.flags for word in flag), "--cp-comm-type", kind])
    single.looked_up = arguments.looked_up
    return single


def _recompute(arguments: Arguments, values: dict[str, Any], stage_layers: int) -> dict[str, Any]:
    granularity, modules = values["recompute_granularity"], values["recompute_modules"]
    method, layers = values["recompute_method"], values["recompute_num_layers"]
    old_method = arguments.text("--activations-checkpoint-method")
    if old_method or "--checkpoint-activations" in arguments:  # the spellings before 2022
        granularity, method = "full", KNOBS["recompute_method"].parse(old_method or "uniform")
        layers = arguments.count("--activations-checkpoint-num-layers", "--checkpoint-num-layers") or 1
    if "--recompute-activations" in arguments:  # it beats any granularity, wherever it stands
        granularity = "selective"
    if "--moe-layer-recompute" in arguments:
        granularity, modules = "selective", tuple(sorted({"moe", *(modules or ("core_attn",))}))
    if granularity != "full":
        method = layers = None
    if layers:
        chunk_layers = stage_layers // (values["virtual_pipeline_model_parallel_size"] or 1)
        if not (values[FIRST] or values[LAST] or values[LAYOUT]):
            layers = max(1, min(layers, chunk_layers))
    return {
        "recompute_granularity": granularity,
        "recompute_modules": modules if granularity == "selective" else None,
        "recompute_method": method,
        "recompute_num_layers": layers,
    }
