"""What a resumed study keeps from its first command, so that its new trials compare with its old ones."""

import re
from dataclasses import replace

from autotune.job.software import STANDIN_KERNELS
from autotune.records.study import Setup, Study
from autotune.redaction import is_secret_flag
from autotune.request import Request

_ENGINE = "transformer-engine"


def as_stored(request: Request, stored: Setup) -> Request:
    """The request as the stored study read it, where only autotune's reading of it has changed since."""
    return _with_stored_script(_on_stored_layers(request, stored), stored)


def _on_stored_layers(request: Request, stored: Setup) -> Request:
    """Before the stand-in kernels, CPU trials ran Megatron's local layers even beside Transformer Engine."""
    resources = request.resources
    on_cpu = stored.backend == resources.backend == "cpu"
    if not on_cpu or stored.software.transformer_engine or _ENGINE not in stored.versions:
        return request
    notes = [note for note in resources.notes if note != STANDIN_KERNELS]
    if resources.standin_kernels:
        notes.append(
            "This study began on Megatron's local layers and keeps them. Another --out starts afresh."
        )
    resources = replace(
        resources,
        standin_kernels=False,
        versions=resources.versions | {_ENGINE: stored.versions[_ENGINE]},  # no trial imports it
        notes=tuple(notes),
    )
    return replace(request, resources=resources).on(resources.software)


def _with_stored_script(request: Request, stored: Setup) -> Request:
    """A study that counted a flag like --hf-token as an unknown setting seeded its weights differently."""
    ours, theirs = request.script, stored.script
    if not (ours and theirs) or ours.unmodelled == theirs.unmodelled:
        return request
    if tuple(filter(None, map(_without_secret_flags, theirs.unmodelled))) != ours.unmodelled:
        return request
    warning = "This study began with your secret flags taken for settings, so it keeps your layout. "
    warning += "Another --out searches every knob."
    warnings = request.warnings if ours.unmodelled else (*request.warnings, warning)
    return replace(request, script=ours.but(unmodelled=theirs.unmodelled), warnings=warnings)


def _without_secret_flags(unmodelled: str) -> str:
    if not (listed := re.fullmatch(r"your own flags \((.*)\)", unmodelled, re.DOTALL)):
        return unmodelled
    flags = re.split(r", (?=--)", listed[1])
    kept = [flag for flag in flags if " " not in flag or not is_secret_flag(flag.split()[0])]
    return f"your own flags ({', '.join(kept)})" if kept else ""


def under_first_settings(request: Request, stored: Study) -> Request:
    """Trials under other allocator or NCCL settings could not be compared with the stored ones."""
    first = stored.setup.env
    changed = sorted(name for name in {*first, *request.env} if first.get(name) != request.env.get(name))
    # Until a trial has worked there is nothing to compare with, and a new setting may be the remedy.
    if not changed or not any(trial.result.ok for trial in stored.trials):
        return request
    if "env" not in stored.setup.model_fields_set:
        warning = (
            "This study began before autotune recorded the environment. It takes its earlier trials to have "
            f"run under the present {', '.join(changed)}. If they did not, start afresh with another --out."
        )
        return replace(request, warnings=(*request.warnings, warning))
    warning = (
        f"The environment is not as when this study began ({', '.join(changed)}). Trials keep the values "
        "that it recorded, and run without the variables that are new. Another --out starts afresh."
    )
    added = tuple(name for name in changed if name not in first)
    program = request.program and replace(
        request.program, env={**request.program.env, **dict.fromkeys(added)}
    )
    return replace(
        request,
        env=first,
        program=program,
        resources=replace(request.resources, unset_variables=added),
        warnings=(*request.warnings, warning),
    )
