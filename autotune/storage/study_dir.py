"""The study's folder: its files, and the one job that it belongs to."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.errors import InputError
from autotune.files import read_text, write_atomic
from autotune.job.job import Job
from autotune.records.best import BEST_FILE, FRONT_FILE
from autotune.records.study import STUDY_FORMAT, Setup, Study
from autotune.schema import check_format
from autotune.storage.identity import study_identity
from autotune.storage.journal import Journal, read_trials
from autotune.storage.lock import locked
from autotune.storage.params import Distributions
from autotune.trainers.registry import TARGETS
from autotune.units import MIB

STUDY_FILE = "study.json"
JOURNAL_FILE = "journal.log"
PROXY_JOURNAL_FILE = "proxy-journal.log"
TRIALS_FILE = "trials.csv"
REPORT_FILE = "report.html"
ANSWER_FILES = (BEST_FILE, *(target.filename for target in TARGETS.values()))
RESULT_FILES = (*ANSWER_FILES, FRONT_FILE, REPORT_FILE, TRIALS_FILE)
MAX_STUDY_BYTES = 256 * MIB
_REMEDY = "The command that ran a measured study rebuilds it from the journal."


def journal_file(setup: Setup) -> str:
    """Projections have their own journal, so that none is ever taken for a measurement."""
    return PROXY_JOURNAL_FILE if setup.projects else JOURNAL_FILE


class DamagedStudyError(InputError):
    """study.json is missing or cannot be read."""


def load_study(folder: str | Path) -> Study:
    """Reads the study as its driver last wrote it."""
    file = Path(folder) / STUDY_FILE
    if not file.is_file():
        raise DamagedStudyError(f"{folder} is not a study's folder: it has no {STUDY_FILE}.")
    try:
        document = json.loads(read_text(file, max_bytes=MAX_STUDY_BYTES))
        setup = dict(document["setup"])
    except (InputError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedStudyError(f"{file} is damaged: {error}. {_REMEDY}") from None
    check_format(setup, STUDY_FORMAT, file)
    try:
        return Study.parse(document, file)
    except InputError as error:
        raise DamagedStudyError(f"{error} {_REMEDY}") from None


def check_folder(folder: Path, setup: Setup) -> Study | None:
    """Refuses a folder that holds anything that this study would overwrite or mix with.

    Returns the study that is there already, if there is one.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder.")
    if study := _stored_study(folder, setup):
        stored = study.setup
        theirs, ours = study_identity(stored), study_identity(setup)
        sizes = stored.job.gpu.memory_gib, setup.job.gpu.memory_gib
        if not math.isclose(*sizes, rel_tol=0.02):  # drivers reserve slightly different amounts
            theirs["GPU memory"], ours["GPU memory"] = sizes
        names = sorted((n for n in theirs | ours if theirs.get(n) != ours.get(n)), key=lambda n: n.count("."))
        if names:
            changes = "; ".join(f"{n} was {theirs.get(n)}, now {ours.get(n)}" for n in names[:4])
            raise InputError(f"{folder} holds a different study ({changes}). Choose another --out.")
        return study
    for name in (*RESULT_FILES, JOURNAL_FILE, PROXY_JOURNAL_FILE, "trials", "proxies"):
        if (folder / name).exists():
            raise InputError(f"{folder} holds a {name} that belongs to no study there. Choose another --out.")
    return None


def check_job_of_folder(folder: Path, setup: Setup) -> None:
    """Does `check_folder` from a login node, which cannot know the compute nodes' GPUs and software."""
    if not (folder / STUDY_FILE).exists():
        if not (folder / JOURNAL_FILE).exists():
            check_folder(folder, setup)
        return
    with suppress(DamagedStudyError):
        stored = load_study(folder).setup
        if stored.runs_trials:
            nodes = {name: getattr(stored.job, name) for name in ("gpu", "gpu_type", "gpus_per_node")}
            setup = stored.but(job=setup.job.but(**nodes), script=setup.script)
        else:
            setup = setup.but(backend="cuda")
        check_folder(folder, setup)


def _stored_study(folder: Path, setup: Setup) -> Study | None:
    """Reads study.json. If that is lost or damaged, it uses a journal whose trials ran this very job."""
    try:
        return load_study(folder)
    except DamagedStudyError:
        trials = read_trials(folder / journal_file(setup))
        runs = {(trial.job, trial.result.backend) for trial in trials if trial.searched}
        if runs and all(
            job and _is_same_job(job, setup) and backend == setup.backend for job, backend in runs
        ):
            return Study(setup=setup, trials=tuple(trials))
        if (folder / STUDY_FILE).exists():
            raise
        return None


def _is_same_job(job: Job, setup: Setup) -> bool:
    """An earlier release recorded fewer of the model's settings, none of which bears on a measurement."""
    same_rest = job.but(model=setup.job.model) == setup.job and job.model.name == setup.job.model.name
    return same_rest and study_identity(setup.but(job=job)) == study_identity(setup)


def whole_journal(folder: Path, setup: Setup, knobs: Distributions | None = None) -> Journal:
    """Opens the journal. If it has lost trials that study.json holds, it is first rebuilt from those."""
    file, study = folder / journal_file(setup), load_study(folder)
    known = study.trials if study.setup.projects == setup.projects else ()
    if {trial.number for trial in known} <= {trial.number for trial in read_trials(file)}:
        return Journal(file, setup, knobs)
    rebuilt = file.with_suffix(".rebuilt")
    rebuilt.unlink(missing_ok=True)
    Journal(rebuilt, setup, knobs).restore(known)
    _set_aside(file)
    return Journal(rebuilt.replace(file), setup, knobs)


def _set_aside(file: Path) -> None:
    if file.exists():
        file.replace(f"{file}.damaged")


@contextmanager
def claimed(folder: Path, setup: Setup) -> Iterator[None]:
    """Holds the folder for this study alone."""
    check_folder(folder, setup)
    with locked(folder):
        stored = check_folder(folder, setup)  # another driver may have been there since
        for name in (STUDY_FILE, *RESULT_FILES):
            for leftover in folder.glob(f".{name}.[0-9]*.tmp"):  # left by a killed `write_atomic`
                leftover.unlink()
        try:
            load_study(folder)
        except DamagedStudyError:
            _set_aside(folder / STUDY_FILE)
            write_atomic(folder / STUDY_FILE, (stored or Study(setup=setup)).model_dump_json(indent=1))
        yield
