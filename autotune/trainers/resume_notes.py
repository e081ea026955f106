"""The notes and warnings about the user's checkpoint, for the terminal, the report and every export."""

from collections.abc import Iterator, Mapping

from autotune.knobs.checkpoints import DESCRIPTIONS
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.experts import drops_tokens
from autotune.records.best import Best
from autotune.records.result import NEGLIGIBLE_GAIN
from autotune.records.resume import Checkpoint, Gain, Resume
from autotune.records.study import Setup
from autotune.trainers.arguments import Arguments
from autotune.trainers.draft import untouched_knobs
from autotune.trainers.read_checkpoint import checkpoint_of
from autotune.trainers.registry import adapter_of
from autotune.trainers.values.flags import parse
from autotune.trainers.values.knobs import read_knobs
from autotune.trainers.values.others import LAYOUT_FLAGS


def holding_notes(answer: Setup | Best) -> list[str]:
    """Says which knobs were held and why, what that costs, and how to free them."""
    resume, given = answer.resume, Arguments(answer.user_arguments)
    if resume is None:
        return []
    notes = list(_for_checkpoint(resume, resume.checkpoint)) if resume.checkpoint else []
    if resume.checkpoint is None and ("--load" in given or "--save" in given):
        notes.append(
            "No checkpoint has to resume, so no knob is held for one. Use the answer from your run's "
            "first step: it may not resume a checkpoint that was saved with other settings."
        )
    if resume.checkpoint and (kept := ", ".join(flag for flag in LAYOUT_FLAGS if flag in given)):
        notes.append(f"The export keeps {kept}, because your checkpoint depends on it.")
    if resume.held_for_routing:
        notes.append(
            "Your experts drop the tokens beyond their capacity. So that the same tokens are dropped, these "
            f"keep your values: {_listed(resume.held_for_routing)}."
        )
    return notes


def _for_checkpoint(resume: Resume, checkpoint: Checkpoint) -> Iterator[str]:
    if not resume.held:
        return
    described = DESCRIPTIONS[checkpoint.format]
    source = (
        f"Your checkpoint in {checkpoint.folder} has {described}."
        if checkpoint.inspected
        else f"Your run may load a checkpoint from {checkpoint.folder}, which autotune could not read. Going "
        f"by your arguments, it has {described}."
    )
    yield f"{source} So that it resumes, these keep your values: {_listed(resume.held)}."
    yield f"If no checkpoint has to resume, --new-run frees them.{_gain(resume.as_new_run)}"
    if how := adapter_of(checkpoint.trainer).resave_options.get(checkpoint.format):
        folder = "NEW_FOLDER/torch_dist" if checkpoint.format == "torch weights" else "NEW_FOLDER"
        yield (
            f"To free the layout and keep your progress, launch your run once with {how}. Then load {folder} "
            f"as a torch_dist checkpoint, and tune again.{_gain(resume.if_resaved)}"
        )


def _gain(gain: Gain | None) -> str:
    if gain is None:
        return ""
    if gain.speed is None:
        return f" Then `{gain.config}` is predicted to fit."
    if gain.speed < NEGLIGIBLE_GAIN:
        return " That is predicted to gain nothing."
    return f" That is predicted to be {gain.speed:.1%} faster, with `{gain.config}`."


def _listed(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def as_launched(best: Best) -> Config:
    """Returns the config with the user's values back in the held knobs that trials could not follow."""
    checkpoint = checkpoint_of(best)
    needed = checkpoint.needs(best.job) if checkpoint else {}
    return best.config.but(**{name: value for name, value in needed.items() if name in untouched_knobs(best)})


def harm_warnings(best: Best) -> list[str]:
    """Warns if the config would harm the user's run. Only --fix or an earlier release gives such a config."""
    return [*_broken_resume(best), *_other_tokens_dropped(best)]


def _other_tokens_dropped(best: Best) -> list[str]:
    if not (best.user_arguments and drops_tokens(best.job)):
        return []
    changed = best.config.changes(read_knobs(parse(best.user_arguments), best.job.model))
    names = ", ".join(name for name in changed if KNOBS[name].groups_tokens)
    warning = f"This config changes {names}, and so which tokens your experts drop. It trains another model."
    return [warning] if names else []


def _broken_resume(best: Best) -> list[str]:
    checkpoint = checkpoint_of(best)
    broken = checkpoint.broken_by(best.job, as_launched(best)) if checkpoint else []
    if not (checkpoint and broken):
        return []
    remedy = (
        "An earlier release chose it without regard to checkpoints. Run the study's command again for a "
        "config that resumes."
        if best.resume is None
        else "Use it only for a new run."
    )
    return [
        f"DO NOT RESUME the checkpoint in {checkpoint.folder} with this config, which changes "
        f"{', '.join(broken)}. The checkpoint will not resume: it may fail to load, or load wrongly without "
        f"any error. {remedy}"
    ]
