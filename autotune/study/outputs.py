"""Writes the files that a study leaves in its folder."""

from pathlib import Path

from autotune.files import write_atomic
from autotune.records.best import BEST_FILE, FRONT_FILE, Best, front_of, to_yaml
from autotune.records.study import Study
from autotune.report import wording
from autotune.report.page import render_report
from autotune.report.spreadsheet import trials_csv
from autotune.storage.study_dir import ANSWER_FILES, REPORT_FILE, RESULT_FILES, STUDY_FILE, TRIALS_FILE
from autotune.trainers.draft import comment
from autotune.trainers.export import export, write_export
from autotune.trainers.registry import TARGETS
from autotune.trainers.resume_notes import harm_warnings


def write_outputs(folder: Path, study: Study) -> None:
    setup, winner = study.setup, study.recommendation.winner
    write_atomic(folder / STUDY_FILE, study.model_dump_json(indent=1))
    write_atomic(folder / FRONT_FILE, to_yaml(front_of(study)))
    answers = []
    if winner:
        best = best_of(study)
        write_atomic(folder / BEST_FILE, _header(study) + to_yaml(best))
        answers.append(BEST_FILE)
        if setup.target:
            answers.append(TARGETS[setup.target].filename)
            write_export(folder / answers[-1], export(best, setup.target))
    for name in ANSWER_FILES:
        if name not in answers and (folder / name).exists():  # it is left from an earlier search
            (folder / name).replace(folder / f"{name}.superseded")
    write_report(folder, study)


def best_of(study: Study) -> Best:
    """Returns the winner, with every warning that must accompany its config."""
    best = Best.of_winner(study)
    return best.but(warnings=(*harm_warnings(best), *best.warnings))


def written_files(folder: Path) -> list[str]:
    return [name for name in RESULT_FILES if (folder / name).exists()]


def write_report(folder: Path, study: Study) -> None:
    write_atomic(folder / TRIALS_FILE, trials_csv(study))
    write_atomic(folder / REPORT_FILE, render_report(study, folder))


def _header(study: Study) -> str:
    """Returns best.yaml's opening comment, so that a reader without the report sees its caveats and gain."""
    others = [
        f"{name}: {wording.describe(point, study)}" for name, point in wording.other_choices(study).items()
    ]
    return comment([*wording.caveats(study), wording.comparison(study), *others])
