"""Renders report.html, a single file that holds its own styles, scripts and data."""

import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from autotune import units
from autotune.knobs.config import Config
from autotune.knobs.kernels import kernels_of
from autotune.predictor.predict import predict_config
from autotune.records.protocol import LOG_FILE
from autotune.records.result import Point
from autotune.records.study import Setup, Study, Trial
from autotune.report import wording
from autotune.report.choices import plot_data, tabs
from autotune.report.knob_effects import knob_effects
from autotune.report.why import limits, steps_to_winner
from autotune.storage.lock import held_since
from autotune.trials.files import TRACE_FILE

# The ends of failed trials' logs travel with the page, up to this much in all.
LOG_TAIL_BYTES = 3000
ALL_LOG_BYTES = 600_000


class Breakdown(NamedTuple):
    title: str
    evidence: str
    unit: str
    parts: dict[str, list[float]]  # each part's size for the winner, then the baseline


def render_report(study: Study, folder: Path, *, live: str = "", bare: bool = False) -> str:
    """Returns the page. The dashboard passes the study's version as `live`. A `bare` page has no scripts."""
    winner, baseline = study.recommendation.winner, study.recommendation.baseline
    compared = [point for point in (winner, baseline) if point] if winner else [study.recommendation.leanest]
    listed = (*study.trials, *study.by_budget, *study.recommendation.named.values())
    return template("report.html").render(
        study=study,
        setup=study.setup,
        kernels=kernels_of(winner.config if winner else Config(), study.setup.job, study.setup.software),
        recommendation=study.recommendation,
        live=live,
        bare=bare,
        status=wording.status(study, has_driver=held_since(folder) is not None),
        tabs=tabs(study),
        front_numbers=study.front_numbers,
        terms=wording.legend([point.config for point in listed]),
        breakdowns=_breakdowns(study, [point for point in compared if point]) if any(compared) else [],
        steps=steps_to_winner(study),
        limits=limits(study),
        effects=knob_effects(study, winner) if winner and winner.result.speed else [],
        log_tails=_log_tails(study, folder),
        files={trial.number: trial_files(study.setup, trial, folder) for trial in study.trials},
        data=plot_data(study),
    )


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(gib=units.format_gib, seconds=units.format_seconds, speed=wording.speed)
    environment.filters.update(code=_with_code, signed_gib=units.signed_gib)
    # Read as a file, since importing plotly takes longer than the rest of the report.
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    return environment.get_template(name, globals={"words": wording, "plotly": Markup(plotly)})


def _with_code(text: str) -> Markup:
    """Turns the backticks that messages put around names into code tags."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _breakdowns(study: Study, points: list[Point]) -> list[Breakdown]:
    def side_by_side(columns: list[dict[str, float]]) -> dict[str, list[float]]:
        names = dict.fromkeys(name for column in columns for name, size in column.items() if size)
        return {name: [column.get(name, 0.0) for column in columns] for name in names}

    predictions = [predict_config(study.setup.job, point.config, study.setup.software) for point in points]
    breakdowns = [
        Breakdown(
            "Memory at the peak", "predicted", "gib", side_by_side([p.memory_gib for p in predictions])
        ),
        Breakdown(
            "Time in a step, as a mean over the GPUs",
            "predicted",
            "seconds",
            side_by_side([p.time_s for p in predictions]),
        ),
    ]
    if study.setup.cannot_predict:
        breakdowns = []
    profiles = [point.result.profile_s for point in points if sum(point.result.profile_s.values())]
    if points[0].result.profile_s:  # Shares are shown, since the profiled steps differ in length.
        shares = [{name: s / sum(profile.values()) for name, s in profile.items()} for profile in profiles]
        breakdowns.append(Breakdown(_profile_title(study, points), "measured", "share", side_by_side(shares)))
    return breakdowns


def _profile_title(study: Study, points: list[Point]) -> str:
    """Says whether the step was short, which overstates the pipeline bubble and the optimizer's share."""
    lengths = [
        (point.result.profiled_micro_batches, point.config.micro_batches(study.setup.job))
        for point in points
        if point.result.profile_s and point.result.profiled_micro_batches
    ]
    if all(profiled == whole for profiled, whole in lengths):
        return "Time in the profiled step"
    listed = " and ".join(f"{profiled} of {whole}" for profiled, whole in lengths)
    return f"Time in a short step ({listed} micro batches), which overstates the costs paid once per step"


def trial_files(setup: Setup, trial: Trial, folder: Path) -> dict[str, str]:
    if trial.folder is None:
        return {}
    place = setup.trial_folder(trial.number)  # `trial.folder` could point anywhere if study.json was edited.
    names = {"log": LOG_FILE, "trace": TRACE_FILE}
    return {label: f"{place}/{name}" for label, name in names.items() if (folder / place / name).is_file()}


def _log_tails(study: Study, folder: Path) -> dict[int, str]:
    logs = {
        t.number: log
        for t in study.trials
        if t.result.failure and (log := trial_files(study.setup, t, folder).get("log"))
    }
    size = min(LOG_TAIL_BYTES, ALL_LOG_BYTES // max(len(logs), 1))
    tails = {}
    for number, log in logs.items():
        with (folder / log).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - size))
            tails[number] = wording.printable(file.read().decode(errors="replace"))
    return tails
