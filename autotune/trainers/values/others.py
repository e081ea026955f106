"""Settings that are neither part of the job nor a knob. Each is refused, ignored, dropped or obeyed."""

import difflib
import re
from collections.abc import Iterable, Iterator

from autotune.errors import InputError
from autotune.knobs.knob import Rule
from autotune.redaction import is_secret_flag, redact_argument
from autotune.space.rules import ExtraRules
from autotune.trainers.arguments import Arguments
from autotune.trainers.values import Values, hybrid
from autotune.trainers.values.flags import key_of, spell
from autotune.trainers.values.free_flags import is_free
from autotune.trainers.values.knobs import has_cp_comm_type_by_layer
from autotune.trainers.values.settings import CARRIED, KEYS

# The features that autotune cannot predict, with the flags that turn them on.
REFUSED = {
    "PyTorch's FSDP": ("--use-torch-fsdp2",),
    "DeepSpeed's sharding of gradients or weights": ("--zero-stage",),
    "DeepSpeed's offload or sequence parallelism": (
        *("--cpu-optimizer", "--checkpoint-in-cpu", "--partition-activations"),
        "--ds-sequence-parallel-size",
    ),
    "this optimizer": ("--optimizer",),
    "this quantization": ("--fp8-recipe", "--fp4-recipe", "--te-precision-config-file"),
    "packed sequences": ("--sequence-packing-scheduler", "--use-varlen-dataset"),
    "LoRA": ("--lora-rank", "--lora-r", "--lora-target-modules"),
    "distillation": ("--export-kd-teacher-load", "--export-kd-cfg"),
    "reinforcement learning": ("--perform-rl-step",),
    "inference": ("--skip-train",),
    "these positions": ("--position-embedding-type",),
    "an encoder and a decoder, as in T5": ("--decoder-seq-length", "--decoder-num-layers"),
    "a vision model": ("--vision-pretraining",),
    "this architecture": (
        *("--experimental-attention-variant", "--heterogeneous-layers-config-path"),
        *("--enable-mhc-connections", "--wide-residual", "--moe-shortcut-connection"),
        "--moe-use-norm-before-up-proj",
    ),
    "a YAML config, which replaces every flag": ("--yaml-cfg",),
}
# The same features, recognised by a part of the script's name.
REFUSED_SCRIPTS = {
    "an encoder and a decoder, as in T5": "t5|retro",
    "a multimodal model": "vlm|llava|mimo|multimodal",
    "a vision model": "vision|vit|dino",
    "reinforcement learning": "rl|grpo",
    "distillation": "distill",
    "inference": "inference|generation",
}
# These change memory or speed, but not which configs are legal. Predictions ignore them. Exports keep them.
UNPRICED = (
    *("--fp32-residual-connection", "--fp16-lm-cross-entropy", "--first-last-layers-bf16"),
    *("--fp8-output-proj", "--qk-l2-norm", "--outer-dp-sharding-strategy", "--activation-offload-fraction"),
    *("--spec", "--disable-mamba-mem-eff-path", "--gdn-kernel-backend", "--gdn-pre-gated-delta-rule-fusion"),
    "--gdn-gated-output-norm-fusion",
)
# With these, a checkpoint's layout is not the one that the knobs describe.
LAYOUT_FLAGS = ("--use-mp-args-from-checkpoint-args", "--overlap-param-gather-with-optimizer-step")
# These work only under one layout, or would override the tuned one. Exports leave them out.
DROPPED = ("--distribute-saved-activations", *LAYOUT_FLAGS)
# With each of these, a row holds several documents. The last is a flag of our own pretrain_esm2.py.
PACKING = ("--sft", "--dataloader-inter-document-masking", "--packed")
NAMED_FLAGS = [flag for flags in (*REFUSED.values(), UNPRICED, DROPPED, PACKING) for flag in flags]
# The values with which one of those flags does nothing that autotune cannot predict.
_HARMLESS = {
    "--zero-stage": ("0", "1"),
    "--experimental-attention-variant": ("gated_delta_net", "gdn", "dsa"),
    "--gdn-kernel-backend": ("fla",),
    "--spec": hybrid.STOCK_SPECS,
    "--ds-sequence-parallel-size": ("1",),
    "--optimizer": ("adam", "muon", "dist_muon"),
    "--fp8-recipe": ("delayed", "tensorwise", "blockwise", "mxfp8"),
    "--fp4-recipe": ("nvfp4",),
    "--lora-rank": ("0",),
    "--lora-r": ("0",),
    "--position-embedding-type": ("rope", "yarn", "learned_absolute", "none"),
    "--outer-dp-sharding-strategy": ("no_shard",),
    "--activation-offload-fraction": ("1", "1.0"),
}

Unmodelled = tuple[str, str]  # the feature, and the flag or script that asks for it


def in_use(values: Values, flags: Iterable[str]) -> dict[str, list[str]]:
    """Returns the flags that the run sets to a value that is not harmless, with their redacted values."""
    spelled = {flag: spell(key_of(flag), values.get(key_of(flag))) for flag in flags}
    return {
        flag: [redact_argument(word) for word in words[1:]]
        for flag, words in spelled.items()
        if words and " ".join(words[1:]).lower() not in _HARMLESS.get(flag, ())
    }


