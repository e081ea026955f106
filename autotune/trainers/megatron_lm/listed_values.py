"""What becomes of each value in a log's dump or a Bridge config, where every setting is listed.

The export rebuilds the flags of such a run. A value that is neither read into the job nor a knob is carried
if it is in `SETTINGS`, left out if it is known to have no bearing on the model, and otherwise unknown.
"""

import re
from collections.abc import Collection
from typing import Any

from autotune.trainers.arguments import Arguments, flag_name, flag_values
from autotune.trainers.draft import Words
from autotune.trainers.megatron_lm.free_flags import is_free
from autotune.trainers.megatron_lm.model_flags import MODEL_FLAGS
from autotune.trainers.megatron_lm.variant_flags import read_pattern

# Fields of `TransformerConfig` that change what a run computes and that `Model` lacks, with their defaults.
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("rotary_interleaved", "layernorm_zero_centered_gamma", "qk_l2_norm", "qk_clip"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "fp32_residual_connection"), False),
    **dict.fromkeys(("moe_apply_probs_on_input", "mtp_detach_heads", "keep_mtp_in_bf16", "use_mup"), False),
    **dict.fromkeys(("first_last_layers_bf16", "fp8_output_proj", "init_method_xavier_uniform"), False),
    **dict.fromkeys(("no_rope_freq", "attn_logit_softcapping", "embedding_init_method_std"), None),
    **dict.fromkeys(("moe_z_loss_coeff", "moe_input_jitter_eps", "attention_latent_norm_epsilon"), None),
    **dict.fromkeys(("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear"), None),
    **dict.fromkeys(("mup_base_hidden_size", "mup_base_head_dim", "moe_router_force_biased"), None),
    **dict.fromkeys(("mup_width_mult", "mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power"), 1),
    **dict.fromkeys(("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16", "fp8_amax_history_len"), 1),
    **dict.fromkeys(("fp8_margin", "moe_num_hash_layers", "moe_router_quantile_balancing_ema"), 0),
    "fp8_amax_compute_algo": "most_recent",
    "fp8_wgrad": True,
    "qk_clip_alpha": 0.5,
    "qk_clip_threshold": 100,
    "moe_router_bias_update_rate": 1e-3,
    "moe_token_drop_policy": "probs",
    "mtp_loss_scaling_factor": 0.1,
    "rope_type": "yarn",  # only latent attention reads it
}
_FLAG = {name: "--" + name.replace("_", "-") for name in SETTINGS}
_FLAG |= {"layernorm_zero_centered_gamma": "--apply-layernorm-1p", "fp8_wgrad": "--no-fp8-wgrad"}
_WORDS = ("fp8_amax_compute_algo", "moe_token_drop_policy", "rope_type")
# These are carried too, but are no fields of that class.
_OTHERS = (
    *("--spec", "--fp16-lm-cross-entropy", "--openai-gelu", "--reset-attention-mask"),
    *("--apply-wd-to-qk-layernorm", "--no-weight-decay-cond-type", "--token-dropout"),
)
_MUON = (
    "coefficient-type",
    "extra-scale-factor",
    "nesterov",
    "num-ns-steps",
    "scalar-optimizer",
    "scale-mode",
)

