"""Converts between a config and ms-swift's flags, which have underscores and always take a value."""

from collections.abc import Sequence
from typing import Any

from autotune.job.lora import Lora
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.kernels import has_expert_biases
from autotune.models.model import Model
from autotune.trainers.arguments import Arguments, Words
from autotune.trainers.values import Values
from autotune.trainers.values.flags import DTYPE_NAMES, from_fields
from autotune.trainers.values.job import precision_values
from autotune.trainers.values.knobs import EXPERT_KNOBS

Fields = dict[str, Any]  # ms-swift's arguments, by name

# The knobs that ms-swift 4.6 has an argument for, each with its default there.
DEFAULTS: Fields = {
    **dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size"), 1),
    **dict.fromkeys(("context_parallel_size", "micro_batch_size"), 1),
    **dict.fromkeys(("expert_model_parallel_size", "expert_tensor_parallel_size"), 1),
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "microbatch_group_size_per_vp_stage")),
    **dict.fromkeys(("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")),
    **dict.fromkeys(("pipeline_model_parallel_layout", "recompute_method", "recompute_num_layers")),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
    **dict.fromkeys(("sequence_parallel", "tp_comm_overlap", "moe_permute_fusion"), False),
    **dict.fromkeys(("overlap_grad_reduce", "overlap_param_gather", "moe_shared_expert_overlap"), False),
    **dict.fromkeys(("use_precision_aware_optimizer", "optimizer_cpu_offload"), False),
    **dict.fromkeys(("fp8_param_gather", "fp4_param_gather", "apply_rope_fusion"), False),
    **dict.fromkeys(("use_distributed_optimizer", "moe_grouped_gemm", "overlap_p2p_comm"), True),
    **dict.fromkeys(("cross_entropy_loss_fusion", "gradient_accumulation_fusion"), True),
    **dict.fromkeys(("bias_dropout_fusion", "masked_softmax_fusion", "attention_softmax_in_fp32"), True),
    **dict.fromkeys(
        ("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype", "grad_reduce_in_fp32"), "fp32"
    ),
    "calculate_per_token_loss": True,
    "apply_query_key_layer_scaling": False,
    "recompute_granularity": "selective",
    "recompute_modules": ("core_attn",),
    "optimizer_offload_fraction": 1.0,
    "moe_token_dispatcher_type": "alltoall",
    "cp_comm_type": "p2p",
    "attention_backend": "flash",
    "cross_entropy_fusion_impl": "native",
}
_RENAMED = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "grad_reduce_in_fp32": "main_grads_dtype",
}
# For these knobs, autotune's null means "on, where the kernel is installed".
_KERNELS = (
    "gradient_accumulation_fusion",
    "apply_rope_fusion",
    "bias_dropout_fusion",
    "masked_softmax_fusion",
)
_SWITCHES = {"true": True, "t": True, "yes": True, "y": True, "1": True}
_SWITCHES |= {"false": False, "f": False, "no": False, "n": False, "0": False}


def argument_of(knob: str) -> str:
    return _RENAMED.get(knob, knob)


def knob_fields(config: Config, model: Model) -> Fields:
    """Returns the arguments that give the config. None stands for one that must be left out."""
    fields = {name: getattr(config, name) for name in DEFAULTS if model.moe or name not in EXPERT_KNOBS}
    fields |= {name: fields[name] is not False for name in _KERNELS}
    if has_expert_biases(model):  # Its null then means off.
        fields["bias_dropout_fusion"] = bool(config.bias_dropout_fusion)
    fields["grad_reduce_in_fp32"] = "fp32" if config.grad_reduce_in_fp32 else "bf16"
    fields["recompute_granularity"] = config.recompute_granularity or "none"
    if model.moe:
        size = config.expert_tensor_parallel_size or config.tensor_model_parallel_size
        fields["expert_tensor_parallel_size"] = size
    return {argument_of(name): value for name, value in fields.items()}


def job_fields(batch: int, seq_length: int, precision: str, lora: Lora | None, packed: bool) -> Fields:
    values = precision_values(precision)
    return {
        "global_batch_size": batch,
        "max_length": seq_length,
        "packing_length": seq_length if packed else None,
        "packing": packed,
        "torch_dtype": "float16" if precision == "fp16" else "bfloat16",
        **{"fp8_format": values.get("fp8"), "fp8_recipe": values.get("fp8_recipe")},
        "fp4_format": values.get("fp4"),
        "tuner_type": "lora" if lora else "full",
        "lora_rank": lora and lora.rank,
        "target_modules": lora and lora.targets,
    }


def is_default(argument: str, value: Any) -> bool:
    return any(argument == argument_of(name) and value == default for name, default in DEFAULTS.items())


def spell(name: str, value: Any) -> Words:
    items = value if isinstance(value, tuple) else (value,)
    return (f"--{name}", *(str(item).lower() if isinstance(item, bool) else str(item) for item in items))


def spell_fields(fields: Fields) -> list[Words]:
    return [spell(name, value) for name, value in fields.items() if value is not None]


def parse_fields(words: Sequence[str]) -> Fields:
    """Returns each flag's value as text, or as a list of texts. A flag with no value is on."""
    return {
        flag.removeprefix("--").replace("-", "_"): list(given) if given[1:] else given[0] if given else True
        for flag, given in Arguments(words).by_name.items()
    }


def as_switch(value: Any) -> Any:
    """Returns a value that spells true or false as a bool, and any other unchanged."""
    return _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def knob_values(fields: Fields) -> Values:
    """Returns the knobs under Megatron-Core's names, with ms-swift's defaults for those that are not set."""
    knobs = {
        name: default if (value := fields.get(argument_of(name))) is None else value
        for name, default in DEFAULTS.items()
    }
    knobs |= {name: KNOBS[name].parse(as_switch(knobs[name])) for name in _switch_knobs()}
    gradients = str(knobs.pop("grad_reduce_in_fp32"))
    knobs["grad_reduce_in_fp32"] = DTYPE_NAMES.get(gradients, gradients) == "fp32"
    knobs["attention_backend"] = str(knobs["attention_backend"]).partition("_")[0]  # as in flash_3
    if knobs["recompute_granularity"] == "none":
        del knobs["recompute_granularity"]
    return from_fields(knobs) | {"create_attention_mask_in_dataloader": False}


def _switch_knobs() -> list[str]:
    return [name for name, default in DEFAULTS.items() if isinstance(default, bool)]
