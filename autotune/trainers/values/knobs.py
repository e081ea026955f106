"""A config as Megatron's values, in both directions."""

from collections.abc import Iterator

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.experts import ExpertKnobs
from autotune.knobs.kernels import has_expert_biases, has_sparse_attention, kernels_of
from autotune.knobs.knob import Knob
from autotune.knobs.pipeline import EMBEDDING, FIRST, GROUP_SIZE, LAST, LAYOUT, LOSS
from autotune.models.model import Model
from autotune.trainers.arguments import Words
from autotune.trainers.values import Values, hybrid
from autotune.trainers.values.flags import spell, spell_all
from autotune.trainers.values.job import has_unbatched_muon, optimizer_of, precision_of, precision_values
from autotune.trainers.values.settings import DEFAULTS

EXPERT_KNOBS = tuple(ExpertKnobs.__dataclass_fields__)
_VPP, _STRATEGY = "virtual_pipeline_model_parallel_size", "data_parallel_sharding_strategy"


def concerns(knob: Knob, job: Job) -> bool:
    """Says whether the job has the experts or the quantization that the knob acts on."""
    if knob.quantized_only:
        return job.quantization is not None
    return job.model.moe is not None or knob.name not in EXPERT_KNOBS


def megatron_values(job: Job, config: Config, software: Software) -> Values:
    """Returns each knob as Megatron-Core's config classes hold it, with its nulls filled in."""
    kernels, softmax_fusion = kernels_of(config, job, software), config.masked_softmax_fusion
    return config.to_dict() | {
        "transformer_impl": "transformer_engine" if kernels.transformer_engine else "local",
        "gradient_accumulation_fusion": kernels.accumulation_fusion,
        # Megatron-LM turns it off under YaRN.
        "apply_rope_fusion": kernels.rope_fusion and job.model.position_embedding_type == "rope",
        "bias_dropout_fusion": kernels.bias_dropout_fusion,
        "masked_softmax_fusion": kernels.fused if softmax_fusion is None else softmax_fusion,
        "attention_softmax_in_fp32": config.attention_softmax_in_fp32 or config.apply_query_key_layer_scaling,
        "overlap_p2p_comm": config.overlaps_sends,
        "expert_tensor_parallel_size": config.expert_tensor_parallel_size
        or config.tensor_model_parallel_size,
        _STRATEGY: config.data_parallel_sharding_strategy if config.use_megatron_fsdp else "no_shard",
        "offload_modules": list(config.offload_modules or ()),
        "cuda_graph_modules": list(config.cuda_graph_modules or ()),
        GROUP_SIZE: config.microbatch_group_size_per_vp_stage or config.pipeline_model_parallel_size,
    }


def knob_flags(config: Config, model: Model, optimizer: str, precision: str) -> dict[str, list[Words]]:
    """Returns the flags for each knob and its side effects. A knob may need none."""
    unasked = unasked_knobs(model, precision)
    if has_expert_biases(model) and config.bias_dropout_fusion is None:
        config = config.but(bias_dropout_fusion=False)
    if has_sparse_attention(model):
        config, unasked = config.but(apply_rope_fusion=False), unasked.but(apply_rope_fusion=None)
    # Older releases lack some flags, so these are passed only where they change something.
    optional = {name for name, knob in KNOBS.items() if knob.held or knob.second_round}
    if optimizer != "muon":
        optional.add("muon_ns_batch_size")
    if precision == "fp16":
        optional.add("grad_reduce_in_fp32")
    if model.moe is None:
        optional.update(EXPERT_KNOBS)
    omitted = {name for name in optional if getattr(config, name) == getattr(unasked, name)}
    if config.pipeline_model_parallel_layout:  # Megatron-LM derives the size, and refuses to be told it too
        omitted.add(_VPP)
    if model.hybrid:  # The bars in its pattern say both.
        omitted |= {_VPP, LAYOUT}
    if config.use_megatron_fsdp:  # releases differ in their default strategy
        omitted.discard(_STRATEGY)

    flags = {}
    for name, value in vars(config).items():
        is_zero = not value and value is not False
        own = () if name in omitted or is_zero else spell(name, value)
        implied = KNOBS[name].implies(config, precision)
        flags[name] = [words for words in (own, *spell_all(implied)) if words]
    return flags