_IRRELEVANT_FAMILIES = (
    # Features that are refused when they are on, and whose settings are listed even when they are off.
    r"(bert-embedder|biencoder|csa|dino|dsa|gdn|gdp|grpo|img|indexer|inference|kitchen|langrl|lion|logits|mamba|"
    r"mhc|relative-attention|retriever|retro|rl|sft|sgd|swin|vision|wide-residual|output-projection|hybrid)-.*",
    r"linear-(conv|cp|key|value|num)-.*|num-(channels|classes|speculative-tokens)|classes-fraction|patch-dim",
    r"mask-(factor|type)|head-lr-mult|iter-per-epoch|query-in-block-prob|max-tokens-to-oom|refit-.*|sample-rate",
    r"use-mamba-mem-eff-path|kv-cache-.*|disable-chunked-prefill|encoder-\w+-model-parallel-size|muon-.*",
    # Data, and the tokenizer.
    r"fim-.*|null-tokenizer-.*|mmap-bin-files|mid-level-dataset-surplus|offset-sampling-seed-by-dp-rank",
    r"vocab-extra-ids|pad-vocab-size|use-tokenizer-.*|legacy-tokenizer|special-tokens|per-\w+-[\w-]+-path",
    r"(s3|object-storage)-cache-path|allow-ambiguous-pad-tokens|use-gigatoken|iterations-to-skip|enable-msc",
    # Logs, fault tolerance and evaluation.
    r"(adlr|app-tag|error-injection|fault-injector|flight-recorder|ft|inprocess|otel|straggler|rerun)-.*",
    r"(pytorch-profiler|memory-snapshot|moe-routing-trace|check|record|replication|triton-autotune)(-.*)?",
    r"enable-(one-logger|ft-package|experimental)|use-pytorch-profiler|nvtx-ranges|barrier-with-l1-time",
    r"calc-ft-timeouts|moe-per-layer-logging|config-logger-dir|(full|multiple)-validation.*|non-persistent-.*",
    r"async-strategy|distrib-optim-fully-reshardable-mem-efficient|use-checkpoint-args|distributed-timeout.*",
    # Kernels, communication and memory.
    r".*-fusion|.*fsdp.*|.*cuda-graph.*|.*offload.*|.*-num-sms.*|.*gtp-.*|.*nccl.*|.*-shards|.*te-rng-tracker",
    r"(tp-comm|ddp|align|overlap|pin-cpu|high-priority|batch-invariant|mlp-chunks|moe-hybridep|moe-paged)-.*",
    r"(no-)?persist-layer-norm|(use|enable)-gloo-process-groups|empty-unused-memory-level|delay-grad-reduce",
    r"async-tensor-model-parallel-allreduce|scatter-gather-tensors-in-pipeline|clone-scatter-output-in-embedding",
    r"attention-cp-layout|batch-parallel-size|use-(cpu-initialization|sharp|layer-wise-param-layout)|fp8-interval",
    r"moe-(combine-bwd|dispatch-fwd)-dtype|moe-upcycling-granularity|perform-initialization|lazy-mpu-init",
    # What Megatron derives from other arguments.
    r"(local-)?rank|world-size|(consumed|skipped)-.*|params-dtype|-is-.*|variable-seq-lengths|bert-binary-head",
    r"(transformer|virtual)-pipeline-model-parallel-size|add-position-embedding|deprecated-use-mcore-models",
    r"add-bias-linear|fp8-wgrad|padded-vocab-size|num-query-groups|model-type|iteration",
    r"curr-iteration|do-(train|valid|test)",
)
_IRRELEVANT = re.compile(f"--({'|'.join(_IRRELEVANT_FAMILIES)})")


def read_settings(arguments: Arguments, skipped: Collection[str] = ()) -> dict[str, Any]:
    """Returns the `SETTINGS` that the arguments change, ignoring the `skipped` flags."""
    values: dict[str, Any] = {}
    for name, default in SETTINGS.items():
        if (flag := _FLAG[name]) not in arguments or flag in skipped:
            continue
        if isinstance(default, bool):
            values[name] = not default
        elif name == "no_rope_freq":
            pattern = read_pattern(arguments, flag)
            values[name] = list(pattern) if isinstance(pattern, tuple) else pattern
        else:
            values[name] = arguments.text(flag) if name in _WORDS else arguments.number(flag)
    return {name: value for name, value in values.items() if value != SETTINGS[name]}


def carried_flags(listed: Arguments, optimizer: str) -> list[Words]:
    """The flags for the listed values that change the run, and that neither the model nor a knob spells."""
    settings = read_settings(listed)
    if "first_last_layers_bf16" not in settings:  # Bridge has other defaults for the unused counts
        settings = {name: value for name, value in settings.items() if not name.startswith("num_layers_at")}
    for name, source in (
        ("embedding_init_method_std", "--init-method-std"),
        ("attention_latent_norm_epsilon", "--norm-epsilon"),
    ):
        if settings.get(name) == listed.number(source):  # Megatron-Core filled it in
            settings.pop(name, None)
    flags: list[Words] = [
        (_FLAG[name],) if isinstance(value, bool) else (_FLAG[name], str(value).replace(" ", ""))
        for name, value in settings.items()
    ]
    names = [*_OTHERS, *(f"--muon-{name}" for name in _MUON if optimizer == "muon")]
    # The model holds only the first of several balancing losses.
    names += [
        n
        for n in ("--moe-router-load-balancing-type", "--moe-aux-loss-coeff")
        if (listed.values(n) or ())[1:]
    ]
    return flags + [(name, *(listed.values(name) or ())) for name in names if name in listed]


def unknown_flags(listed: Arguments) -> list[Words]:
    """Call this last, once the job, the knobs and the carried flags have been read from `listed`."""

    def is_known(name: str) -> bool:
        # `is_free` takes in these families too, because they cost nothing.
        changes_model = re.search("init-method|rope-scaling|moe-router-", name)
        is_read = name in listed.looked_up or name in MODEL_FLAGS
        return is_read or bool(_IRRELEVANT.fullmatch(name)) or (is_free(name) and not changes_model)

    return [(flag_name(flag), *flag_values(flag)) for flag in listed.flags if not is_known(flag_name(flag))]
