"""The files that a study leaves in its folder."""

from pathlib import Path

from autotune.best import BEST_FILE, FRONT_FILE, Best, Front, to_yaml
from autotune.exports import TARGETS, export
from autotune.files import write_atomic
from autotune.record import Study
from autotune.report import render_report, trials_csv
from autotune.report.wording import caveats
from autotune.study.folder import REPORT_FILE, STUDY_FILE, TRIALS_FILE

_ANSWER_FILES = (BEST_FILE, *(target.filename for target in TARGETS.values()))


def write_outputs(folder: Path, study: Study) -> None:
    setup, winner = study.setup, study.verdict.winner
    write_atomic(folder / STUDY_FILE, study.model_dump_json(indent=1))
    front = Front(
        job=setup.job, stack=setup.stack, user_arguments=setup.user_arguments, points=tuple(study.front)
    )
    write_atomic(folder / FRONT_FILE, to_yaml(front))
    answers = {}
    if winner:
        best = Best.of(setup, winner)
        answers[BEST_FILE] = _header(study) + to_yaml(best)
        if setup.target:
            answers[TARGETS[setup.target].filename] = export(best, setup.target).text
    for name in _ANSWER_FILES:
        if name in answers:
            write_atomic(folder / name, answers[name])
        elif (folder / name).exists():  # the answer to an earlier question must not pass for this one's
            (folder / name).replace(folder / f"{name}.superseded")
    write_report(folder, study)


def written_files(folder: Path) -> list[str]:
    names = (*_ANSWER_FILES, FRONT_FILE, REPORT_FILE, TRIALS_FILE)
    return [name for name in names if (folder / name).exists()]


def write_report(folder: Path, study: Study) -> None:
    write_atomic(folder / TRIALS_FILE, trials_csv(study))
    write_atomic(folder / REPORT_FILE, render_report(study, folder))


def _header(study: Study) -> str:
    """Whoever opens the file without the report still sees its caveats."""
    return "".join(f"# {line}\n" for text in caveats(study) for line in text.splitlines())