def for_release(flags: list[Words], software: Software) -> list[Words]:
    """Returns the flags under the names that the installed Megatron-LM knows."""
    old_names = {"--cuda-graph-modules": "--cuda-graph-scope"} if software.megatron_before(0, 18) else {}
    return [(old_names.get(name, name), *values) for name, *values in flags]


def against_new_defaults(config: Config, model: Model, software: Software) -> list[Words]:
    """Returns the flags for values that were Megatron-LM's defaults before 0.21, and so needed none."""
    values: Values = {}
    if config.moe_token_dispatcher_type == "allgather":
        values["moe_token_dispatcher_type"] = "allgather"
    if software.new_moe_defaults and not config.moe_grouped_gemm:  # Earlier releases lack this flag.
        values["no_moe_grouped_gemm"] = True
    return spell_all(values) if model.moe else []


def unasked_knobs(model: Model, precision: str) -> Config:
    """Returns the config of a command line that sets no knob."""
    return read_knobs(precision_values(precision), model)


def read_knobs(given: Values, model: Model) -> Config:
    """Returns the config that Megatron would run: after its own overrides, and without what it ignores."""
    knobs: Values = {name: given.get(name, DEFAULTS[name]) for name in KNOBS}
    # For the kernels that are on by default, autotune stores "on" as null.
    knobs |= {name: None for name, value in knobs.items() if value is True and DEFAULTS[name] is None}
    if has_expert_biases(model):  # Its null means off.
        knobs["bias_dropout_fusion"] = None if knobs["bias_dropout_fusion"] is False else True
    if has_sparse_attention(model):  # So does this one.
        knobs["apply_rope_fusion"] = None
    knobs |= hybrid.read_split(given, model)
    knobs |= _overrides(given, knobs, model) | _graphs(given, knobs)
    knobs |= {name: KNOBS[name].parse(value) for name, value in knobs.items() if isinstance(value, tuple)}
    knobs |= {name: KNOBS[name].default for name in _ignored(given, knobs, model)}

    stages = knobs["pipeline_model_parallel_size"]
    stage_layers = (model.num_layers + knobs[EMBEDDING] + knobs[LOSS]) // stages
    if layers := given.get("num_layers_per_virtual_pipeline_stage"):
        if stage_layers % layers:
            raise InputError(
                f"--num-layers-per-virtual-pipeline-stage {layers} does not divide the {stage_layers} layers "
                "of a pipeline stage."
            )
        knobs[_VPP] = stage_layers // layers or None
    return Config(**knobs | _recompute(given, knobs, stage_layers))


def has_cp_comm_type_by_layer(given: Values) -> bool:
    return len(set(given.get("cp_comm_type", ()))) > 1


def _overrides(given: Values, knobs: Values, model: Model) -> Values:
    """Returns the knobs that Megatron derives from other settings."""
    changes: Values = {"grad_reduce_in_fp32": _has_fp32_gradients(given)}
    if "cp_comm_type" in given:  # it takes a value for each layer. If those differ, the default stands in
        kinds = () if has_cp_comm_type_by_layer(given) else given["cp_comm_type"]
        changes["cp_comm_type"] = KNOBS["cp_comm_type"].parse(kinds[0] if kinds else None)
    if (layout := knobs[LAYOUT]) and "m" not in layout:  # early layouts left it out. It went with the loss
        changes[LAYOUT] = layout.replace("L", "m" * model.mtp_num_layers + "L")
    if buckets := given.get("ddp_num_buckets"):
        shards = knobs["tensor_model_parallel_size"] * knobs["pipeline_model_parallel_size"]
        changes["bucket_size"] = model.parameters // shards // buckets or None
    uses_zero = given.get("deepspeed") and given.get("zero_stage") == 1
    if knobs["use_megatron_fsdp"] or uses_zero or given.get("optimizer", "").lower() == "dist_muon":
        changes["use_distributed_optimizer"] = True
    if given.get("use_flash_attn") and knobs["transformer_impl"] == "local":
        # Megatron's legacy layers with flash-attn keep the same tensors as Transformer Engine's.
        changes |= {"transformer_impl": None, "attention_backend": "flash"}
    return changes


def _has_fp32_gradients(given: Values) -> bool:
    if given.get("use_megatron_fsdp"):  # FSDP obeys only its own setting, and defaults to the weights' type
        return given.get("megatron_fsdp_main_grads_dtype") == "fp32"
    if given.get("main_grads_dtype") == "bf16":
        return False
    if precision_of(given) == "fp16":  # only bf16 turns fp32 gradients on by default
        return bool(given.get("grad_reduce_in_fp32"))
    return bool(given.get("grad_reduce_in_fp32", True)) and not given.get("grad_reduce_in_bf16")


