"""The user's own Megatron-LM arguments, with the tuned values in place of theirs."""

import shlex
from collections.abc import Iterator

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, spell_value
from autotune.records.best import Best
from autotune.records.script import Script
from autotune.space.rules import release_held, violations
from autotune.trainers.arguments import REDACTED, Arguments, flag_name, flag_values
from autotune.trainers.draft import Words
from autotune.trainers.megatron_lm import other_flags
from autotune.trainers.megatron_lm.knob_flags import (
    FSDP_FLAGS,
    MUON_FLAGS,
    NO_MASK,
    PRECISION_FLAGS,
    flag_of,
    has_unbatched_muon,
    knob_flags,
    optimizer_of,
    precision_flags,
    precision_of,
    read_knobs,
    unasked_knobs,
)
from autotune.trainers.read_checkpoint import LAYOUT_FLAGS
from autotune.trainers.resume_notes import checkpoint_of
from autotune.units import GIB, format_gib


def rewrite(best: Best) -> tuple[dict[str, list[Words]], list[str], str]:
    """The flags in groups, the warnings, and the diff."""
    job, given = best.job, Arguments(best.user_arguments)
    if reasons := violations(job, best.software, best.config, other_flags.rules(given)):
        raise InputError(" ".join(reasons))
    old = read_knobs(given, job.model)
    # A script's trials may have set one that it leaves out.
    untouched = set(best.ignored_knobs) - (set() if best.script else best.config.changes().keys())
    ignored = {name: getattr(old, name) for name in KNOBS if name in untouched}
    new, _ = release_held(job, Software(), best.config.but(**ignored), fixed=best.config.held)
    replaced, added = flag_changes(given, job, new, best.script)
    if checkpoint_of(best):
        replaced -= set(LAYOUT_FLAGS)
    kept = [flag for flag in given.flags if flag_name(flag) not in replaced]
    removed = [flag for flag in given.flags if flag_name(flag) in replaced]
    warnings = list(_warnings(given, best, new))
    return {"Yours, unchanged": kept, "Tuned": added}, warnings, _diff(removed, added)


def flag_changes(
    given: Arguments, job: Job, new: Config, script: Script | None = None
) -> tuple[set[str], list[Words]]:
    """The names of the flags to take out of `given`, and the flags to put in."""
    old, unasked = read_knobs(given, job.model), unasked_knobs(job.model, job.precision_name)
    replaced = {*other_flags.dropped(given), *_outdated(given, job, old, new)}
    added: list[Words] = []
    for names, flags in _job_flags(given, job, new, script):
        replaced.update(names)
        added += flags
    for name, words in knob_flags(new, job.model, job.optimizer, job.precision_name).items():
        value, names = getattr(new, name), flag_of(KNOBS[name]).flags
        if value == getattr(old, name) and _keeps_spelling(KNOBS[name], old, new):
            continue
        if name == "use_distributed_optimizer" and _keeps_dist_muon(given, replaced):
            continue
        replaced.update(names)  # all of the knob's flags, since appending one cannot undo a switch
        flags = Arguments(words).flags
        if value != getattr(unasked, name) or any(flag in given for flag in names) or new.use_megatron_fsdp:
            added += flags
            replaced.update(map(flag_name, flags))
    return replaced, added


def _keeps_dist_muon(given: Arguments, replaced: set[str]) -> bool:
    """That optimizer's name already turns the distributed optimizer on."""
    return given.text("--optimizer") == "dist_muon" and "--optimizer" not in replaced


def _keeps_spelling(knob: Knob, old: Config, new: Config) -> bool:
    """Whether an unchanged knob is left as the user wrote it, which is sure to suit their release."""
    if knob.name in ("cuda_graph_impl", "cuda_graph_modules"):  # an old spelling of one can set the other
        return (old.cuda_graph_impl, old.cuda_graph_modules) == (new.cuda_graph_impl, new.cuda_graph_modules)
    if knob.name == "bucket_size":  # we only estimate the size that --ddp-num-buckets gives
        return all(KNOBS[name].group != "layout" for name in new.changes(old))
    return (knob.held or knob.group == "kernels" or knob.name == "use_megatron_fsdp") and (
        knob.name != "data_parallel_sharding_strategy" or old.use_megatron_fsdp == new.use_megatron_fsdp
    )


