"""Megatron-LM settings that are neither part of a job nor a knob, and what becomes of them."""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from autotune.errors import OWN_SCRIPT, InputError
from autotune.knobs.knob import Rule
from autotune.redaction import is_secret_flag, redact_argument
from autotune.space.rules import ExtraRules
from autotune.trainers.arguments import Arguments, flag_name
from autotune.trainers.megatron_lm.free_flags import is_free
from autotune.trainers.megatron_lm.knob_flags import has_cp_comm_type_by_layer

# What is not modelled: its flags, each with the values that leave the feature off.
REFUSED: dict[str, dict[str, tuple[str, ...]]] = {
    "PyTorch's FSDP": {"--use-torch-fsdp2": ()},
    "DeepSpeed's sharding of gradients or weights": {"--zero-stage": ("0", "1", "1.0")},
    "DeepSpeed's offload or sequence parallelism": {
        "--cpu-optimizer": (),
        "--checkpoint-in-cpu": (),
        "--partition-activations": (),
        "--ds-sequence-parallel-size": ("1",),
    },
    "this optimizer": {"--optimizer": ("adam", "muon", "dist_muon")},
    "this quantization": {
        "--fp8-recipe": ("delayed", "tensorwise", "blockwise", "mxfp8"),
        "--fp4-recipe": ("nvfp4",),
        "--te-precision-config-file": (),
    },
    "packed sequences": {"--sequence-packing-scheduler": (), "--use-varlen-dataset": (), "--sft": ()},
    "LoRA": {"--lora-rank": ("0",), "--lora-r": ("0",), "--lora-target-modules": ()},
    "distillation": {"--export-kd-teacher-load": (), "--export-kd-cfg": ()},
    "reinforcement learning": {"--perform-rl-step": ()},
    "inference": {"--skip-train": ()},
    "these positions": {"--position-embedding-type": ("rope", "yarn", "learned_absolute", "none")},
    "a hybrid model": {
        "--hybrid-layer-pattern": (),
        "--hybrid-override-pattern": (),
        "--is-hybrid-model": (),
    },
    "an encoder and a decoder, as in T5": {"--decoder-seq-length": (), "--decoder-num-layers": ()},
    "a vision model": {"--vision-pretraining": ()},
    "this architecture": {
        "--experimental-attention-variant": (),
        "--heterogeneous-layers-config-path": (),
        "--attention-output-gate": (),
        "--enable-mhc-connections": (),
        "--wide-residual": (),
        "--moe-latent-size": (),
        "--moe-shortcut-connection": (),
        "--mtp-use-repeated-layer": (),
    },
    "a YAML config, which replaces every flag": {"--yaml-cfg": ()},
}
# The same, by a part of the script's name.
REFUSED_SCRIPTS = {
    "a hybrid model": "mamba|hybrid",
    "an encoder and a decoder, as in T5": "t5|retro",
    "a multimodal model": "vlm|llava|mimo|multimodal",
    "a vision model": "vision|vit|dino",
    "reinforcement learning": "rl|grpo",
    "distillation": "distill",
    "inference": "inference|generation",
}


class Unmodelled(NamedTuple):
    flag: str  # as given, with its values; or the script
    reason: str


# These change memory or speed but not which configs are legal. They stay in the export.
NOT_IN_TRIALS: dict[str, tuple[str, ...]] = {
    "--fp32-residual-connection": (),
    "--fp16-lm-cross-entropy": (),
    "--first-last-layers-bf16": (),
    "--fp8-output-proj": (),
    "--qk-l2-norm": (),
    "--outer-dp-sharding-strategy": ("no_shard",),
    "--activation-offload-fraction": ("1", "1.0"),
    "--spec": (),
}
# These hold only under one layout, or would override the tuned one. They leave the export.
DROPPED: dict[str, tuple[str, ...]] = {
    "--distribute-saved-activations": (),
    "--overlap-param-gather-with-optimizer-step": (),
    "--use-mp-args-from-checkpoint-args": (),
}


def in_use(arguments: Arguments, flags: dict[str, tuple[str, ...]]) -> list[str]:
    """Those of `flags` that are there, and not with a value that turns them off."""
    given = {flag: " ".join(arguments.values(flag) or ()) for flag in flags if flag in arguments}
    return [flag for flag, value in given.items() if value.lower() not in flags[flag]]


def dropped(arguments: Arguments) -> list[str]:
    return in_use(arguments, DROPPED) + (["--cp-comm-type"] if has_cp_comm_type_by_layer(arguments) else [])