def _graphs(given: Values, knobs: Values) -> Values:
    """Earlier releases list `full_iteration` and `full`, which means the whole layer, among the modules."""
    impl, modules = knobs["cuda_graph_impl"], given.get("cuda_graph_modules", ())
    if impl != "none" and "full_iteration" in modules:
        impl = "full_iteration"
    by_module = impl in ("local", "transformer_engine") and "full" not in modules
    return {"cuda_graph_impl": impl, "cuda_graph_modules": modules if by_module else None}


def _ignored(given: Values, knobs: Values, model: Model) -> Iterator[str]:
    """Yields the knobs that have no effect in this run."""
    tensor_size = knobs["tensor_model_parallel_size"]
    has_effect = {
        "sequence_parallel": tensor_size > 1,
        "expert_tensor_parallel_size": knobs["expert_tensor_parallel_size"] != tensor_size,
        "moe_flex_dispatcher_backend": knobs["moe_token_dispatcher_type"] == "flex",
        "moe_shared_expert_overlap": model.moe and model.moe.moe_shared_expert_intermediate_size,
        "use_fused_weighted_squared_relu": model.squared_relu,
        "offload_modules": knobs["fine_grained_activation_offloading"],
        "bucket_size": knobs["overlap_grad_reduce"],
        _STRATEGY: knobs["use_megatron_fsdp"],
        "muon_ns_batch_size": optimizer_of(given) == "muon",
        "create_attention_mask_in_dataloader": not model.masked_lm,
        "apply_rope_fusion": model.rotary,
        "cross_entropy_fusion_impl": knobs["cross_entropy_loss_fusion"],
    }
    yield from (name for name, effect in has_effect.items() if not effect)
    if knobs["pipeline_model_parallel_size"] == 1:
        yield from (EMBEDDING, LOSS, FIRST, LAST, LAYOUT)
    if not (knobs["optimizer_cpu_offload"] and knobs["optimizer_offload_fraction"]):
        yield from ("optimizer_cpu_offload", "optimizer_offload_fraction", "overlap_cpu_optimizer_d2h_h2d")
    if model.moe is None:  # Megatron refuses expert parallelism here, so that knob stays for the rules to see
        yield from (name for name in EXPERT_KNOBS if name != "expert_model_parallel_size")


def _recompute(given: Values, knobs: Values, stage_layers: int) -> Values:
    granularity, modules = knobs["recompute_granularity"], knobs["recompute_modules"]
    method, layers = knobs["recompute_method"], knobs["recompute_num_layers"]
    old_method = given.get("activations_checkpoint_method")
    if old_method or given.get("checkpoint_activations"):  # the spellings before 2022
        granularity, method = "full", KNOBS["recompute_method"].parse(old_method or "uniform")
        layers = KNOBS["recompute_num_layers"].parse(given.get("activations_checkpoint_num_layers")) or 1
    if given.get("moe_layer_recompute"):
        granularity, modules = "selective", tuple(sorted({"moe", *(modules or ("core_attn",))}))
    if granularity != "full":
        method = layers = None
    if layers and not (knobs[FIRST] or knobs[LAST] or knobs[LAYOUT]):
        layers = max(1, min(layers, stage_layers // (knobs[_VPP] or 1)))
    return {
        "recompute_granularity": granularity,
        "recompute_modules": modules if granularity == "selective" else None,
        "recompute_method": method,
        "recompute_num_layers": layers,
    }


def same_overlap_shapes(given: Values, job: Job, new: Config) -> bool:
    """Says whether the matrix shapes that the user's tensor-parallel overlap was set up for are unchanged."""

    def shapes(config: Config, seq_length: int) -> tuple[int, float]:
        tokens = config.micro_batch_size * seq_length / config.context_parallel_size
        return config.tensor_model_parallel_size, tokens

    return shapes(read_knobs(given, job.model), given.get("seq_length", 0)) == shapes(new, job.seq_length)


def replaces_optimizer(given: Values, job: Job, new: Config) -> bool:
    """Batching the user's Muon changes the update, so only --fix or an older study ever asks for that."""
    return optimizer_of(given) != job.optimizer or (has_unbatched_muon(given) and new.muon_ns_batch_size > 1)
