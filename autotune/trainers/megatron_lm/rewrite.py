"""Rewrites the user's own Megatron-LM arguments, with the tuned values in place of theirs."""

import shlex
from collections.abc import Iterator

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, spell_value
from autotune.records.best import Best
from autotune.records.script import Script
from autotune.redaction import REDACTED
from autotune.space.rules import release_held, violations
from autotune.trainers.arguments import Arguments, Words, flag_name, flag_values
from autotune.trainers.draft import untouched_knobs
from autotune.trainers.read_checkpoint import checkpoint_of
from autotune.trainers.values import Values, hybrid, others
from autotune.trainers.values.flags import parse, spell_all
from autotune.trainers.values.job import (
    BATCHED_MUON,
    PRECISION_KEYS,
    has_unbatched_muon,
    optimizer_values,
    precision_of,
    precision_values,
)
from autotune.trainers.values.knobs import (
    against_new_defaults,
    for_release,
    knob_flags,
    read_knobs,
    replaces_optimizer,
    same_overlap_shapes,
    unasked_knobs,
)
from autotune.trainers.values.settings import every_flag
from autotune.units import GIB, format_gib


def rewrite(best: Best) -> tuple[dict[str, list[Words]], list[str], str]:
    """Returns the flags in groups, the warnings, and the diff."""
    job, typed, given = best.job, Arguments(best.user_arguments), parse(best.user_arguments)
    if reasons := violations(job, best.software, best.config, others.rules(given), lenient=True):
        raise InputError(" ".join(reasons))
    old = read_knobs(given, job.model)
    ignored = {name: getattr(old, name) for name in untouched_knobs(best) if name in KNOBS}
    new, _ = release_held(job, Software(), best.config.but(**ignored), fixed=best.config.changes())
    replaced, added = flag_changes(best.user_arguments, job, new, best.script, best.software)
    if checkpoint_of(best):
        replaced -= set(others.LAYOUT_FLAGS)
    kept = [flag for flag in typed.flags if flag_name(flag) not in replaced]
    removed = [flag for flag in typed.flags if flag_name(flag) in replaced]
    warnings = list(_warnings(typed, given, best, new))
    return {"Yours, unchanged": kept, "Tuned": added}, warnings, _diff(removed, added)


def flag_changes(
    words: Words, job: Job, new: Config, script: Script | None, software: Software
) -> tuple[set[str], list[Words]]:
    """Returns the names of the flags to take out of the user's arguments, and the flags to put in."""
    typed, given = Arguments(words), parse(words, needed=["max_position_embeddings"])
    old, unasked = read_knobs(given, job.model), unasked_knobs(job.model, job.precision_name)
    replaced = {*others.dropped(given), *every_flag(*_outdated(given, job, old, new))}
    added: list[Words] = []
    for keys, values in _job_changes(given, job, new, script):
        replaced.update(every_flag(*keys))
        added += spell_all(values)
    if pattern := hybrid.pattern_changes(given, job.model, old, new):
        replaced.update(every_flag(*pattern))
        added += spell_all(pattern)
    # That optimizer's name already turns the distributed optimizer on.
    keeps_dist_muon = given.get("optimizer") == "dist_muon" and "--optimizer" not in replaced
    for name, flags in knob_flags(new, job.model, job.optimizer, job.precision_name).items():
        value, names = getattr(new, name), every_flag(name)
        if value == getattr(old, name) and _keeps_spelling(KNOBS[name], old, new):
            continue
        if name == "use_distributed_optimizer" and keeps_dist_muon:
            continue
        replaced.update(names)  # all of the knob's flags, since appending one cannot undo a switch
        if value != getattr(unasked, name) or any(flag in typed for flag in names) or new.use_megatron_fsdp:
            added += flags
            replaced.update(map(flag_name, flags))
    stated = against_new_defaults(new, job.model, software) if software.new_moe_defaults else []
    replaced.update(map(flag_name, stated))
    return replaced, for_release([*added, *(flag for flag in stated if flag not in added)], software)