def unmodelled(arguments: Arguments, script: str = "") -> list[Unmodelled]:
    """Everything about a run that the predictor would get wrong, were it read as a plain GPT or BERT."""
    name = script.rpartition("/")[2]
    found = [
        Unmodelled(name, reason)
        for reason, words in REFUSED_SCRIPTS.items()
        if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())
    ]
    for reason, flags in REFUSED.items():
        found += [
            Unmodelled(" ".join((flag, *map(redact_argument, arguments.values(flag) or ()))), reason)
            for flag in in_use(arguments, flags)
        ]
    if "--bf16" not in arguments and "--fp16" not in arguments:
        found.append(Unmodelled("neither --bf16 nor --fp16", "training in fp32"))
    elif "--fp16" in arguments and ("--fp8-format" in arguments or "--fp4-format" in arguments):
        found.append(Unmodelled("--fp16", "quantized products in an fp16 run"))
    return found


def refuse_unmodelled(arguments: Arguments, script: str = "") -> None:
    if found := unmodelled(arguments, script):
        first_flags = {reason: flag for flag, reason in reversed(found)}
        named = "; ".join(f"{reason} ({flag[:70]})" for reason, flag in reversed(first_flags.items()))
        raise InputError(f"This run uses what autotune does not model: {named}. {OWN_SCRIPT}")
    if arguments.switch("--bf16") and arguments.switch("--fp16"):
        raise InputError("Megatron refuses --bf16 together with --fp16. Keep one.")


def caveats(arguments: Arguments) -> Iterator[str]:
    if used := in_use(arguments, NOT_IN_TRIALS):
        yield f"Predictions and trials ignore {', '.join(used)}, so your run's memory and speed may differ."
    if "--deepspeed" in arguments:
        yield (
            "DeepSpeed's JSON config is not read, and ZeRO stage 1 is taken for the distributed optimizer. "
            "The export is for Megatron-LM."
        )
    if used := dropped(arguments):
        yield f"The baseline runs without {', '.join(used)}, and so does the export."


def passed_over(arguments: Arguments) -> Iterator[str]:
    """Once a run is read. Forks add flags, so an unknown one is no error."""
    known = sorted(arguments.looked_up)
    unread = []
    for name in dict.fromkeys(map(flag_name, arguments.flags[:1000])):
        if name in arguments.looked_up or is_free(name) or is_secret_flag(name):
            continue
        if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.94):
            yield f"{name} was ignored. Did you mean {nearest[0]}?"
        else:
            unread.append(name)
    if unread:
        yield (
            f"Kept, but neither priced nor tried: {', '.join(unread[:20])}{', ...' if unread[20:] else ''}. "
            "If that changes the model or its sharding, tune with `autotune -- COMMAND`."
        )


def scheduled_batches(arguments: Arguments) -> list[int]:
    """The global batches of a schedule like "0:768 250B:1536", in order."""
    entries = " ".join(arguments.values("--step-batch-size-schedule") or ()).replace(",", " ").split()
    sizes = [entry.strip("'\"").partition(":")[2] for entry in entries]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError(
            '--step-batch-size-schedule takes pairs of a token count and a batch, like "0:768 250B:1536".'
        )
    return list(map(int, sizes))


def rules(arguments: Arguments) -> ExtraRules:
    """What the flags that stay in the export forbid."""
    found: dict[str, list[Rule]] = {}

    def forbid(name: str, flag: str) -> None:
        if flag in arguments:
            found[name] = [Rule(f"Megatron refuses {name} together with your {flag}.", lambda t: t[name])]

    def must_divide(batch: int, flag: str, micro_batch: int | None = None) -> None:
        found.setdefault("micro_batch_size", []).append(
            Rule(
                f"micro_batch_size times the data-parallel size must divide the {batch} of your {flag}.",
                lambda t: batch % ((micro_batch or t.mbs) * t.dp) != 0,
            )
        )

    forbid("overlap_param_gather", "--save-params-interval")
    for size in (arguments.values("--rampup-batch-size") or ())[:2]:  # the start and the increment
        if size.isdecimal():
            must_divide(int(size), "--rampup-batch-size")
    for scheduled in scheduled_batches(arguments):
        must_divide(scheduled, "--step-batch-size-schedule")
    if "--eval-global-batch-size" in arguments or "--eval-micro-batch-size" in arguments:
        batch = arguments.count("--eval-global-batch-size", "--global-batch-size")
        if batch:
            must_divide(batch, "evaluation batch", arguments.count("--eval-micro-batch-size"))
    return found
