"""Reports which steps a run in the sandbox skipped, and whether training needs one of them."""

import filecmp
import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.capture.policy import CapturePolicy
from autotune.capture.processes import Launch
from autotune.capture.programs import LAUNCHER, launches_elsewhere
from autotune.capture.setup_steps import SetupSteps
from autotune.capture.steps import PLACEHOLDERS, Line, Step
from autotune.trainers.arguments import Arguments, flag_name, flag_values
from autotune.trainers.captured import Captured, SkippedStep
from autotune.units import format_count

MOST_LISTED = 15
RUN_SETUP = "--run-setup really runs the steps before the launcher, and never those after it."
_FILE_TOOLS = ("rm", "rmdir", "mkdir", "cp", "mv", "ln", "tee", "touch", "chmod", "find", "tar", "truncate")
_SCRIPT, _VERB = re.compile(r"[\w./-]+\.(py|sh|sbatch|slurm)"), re.compile(r"[a-z]{2,12}")
_INPUT_FLAG = re.compile(
    r"--((\w+-)?data-(args-)?path|dataset|vocab-file|merge-file|tokenizer-model|pretrained-checkpoint)"
)


def steps_before_launcher(policy: CapturePolicy) -> list[Step]:
    """Returns the steps that were skipped, or whose changes were discarded, in the script's order."""
    launch = _tuned_launch(policy)
    job = launch.step.job if launch else None

    def is_earlier(step: Step) -> bool:
        if not launch:
            return True
        ours, line = launch.step.line, step.line.position
        if ours.comes_after(line) or line == ours.position[: len(line)]:  # The second is a redirect of it.
            return True
        on_its_line = [number for number, _ in line] == [number for number, _ in ours.position]
        return on_its_line and (step in policy.steps[: launch.steps_before] or step.words[:1] == ["tee"])

    return [
        step
        for step in policy.steps
        if step not in (job, launch and launch.step)
        and (step.line.position or not policy.last_line.position)  # Others are a login shell's profile's.
        and (step.job in (None, job) or not launch)
        and is_earlier(step)
        and (not step.was_started or step.is_destructive or _lasting_files(step, policy))
    ]


def _tuned_launch(policy: CapturePolicy) -> Launch | None:
    """A launch that ended well without a report was only a step, such as `torchrun prepare.py`."""
    return next((one for one in policy.launches[-1:] if policy.is_captured or one.status != 0), None)


def _lasting_files(step: Step, policy: CapturePolicy) -> list[str]:
    """Leaves out a temporary file that the step removed again."""
    return [file for file in step.written if policy.shadow.visible(file) != file]


def setup_steps(policy: CapturePolicy, status: int | None) -> SetupSteps | None:
    """Returns None unless some step is known to come before every line that may start the training."""
    launch, steps = _tuned_launch(policy), steps_before_launcher(policy)
    launchers = [one.step.line for one in policy.launches if one is launch or one.is_certain]
    if not launch and status != 0:  # The script may have stopped for want of a skipped step.
        launchers += _written_launchers(policy)
    if not launchers:
        return None
    launchers += [step.line for step in steps if launches_elsewhere(step.words)]
    setup = SetupSteps(tuple(launchers), frozenset(step.line for step in steps))
    included = [step for step in steps if setup.includes(step.line, step.job)]
    if launch:
        written = frozenset(file for step in included for file in step.written)
        script = launch.command.script_and_flags[0]
        setup = replace(setup, finished_files=written - launch.open_files, training_script=script)
    return setup if included or policy.is_captured else None


def _written_launchers(policy: CapturePolicy) -> Iterator[Line]:
    """Yields the first line of each script that names a launcher, outside a comment."""
    for file, called_at in policy.scripts.items():
        with suppress(OSError):
            lines = Path(policy.shadow.visible(file)).read_text(errors="replace").split("\n")
            for number, line in enumerate(lines, start=1):
                if LAUNCHER.search(line.partition("#")[0]):
                    while number > 1 and lines[number - 2].endswith("\\"):
                        number -= 1
                    yield Line((*called_at, (number, "")))
                    break


def advice_on_other_launcher(policy: CapturePolicy) -> str | None:
    """Explains a skipped program that would have started the training where the probe cannot follow."""
    return next(filter(None, (launches_elsewhere(step.words) for step in reversed(policy.steps))), None)


