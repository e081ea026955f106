"""Decides what to do with each value in a log's dump or a trainer's config, which list every setting.

A study stores such a run as the flags that would have been typed. A value that is neither part of the job
nor a knob is carried into them if it changes the run, left out if it does not, and otherwise unknown.
"""

import re

from autotune.trainers.values import Values
from autotune.trainers.values.flags import key_of
from autotune.trainers.values.free_flags import is_free
from autotune.trainers.values.job import BATCHED_MUON, optimizer_of
from autotune.trainers.values.model import BALANCING_LOSSES
from autotune.trainers.values.others import NAMED_FLAGS
from autotune.trainers.values.settings import CARRIED, KINDS, UPDATE_NUMBERS

# These are carried too, although they are not fields of `TransformerConfig`.
_ALSO_CARRIED = (
    *("spec", "fp16_lm_cross_entropy", "openai_gelu", "reset_attention_mask", "apply_wd_to_qk_layernorm"),
    *("no_weight_decay_cond_type", "rampup_batch_size", "fp8", *UPDATE_NUMBERS),
    *("load", "save", "save_interval", "ckpt_format", "dist_ckpt_optim_fully_reshardable", "ckpt_step"),
    *("pretrained_checkpoint", "finetune", "no_load_optim", "no_save_optim", "auto_detect_ckpt_format"),
    *("non_persistent_global_ckpt_dir", "non_persistent_local_ckpt_dir"),
)
_MUON = (
    *("muon_coefficient_type", "muon_extra_scale_factor", "muon_nesterov", "muon_num_ns_steps"),
    *("muon_scalar_optimizer", "muon_scale_mode", *BATCHED_MUON),
)
# These settings of Mamba, DeltaNet and sparse attention are priced only at their defaults.
_MIXER_DEFAULTS = {
    "linear_cp_mode": "headwise",
    "linear_cp_layout": "zigzag",
    "dsa_indexer_weights_proj_output_dtype": "bf16",
}
_IRRELEVANT_FAMILIES = (
    # Features whose settings are listed even when they are off. Most are refused when they are on. For Mamba,
    # DeltaNet and sparse attention, the settings in `KINDS` are read, and any others are left out.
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
    r"(local-)?rank|(consumed|skipped)-.*|params-dtype|-is-.*|variable-seq-lengths",
    r"transformer-pipeline-model-parallel-size|add-position-embedding|deprecated-use-mcore-models",
    r"model-type|iteration|curr-iteration|do-(train|valid|test)",
)
_IRRELEVANT = re.compile(f"--({'|'.join(_IRRELEVANT_FAMILIES)})")


def changed_settings(values: Values) -> Values:
    """Returns the `CARRIED` settings that are not at their defaults."""
    return {key: values[key] for key, default in CARRIED.items() if values.get(key, default) != default}


def carried_values(listed: Values) -> Values:
    """Returns the values that change the run, and that neither the model nor a knob holds."""
    carried = changed_settings(listed)
    if "first_last_layers_bf16" not in carried:  # trainers differ in their defaults for the unused counts
        carried = {key: value for key, value in carried.items() if not key.startswith("num_layers_at")}
    for key, origin in (
        ("embedding_init_method_std", "init_method_std"),
        ("attention_latent_norm_epsilon", "layernorm_epsilon"),
    ):
        if carried.get(key) == listed.get(origin):  # Megatron-Core filled it in
            carried.pop(key, None)
    keys = [*_ALSO_CARRIED, *(_MUON if optimizer_of(listed) == "muon" else ())]
    # The model holds only the first of several balancing losses.
    keys += [key for key in BALANCING_LOSSES if len(listed.get(key, ())) > 1]
    if listed.get("token_dropout"):
        keys.append("token_dropout")
    return carried | {key: listed[key] for key in keys if key in listed}


def unknown_values(listed: Values) -> Values:
    """Returns the values that may change the model, and that autotune does not know."""

    def is_known(key: str) -> bool:
        flag = "--" + key.lower().replace("_", "-")
        # `is_free` matches these families too, because they cost nothing.
        changes_model = re.search("init-method|rope-scaling|moe-router-", flag)
        is_read = key in KINDS or key in map(key_of, NAMED_FLAGS) or key in _ALSO_CARRIED
        return is_read or bool(_IRRELEVANT.fullmatch(flag)) or (is_free(flag) and not changes_model)

    unknown = {key: value for key, value in listed.items() if not is_known(key)}
    return unknown | {
        key: listed[key] for key, usual in _MIXER_DEFAULTS.items() if listed.get(key, usual) != usual
    }