def _outdated(given: Arguments, job: Job, old: Config, new: Config) -> list[str]:
    """The user's flags that were made for something that has changed."""
    flags = [] if same_overlap_shapes(given, job, new) else ["--tp-comm-overlap-cfg"]
    if old.use_megatron_fsdp and not new.use_megatron_fsdp:
        flags += [*map(flag_name, FSDP_FLAGS), "--fsdp-manual-registration"]
    return [flag for flag in flags if flag in given]


def same_overlap_shapes(given: Arguments, job: Job, new: Config) -> bool:
    """Whether the products that the user's tensor-parallel overlap was set up for are still the same."""

    def shapes(config: Config, seq_length: int) -> tuple[int, float]:
        tokens = config.micro_batch_size * seq_length / config.context_parallel_size
        return config.tensor_model_parallel_size, tokens

    old_length = given.count("--seq-length", "--encoder-seq-length") or 0
    return shapes(read_knobs(given, job.model), old_length) == shapes(new, job.seq_length)


def switches_to_batched_muon(given: Arguments, new: Config) -> bool:
    """That changes the update, so a search never does it. Only --fix or an older study asks for it."""
    return has_unbatched_muon(given) and new.muon_ns_batch_size > 1


def _job_flags(
    given: Arguments, job: Job, new: Config, script: Script | None
) -> Iterator[tuple[Words, list[Words]]]:
    """The flags to replace, and by what, where the job is no longer as the arguments say."""
    # Left out, the global batch would follow the micro batch and the layout.
    batch = given.count("--global-batch-size") or next(reversed(other_flags.scheduled_batches(given)), None)
    if batch != job.global_batch_size:
        yield (
            ("--global-batch-size", "--step-batch-size-schedule"),
            [("--global-batch-size", str(job.global_batch_size))],
        )
    # A script may take its lengths from its own code or from its checkpoint, and then needs no flag.
    own_length = given.count("--seq-length", "--encoder-seq-length") or (script and script.seq_length)
    if own_length != job.seq_length:
        yield ("--seq-length", "--encoder-seq-length"), [("--seq-length", str(job.seq_length))]
    positions = given.count("--max-position-embeddings")
    if positions and positions < job.seq_length and own_length != job.seq_length:
        yield ("--max-position-embeddings",), [("--max-position-embeddings", str(job.seq_length))]
    if optimizer_of(given) != job.optimizer or switches_to_batched_muon(given, new):
        flags = [("--optimizer", job.optimizer), *(MUON_FLAGS if job.optimizer == "muon" else ())]
        yield ("--optimizer", *map(flag_name, MUON_FLAGS)), flags
    if precision_of(given) != job.precision_name:
        yield PRECISION_FLAGS, precision_flags(job.precision_name)


def _diff(removed: list[Words], added: list[Words]) -> str:
    before, after = ([(flag_name(flag), *flag_values(flag)) for flag in flags] for flags in (removed, added))
    lines = [f"- {shlex.join(flag)}" for flag in dict.fromkeys(before) if flag not in after]
    lines += [f"+ {shlex.join(flag)}" for flag in after if flag not in before]
    return "\n".join(sorted(lines, key=lambda line: line.split()[1])) or "No flag changes."


def _warnings(given: Arguments, best: Best, new: Config) -> Iterator[str]:
    if secret := [flag_name(flag) for flag in given.flags if any(REDACTED in word for word in flag)]:
        yield f"Secrets are not stored. Put yours back in place of {REDACTED} in {', '.join(secret)}."
    if "--tp-comm-overlap-cfg" in given and not same_overlap_shapes(given, best.job, new):
        yield "Your --tp-comm-overlap-cfg was made for products of other shapes, so it is left out."
    if switches_to_batched_muon(given, new):
        yield (
            "Batched Muon orthogonalises whole matrices, with Q, K and V as one. Your run did not use "
            "--muon-tp-mode layer_sharded, so this can change the update itself and not only its rounding."
        )
    mask_gib = new.micro_batch_size * best.job.seq_length**2 / GIB
    if new.create_attention_mask_in_dataloader and mask_gib >= 0.5:
        yield (
            f"Your data loader builds a mask of {format_gib(mask_gib)} for each micro batch. "
            f"Transformer Engine needs no causal mask: add {NO_MASK}."
        )
    if untried := new.changes(best.config):
        settings = ", ".join(f"{name}={spell_value(value)}" for name, value in untried.items())
        yield f"This config was tuned without your {settings}, so its memory and speed may differ."
    if new.gradient_accumulation_fusion is None and not best.kernels.accumulation_fusion:
        yield "This config was tuned with gradient accumulation fusion off, unlike your run."
