"""Picks a config from a finished study: its winner, or another point of its front."""

from contextlib import suppress
from pathlib import Path

from autotune.errors import InputError, NothingFitsError
from autotune.files import read_mapping
from autotune.records.best import BEST_FILE, FRONT_FILE, Best, Front, load_best, load_front
from autotune.records.result import Point
from autotune.records.study import Setup, Study
from autotune.storage.study_dir import load_study
from autotune.units import format_gib

TRIAL_PREFIX = "trial-"
UNCHECKED = (
    "This is not the study's winner, so it did not get the winner's checks: repeats at the real global "
    "batch, the loss against a plain config, and a checkpoint save and load."
)
NOT_STARTED = "Megatron has not started this config. `autotune predict --trace` does that without a GPU."


def choose(path: Path, point: str | None, memory_budget: str | None) -> tuple[Best, list[str]]:
    """Returns the winner, the named point or the fastest config under a budget, with its caveats."""
    if point is None and memory_budget is None:
        if (path / FRONT_FILE).is_file() and not (path / BEST_FILE).exists():
            raise InputError(
                f"The study in {path} has no winner; its report.html says why. "
                "--point or --memory-budget exports any config of its front."
            )
        return load_best(path), []
    front, winner = _front_and_winner(path)
    folder, name = path if path.is_dir() else path.parent, str(point).strip().lower()
    if memory_budget is not None:
        chosen = _fastest_within(front, winner, _study_of(folder, front), memory_budget)
    elif name.startswith(TRIAL_PREFIX):
        chosen = _of_trial(load_study(folder), name)
    else:
        chosen = _point(front, name)
    return as_best(front, chosen, winner)


def as_best(study: Setup | Front, chosen: Point, winner: Best | None) -> tuple[Best, list[str]]:
    """Returns the point in the form of that study's best.yaml, with its caveats."""
    unchecked = (
        () if chosen.result.backend == "predict" == (winner or chosen).result.backend else (UNCHECKED,)
    )
    warnings = winner.warnings if winner and winner.config == chosen.config else unchecked
    caveats = []
    if winner and winner.start and winner.config != chosen.config:
        caveats.append(NOT_STARTED)
    memory, budget = chosen.result.memory, chosen.result.memory_budget_gib
    limit = min(budget or study.job.gpu.memory_gib, study.job.gpu.memory_gib)
    if memory > limit:
        whose = "the study's budget" if limit == budget else "the GPU's memory"
        caveats.append(f"It needs {format_gib(memory)}, more than {whose} of {format_gib(limit)}.")
    return Best.of(study, chosen).but(warnings=warnings), caveats


def _front_and_winner(path: Path) -> tuple[Front, Best | None]:
    """Reads a study's folder, or either of its YAML files. A study in which nothing fitted has no winner."""
    folder = path if path.is_dir() else path.parent
    if path.is_dir() or "points" in {str(key).lower() for key in read_mapping(path)}:
        front = load_front(path)
    elif not (folder / FRONT_FILE).is_file():
        raise InputError(f"The other points are in the study's {FRONT_FILE}, which is not beside {path}.")
    elif (front := load_front(folder)).job != load_best(path).job:
        raise InputError(f"The {FRONT_FILE} beside {path} is from another job.")
    winner = load_best(folder) if (folder / BEST_FILE).is_file() else None
    return front, winner if winner and winner.job == front.job else None


def _study_of(folder: Path, front: Front) -> Study | None:
    """Returns the study behind this front. The YAML files may have been copied without their study.json."""
    with suppress(InputError):
        study = load_study(folder)
        if study.setup.job == front.job and [p.config for p in study.front] == [
            p.config for p in front.points
        ]:
            return study
    return None


def _of_trial(study: Study, name: str) -> Point:
    worked = {point.config: point for point in study.points if point.result.ok}
    for trial in study.trials:
        if name == f"{TRIAL_PREFIX}{trial.number}" and trial.config in worked:
            return worked[trial.config]
    raise InputError(f"--point {name} names no config that worked in the search. trials.csv lists them.")


def _point(front: Front, name: str) -> Point:
    points = {str(number): point for number, point in enumerate(front.points, start=1)} | front.named
    if name not in points:
        named = f" The study also names: {', '.join(front.named)}." if front.named else ""
        raise InputError(
            f"--point {name} is not on the front, which has points 1 to {len(front.points)}.{named}"
        )
    return points[name]


def _fastest_within(front: Front, winner: Best | None, study: Study | None, memory_budget: str) -> Point:
    budget = front.job.budget_gib(memory_budget)
    safer = [p for name, p in front.named.items() if name != "baseline" and p.result.evidence != "predicted"]
    fitting = [point for point in (*front.points, *safer) if point.result.memory <= budget]
    # Under a tighter budget that it still meets, the winner has already beaten every rival.
    if winner and winner.result.memory <= budget <= (winner.result.memory_budget_gib or 0):
        fitting = [Point(config=winner.config, result=winner.result)]
    if study:  # study.json knows the true winner under every budget
        choices = [choice for choice in study.by_budget if choice.least_budget_gib <= budget]
        fitting = [Point(config=choice.config, result=choice.result) for choice in choices[-1:]]
    if not fitting:
        leanest = min((point.result.memory for point in front.points), default=None)
        needs = f"The leanest needs {format_gib(leanest)}." if leanest else "The front is empty."
        raise NothingFitsError(
            f"No point of this study fits {format_gib(budget)}. {needs} "
            "A new study with that --memory-budget may find a leaner one."
        )
    chosen = max(fitting, key=lambda point: point.result.speed)
    return chosen.but(result=chosen.result.but(memory_budget_gib=round(budget, 4)))
