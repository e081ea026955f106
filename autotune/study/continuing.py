"""Finds the stored study that a command continues, and keeps its new trials comparable with its old ones."""

import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.job.software import STANDIN_KERNELS
from autotune.records.study import Setup, Study
from autotune.redaction import is_secret_flag
from autotune.request import resolve
from autotune.search.problem import basic_setup
from autotune.search.request import Request
from autotune.storage.identity import default_folder
from autotune.storage.study_dir import load_study

_ENGINE = "transformer-engine"


def folder_of(request: Request) -> Path:
    out = request.options.out
    return Path(out).expanduser() if out else default_folder(basic_setup(request))


def as_first_asked(request: Request) -> Request:
    """Returns the request as the study that it continues first read it, if there is such a study.

    The study may have begun in another interpreter, or under a release that read the command differently.
    Either gives another digest in the folder's name, so folders that differ only in the digest are tried.
    """
    options, usual = request.options, folder_of(request)
    similar = Path().glob(usual.name.rpartition("-")[0] + "-*")
    may_switch = not (options.python or options.command) and request.resources.backend != "predict"
    for folder in [usual] if usual.exists() or options.out else sorted(similar):
        # If the study is damaged or its interpreter is gone, `check_folder` reports it later.
        with suppress(AutotuneError):
            stored, earlier = load_study(folder).setup, request
            now = request.resources
            if may_switch and stored.python != now.python and stored.backend == now.backend:
                earlier = resolve(replace(options, python=stored.python or sys.executable))
            earlier = _with_stored_script(
                _on_stored_layers(replace(earlier, options=options), stored), stored
            )
            if folder_of(earlier) == folder:
                return earlier
    return request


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
    return replace(request, resources=resources).drop_unsupported_knobs(resources.software)


def _with_stored_script(request: Request, stored: Setup) -> Request:
    """An earlier release took flags like --hf-token for unknown settings, which changed its seeding."""
    ours, theirs = request.script, stored.script
    if not (ours and theirs) or ours.unmodelled == theirs.unmodelled:
        return request
    if tuple(filter(None, map(_without_secret_flags, theirs.unmodelled))) != ours.unmodelled:
        return request
    warning = (
        "When this study began, your secret flags were taken for model settings, so it keeps your layout. "
    )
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
    """Restores the study's environment, since other allocator or NCCL settings would change the figures."""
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
        return request.with_warning(warning)
    warning = (
        f"The environment has changed since this study began ({', '.join(changed)}). Trials keep the values "
        "that it recorded, and run without the variables that are new. Another --out starts afresh."
    )
    added = tuple(name for name in changed if name not in first)
    program = request.program and replace(
        request.program, env={**request.program.env, **dict.fromkeys(added)}
    )
    resources = replace(request.resources, unset_variables=added)
    return replace(request, env=first, program=program, resources=resources).with_warning(warning)