def dropped(values: Values) -> list[str]:
    return [*in_use(values, DROPPED), *(["--cp-comm-type"] if has_cp_comm_type_by_layer(values) else [])]


def unmodelled(values: Values, script: str) -> list[Unmodelled]:
    """Returns everything that the predictor would get wrong if it read the run as a plain GPT or BERT."""
    name = script.rpartition("/")[2]
    found = list(hybrid.unmodelled(values, script))
    found += [
        (reason, name)
        for reason, words in REFUSED_SCRIPTS.items()
        if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())
    ]
    for reason, flags in REFUSED.items():
        found += [(reason, " ".join([flag, *rest])) for flag, rest in in_use(values, flags).items()]
    if not (values.get("bf16") or values.get("fp16")):
        found.append(("training in fp32", "neither --bf16 nor --fp16"))
    elif values.get("fp16") and ("fp8" in values or "fp4" in values):
        found.append(("quantized products in an fp16 run", "--fp16"))
    return found


def describe(found: list[Unmodelled]) -> list[str]:
    """Names each feature once. Folder names are made from these words, so they must not change."""
    first_causes = dict(reversed(found))
    return [f"{reason} ({cause[:80]})" for reason, cause in reversed(first_causes.items())]


def caveats(values: Values, typed: Values) -> Iterator[str]:
    """Yields warnings. `typed` has the run's values without those that Megatron derived."""
    if used := in_use(values, UNPRICED):
        yield (
            f"Predictions and trials ignore {', '.join(used)}, so your run's memory and speed may differ "
            "from theirs."
        )
    if values.get("deepspeed"):
        yield (
            "autotune does not read DeepSpeed's JSON config, and treats ZeRO stage 1 as the distributed "
            "optimizer. The export is for Megatron-LM."
        )
    if left_out := dropped(typed):
        yield (
            f"The baseline and the export run without {', '.join(left_out)}, which suits only one layout or "
            "would override the tuned one."
        )


def passed_over(arguments: Arguments) -> Iterator[str]:
    """Yields warnings about the flags that autotune does not read. Forks add flags, so those are no error."""
    known = [*NAMED_FLAGS, *(flag for flag, key in KEYS.items() if key not in CARRIED)]
    unread = []
    for name in list(arguments.by_name)[:1000]:
        if name in known or is_free(name) or is_secret_flag(name):
            continue
        if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.94):
            yield f"{name} was ignored. Did you mean {nearest[0]}?"
        else:
            unread.append(name)
    if unread:
        yield (
            f"These flags stay in the export, but predictions and trials ignore them: {listed(unread)}. If "
            "they change the model or its sharding, tune with `autotune -- COMMAND`."
        )


def listed(names: Iterable[str], most: int = 20) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct if len(distinct) <= most else [*distinct[:most], "..."])


def scheduled_batches(values: Values) -> list[int]:
    """Returns the global batch sizes of a schedule like "0:768 250B:1536", in order."""
    entries = " ".join(values.get("step_batch_size_schedule", ())).replace(",", " ").split()
    sizes = [entry.strip("'\"").partition(":")[2] for entry in entries]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError(
            '--step-batch-size-schedule takes pairs of a token count and a batch, like "0:768 250B:1536".'
        )
    return list(map(int, sizes))


def global_batch(values: Values) -> int | None:
    """Returns the run's global batch size, which is the last one if it has a schedule."""
    return values.get("global_batch_size") or next(reversed(scheduled_batches(values)), None)


def states_run_length(values: Values) -> bool:
    """Arguments that the user typed say how long to train. Those rebuilt from a log or a config never do."""
    return "train_iters" in values or "train_samples" in values


def rules(values: Values) -> ExtraRules:
    """Returns the rules that follow from the user's other settings, which stay in the export."""

    def must_divide(batch: int, what: str, micro_batch: int | None = None) -> Rule:
        return Rule(
            f"micro_batch_size times the data-parallel size must divide the {batch} of your {what}.",
            lambda t: batch % ((micro_batch or t.mbs) * t.dp) != 0,
        )

    ramp = values.get("rampup_batch_size", ())[:2]  # the start and the increment
    batches = [must_divide(int(size), "--rampup-batch-size") for size in ramp if size.isdecimal()]
    batches += [must_divide(size, "--step-batch-size-schedule") for size in scheduled_batches(values)]
    eval_batch = values.get("eval_global_batch_size") or values.get("global_batch_size")
    if eval_batch and ("eval_global_batch_size" in values or "eval_micro_batch_size" in values):
        batches.append(must_divide(eval_batch, "evaluation batch", values.get("eval_micro_batch_size")))
    found = {"micro_batch_size": batches} | hybrid.split_rules(values)
    if "save_params_interval" in values:
        reason = "Megatron refuses overlap_param_gather together with your --save-params-interval."
        found["overlap_param_gather"] = [Rule(reason, lambda t: t["overlap_param_gather"])]
    return found