def _keeps_spelling(knob: Knob, old: Config, new: Config) -> bool:
    """Says whether to leave an unchanged knob as the user wrote it, which is sure to suit their release."""
    if knob.name in ("cuda_graph_impl", "cuda_graph_modules"):  # an old spelling of one can set the other
        return (old.cuda_graph_impl, old.cuda_graph_modules) == (new.cuda_graph_impl, new.cuda_graph_modules)
    if knob.name == "bucket_size":  # we only estimate the size that --ddp-num-buckets gives
        return all(KNOBS[name].group != "layout" for name in new.changes(old))
    return (knob.held or knob.group == "kernels" or knob.name == "use_megatron_fsdp") and (
        knob.name != "data_parallel_sharding_strategy" or old.use_megatron_fsdp == new.use_megatron_fsdp
    )


def _outdated(given: Values, job: Job, old: Config, new: Config) -> list[str]:
    """Returns the user's settings that were made for something that has changed."""
    keys = [] if same_overlap_shapes(given, job, new) else ["tp_comm_overlap_cfg"]
    if old.use_megatron_fsdp and not new.use_megatron_fsdp:
        keys += [*KNOBS["use_megatron_fsdp"].implies(old, job.precision_name), "fsdp_manual_registration"]
    return [key for key in keys if key in given]


def _job_changes(
    given: Values, job: Job, new: Config, script: Script | None
) -> Iterator[tuple[Words, Values]]:
    """Yields the settings to remove and the values to add, wherever the job differs from the arguments."""
    # The global batch is always stated. Otherwise it would follow the micro batch and the layout.
    if others.global_batch(given) != job.global_batch_size:
        yield ("global_batch_size", "step_batch_size_schedule"), {"global_batch_size": job.global_batch_size}
    # A script may take its lengths from its own code or from its checkpoint, and then needs no flag.
    if (given.get("seq_length") or (script and script.seq_length)) != job.seq_length:
        yield ("seq_length",), {"seq_length": job.seq_length}
        if given.get("max_position_embeddings", job.seq_length) < job.seq_length:
            yield ("max_position_embeddings",), {"max_position_embeddings": job.seq_length}
    if replaces_optimizer(given, job, new):
        yield ("optimizer", *BATCHED_MUON), optimizer_values(job.optimizer)
    if precision_of(given) != job.precision_name:
        yield PRECISION_KEYS, precision_values(job.precision_name)


def _diff(removed: list[Words], added: list[Words]) -> str:
    before, after = ([(flag_name(flag), *flag_values(flag)) for flag in flags] for flags in (removed, added))
    lines = [f"- {shlex.join(flag)}" for flag in dict.fromkeys(before) if flag not in after]
    lines += [f"+ {shlex.join(flag)}" for flag in after if flag not in before]
    return "\n".join(sorted(lines, key=lambda line: line.split()[1])) or "No flag changes."


def _warnings(typed: Arguments, given: Values, best: Best, new: Config) -> Iterator[str]:
    if secret := [flag_name(flag) for flag in typed.flags if any(REDACTED in word for word in flag)]:
        yield f"Secrets are not stored. Put yours back in place of {REDACTED} in {', '.join(secret)}."
    if "tp_comm_overlap_cfg" in given and not same_overlap_shapes(given, best.job, new):
        yield "Your --tp-comm-overlap-cfg was made for other matrix shapes, so it is left out."
    if has_unbatched_muon(given) and new.muon_ns_batch_size > 1:
        yield (
            "Batched Muon orthogonalises whole matrices, with Q, K and V as one. Your run did not use "
            "--muon-tp-mode layer_sharded, so this can change the update itself and not only its rounding."
        )
    mask_gib = new.micro_batch_size * best.job.seq_length**2 / GIB
    if new.create_attention_mask_in_dataloader and mask_gib >= 0.5:
        yield (
            f"Your data loader builds a mask of {format_gib(mask_gib)} for each micro batch. "
            "Transformer Engine needs no causal mask: add --no-create-attention-mask-in-dataloader."
        )
    if untried := new.changes(best.config):
        settings = ", ".join(f"{name}={spell_value(value)}" for name, value in untried.items())
        yield f"This config was tuned without your {settings}, so its memory and speed may differ."
    if new.gradient_accumulation_fusion is None and not best.kernels.accumulation_fusion:
        yield "This config was tuned with gradient accumulation fusion off, unlike your run."