def with_findings(captured: Captured, policy: CapturePolicy) -> Captured:
    steps, launch = steps_before_launcher(policy), policy.launches[-1]
    notes = _real_steps_note(policy)
    if steps:
        count = format_count(len(steps), "step", "steps")
        notes.append(_listing(f"Capture changes nothing, so it skipped {count} with side effects:", steps))
    if relied_on := [step for step in steps if step.was_relied_on]:
        title = "The script uses the results of these skipped steps, so its real flags may differ:"
        notes.append(f"{_listing(title, relied_on)}\n{RUN_SETUP}")
    if others := policy.later_launches:
        places = ", ".join(dict.fromkeys(other.step.line.place or "the command" for other in others))
        where = f", at {launch.step.line.place}" if launch.step.line.place else ""
        notes.append(
            f"The script has {len(others) + 1} launches. The first is tuned{where}, and not what follows at "
            f"{places}. To tune another, pass a script that launches only that one."
        )
    return captured.but(
        skipped=tuple(SkippedStep(place=step.line.place, command=step.command) for step in steps),
        notes=tuple(notes),
        lacks=tuple(
            f"Training needs {what} from a step that was skipped, {_named(step)}. {RUN_SETUP}"
            for what, step in dict(_lacks(captured, policy, steps)).items()
        ),
    )


def _lacks(captured: Captured, policy: CapturePolicy, steps: Sequence[Step]) -> Iterator[tuple[str, Step]]:
    """Yields each thing that a trial would not find, with the step that makes it."""
    for name, value in captured.env.items():
        if found := PLACEHOLDERS.search(value or ""):
            yield f"the value of {name}", policy.steps[int(found[1])]
    made = {file: step for step in steps for file in _lasting_files(step, policy)}
    files = {file: step for file, step in made.items() if _differs_in_shadow(file, policy)}
    if not Path(captured.cwd).is_dir() and captured.cwd in made:
        yield f"its working folder {captured.cwd}", made[captured.cwd]
    for flag in Arguments(captured.arguments).flags:
        for value in flag_values(flag) if flag[0].startswith("--") else flag:
            path = os.path.realpath(Path(captured.cwd, value[:1000]))
            if path in files:
                yield value, made[path]
            elif _INPUT_FLAG.fullmatch(flag_name(flag)) and not glob.glob(glob.escape(path) + "*"):  # noqa: PTH207
                yield from ((value, step) for step in steps if _may_make(step, value))
                yield from ((value, step) for file, step in files.items() if file.startswith(path))


def _differs_in_shadow(path: str, policy: CapturePolicy) -> bool:
    copy = Path(policy.shadow.visible(path))
    if not (copy.is_file() and copy.stat().st_size) or path in policy.launches[-1].open_files:
        return False
    return not (Path(path).is_file() and filecmp.cmp(path, copy, shallow=False))


def _may_make(step: Step, value: str) -> bool:
    """`--output-prefix data/wiki` makes `data/wiki_text_document`."""
    words = (word.rpartition("=")[2] for word in step.words[1:])
    makes_files = bool(step.words) and Path(step.words[0]).name not in ("mkdir", "rm")
    is_weight = value.replace(".", "").isdecimal()
    return makes_files and not is_weight and any(len(word) > 2 and value.startswith(word) for word in words)


def after_failure(policy: CapturePolicy, output: str, clues: str, ran_setup: bool) -> Iterator[str]:
    """Names the skipped step that the failure points to, or else lists them all."""
    yield from _real_steps_note(policy)
    # The script did see what a step wrote to the shadow, so such a step is not the cause.
    steps = [step for step in steps_before_launcher(policy) if step.is_destructive or not step.was_started]
    if not steps:
        return
    needed = [policy.steps[int(number)] for number in PLACEHOLDERS.findall(clues)]
    paths = set(re.findall(r"[\w.-]*[\w][./_][\w./-]+", output))
    needed += [step for step in steps if any(_may_make(step, path) for path in paths)]
    if needed:
        yield f"It seems to need a step that was skipped, {_named(needed[0])}."
    else:
        yield _listing("It may need one of the steps that were skipped for their side effects:", steps)
    if not ran_setup:
        yield RUN_SETUP


def _real_steps_note(policy: CapturePolicy) -> list[str]:
    return [_listing("--run-setup ran these steps:", policy.real_steps)] if policy.real_steps else []


def _named(step: Step) -> str:
    return f"`{_shortened(step)}`" + (f" at {step.line.place}" if step.line.place else "")


def _shortened(step: Step) -> str:
    """Any argument may be a password, so only those of the file tools are shown, and a script's name."""
    shown = step.command
    if step.words and Path(step.words[0]).name not in _FILE_TOOLS:
        name, *rest = step.words
        named = [word for word in rest if _SCRIPT.fullmatch(word)] or filter(_VERB.fullmatch, rest[:1])
        words = [Path(name).name, *list(named)[:1]]
        shown = shlex.join(words) + (" ..." if len(words) < len(step.words) else "")
    return shown if len(shown) <= 120 else shown[:120].rpartition(" ")[0] + " ..."


def _listing(title: str, steps: Sequence[Step]) -> str:
    lines = [f"  {step.line.place or 'command'}: {_shortened(step)}" for step in steps[:MOST_LISTED]]
    more = [f"  and {len(steps) - MOST_LISTED} more"] if len(steps) > MOST_LISTED else []
    return "\n".join([title, *lines, *more])
