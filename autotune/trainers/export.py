"""Writes a tuned config as a file for a trainer, and reads such a file back."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.errors import InputError, unknown_name
from autotune.files import read_text, write_atomic
from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.kernels import kernels_of
from autotune.knobs.knob import spell_value
from autotune.records.best import Best, load_config
from autotune.space.rules import ExtraRules, check_config, refused_now
from autotune.trainers.adapter import Adapter
from autotune.trainers.draft import Export, comment, provenance, shell_exports
from autotune.trainers.registry import TARGETS, TRAINERS
from autotune.trainers.resume_notes import as_launched, harm_warnings, holding_notes


def target_rules(target: str, job: Job) -> ExtraRules:
    """Returns rules that keep a search to the knobs that the trainer can set."""
    trainer = _trainer(target, job)
    return dict(trainer.rules()) | {
        name: [knob.only_default(f"{trainer.title} has no setting for {name}.")]
        for name, knob in KNOBS.items()
        if not (knob.held or trainer.supports(knob))
    }


def export(best: Best, target: str, *, caveats: Iterable[str] = ()) -> Export:
    """Returns `best` as the trainer's file. Warnings, `caveats` among them, are also comments in its text."""
    _trainer(target, best.job)
    check_config(best.job, best.software, best.config)
    return export_legal(best, target, caveats)


def export_legal(best: Best, target: str, caveats: Iterable[str]) -> Export:
    """Exports a config that a study has just found legal, since checking it takes longer than the rest."""
    trainer = _trainer(target, best.job)
    lacking = {
        name: value for name, value in best.config.changes().items() if not trainer.supports(KNOBS[name])
    }
    no_setting = f"{trainer.title} has no setting for " + ", ".join(
        f"{k}={spell_value(v)}" for k, v in lacking.items()
    )
    if not all(KNOBS[name].held or KNOBS[name].speed_only for name in lacking):
        raise InputError(f"{no_setting}. Tune with --target {target} to search only what it can run.")
    # A file with every knob would otherwise overwrite the user's values that trials ran without.
    draft = trainer.render(best.but(config=as_launched(best)) if trainer.writes_every_knob else best)
    own = dict.fromkeys([*harm_warnings(best), *best.warnings])
    warnings = [*caveats, *own, *_evidence_warnings(best), *draft.warnings]
    if lacking:
        warnings.append(f"{no_setting}, which this config was tuned with. Its memory and speed may differ.")
    # The job is on the third line because Python would obey a `coding:` in a model's name on the first two.
    header = [_first_line(trainer), "", *provenance(best), *(f"Warning: {warning}" for warning in warnings)]
    header += holding_notes(best)
    text = comment([*header, "", *draft.usage]) + "\n" + draft.body
    return Export(text, tuple(warnings), draft.diff, draft.companions)


def script_changes(best: Best, exported: Export) -> str:
    """Returns the flags to change in the user's own script, and the variables to set there."""
    if not (variables := shell_exports(best)):
        return exported.diff
    return "\n  ".join([f"{exported.diff}\n\nThe environment that goes with it:", *variables])


def write_export(file: Path, exported: Export) -> None:
    write_atomic(file, exported.text)
    for companion in exported.companions:
        if not (copy := file.with_name(companion.name)).exists():  # the user may have edited an earlier copy
            write_atomic(copy, read_text(companion))


def read_baseline(path: Path, job: Job) -> Config:
    """Returns the config in an export, a best.yaml, or a file of knobs."""
    text = "" if path.is_dir() else read_text(path)
    for trainer in TRAINERS.values():
        if text.startswith(comment([_first_line(trainer)])):
            return trainer.read(text, job)
    return load_config(path)


def _first_line(trainer: Adapter) -> str:
    return f"{trainer.title} settings from autotune."


def able_targets(job: Job) -> list[Adapter]:
    return [trainer for trainer in TARGETS.values() if not trainer.refusal(job)]


def _trainer(target: str, job: Job) -> Adapter:
    trainer = TRAINERS.get(target.strip().lower())
    if trainer is None:
        raise unknown_name("trainer", target, TARGETS)
    if reason := trainer.refusal(job):
        able = " or ".join(f"{each.title} (`{each.name}`)" for each in able_targets(job))
        instead = f" {able} can." if able and (job.lora or job.packed) else ""
        raise InputError(f"{trainer.title} cannot run this job: {reason}{instead}")
    return trainer


def _evidence_warnings(best: Best) -> Iterator[str]:
    if best.result.backend == "cpu":
        yield "This config was tuned on CPU ranks, which says nothing about its speed on GPUs."
        if best.software.standin_kernels:
            yield "Those trials ran plain PyTorch stand-ins in place of Transformer Engine's kernels."
    elif (
        not best.software.transformer_engine
        and not kernels_of(best.config, best.job, best.software).keeps_scores
    ):
        yield (
            "This config was tuned without Transformer Engine, on Megatron's local layers with PyTorch's "
            "fused attention. The trainer's own layers will differ in memory and speed."
        )
    yield from refused_now(best.job, best.software, best.config)
    yield from best.config.precision_warnings(best.job)
    if best.config.moe_token_dispatcher_type == "flex" and best.result.evidence == "predicted":
        yield (
            "The flex dispatcher needs DeepEP installed. Without it, tune with --fix "
            "moe_token_dispatcher_type=alltoall."
        )
        if best.config.moe_flex_dispatcher_backend == "hybridep":
            yield (
                "HybridEP is only in DeepEP's hybrid-ep branch, which must be built with HYBRID_EP_MULTINODE "
                "to reach beyond NVLink. Without it, tune with --fix moe_flex_dispatcher_backend=deepep."
            )
