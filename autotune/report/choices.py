"""The configs that a reader of the report can select, each with its figures and its text to copy."""

import math
from typing import Any

from autotune.errors import InputError
from autotune.files import dump_yaml
from autotune.knobs.config import Config
from autotune.knobs.knob import spell_value
from autotune.predictor.assumptions import assumptions
from autotune.predictor.predict import predict_configs
from autotune.records.best import BEST_FILE, Best
from autotune.records.result import Point
from autotune.records.study import Study
from autotune.report import wording
from autotune.report.stages import layer_names, stage_rows
from autotune.storage.choose import TRIAL_PREFIX, as_best
from autotune.trainers.draft import comment, shell_exports
from autotune.trainers.export import able_targets, export_legal, script_changes
from autotune.trainers.registry import BUILTIN, DEFAULT, TARGETS

# Past this many points, only those with a name get the text for every trainer. Others get their command.
MOST_IN_FULL = 24
MOST_WITH_TEXT = 200  # Past this many points, one that is off the front gets only its commands.
KNOBS_TAB, DIFF_TAB = "Knobs", "Changes to your script"
ALWAYS_LISTED = ("use_distributed_optimizer", "grad_reduce_in_fp32")  # Megatron-Core's defaults differ.


def tabs(study: Study) -> dict[str, str]:
    """Maps each tab's title to the value of `export --to` that gives its text."""
    target = study.setup.target
    trainers = {TARGETS[name].title: name for name in sorted(TARGETS, key=lambda name: name != target)}
    first = {TARGETS[target].title: target} if target else {}
    diff = {DIFF_TAB: target} if target and study.setup.user_arguments else {}
    return diff | first | {KNOBS_TAB: BUILTIN.name} | trainers | {BEST_FILE: BUILTIN.name}


def plot_data(study: Study) -> dict[str, Any]:
    setup, recommendation = study.setup, study.recommendation
    winner = recommendation.winner
    best = Best.of_winner(study) if winner else None
    named = {point.config: name for name, point in reversed(recommendation.named.items())}
    front = study.front_numbers
    searched = {trial.config: trial for trial in study.trials if trial.searched}
    budgets = _budgets(study)
    least_budgets = {choice.config: choice.least_budget_gib for choice in reversed(study.by_budget)}
    shown: dict[Config, Point] = {}
    for point in (*study.points, *recommendation.named.values(), *study.by_budget):
        shown.setdefault(point.config, Point(config=point.config, result=point.result))
    every_text = len(shown) <= MOST_IN_FULL and study.trial_limit is None

    drawn = [] if setup.cannot_predict else [config for config, point in shown.items() if point.result.ok]
    predictions = (
        dict(zip(drawn, predict_configs(setup.job, drawn, setup.software), strict=True)) if drawn else {}
    )

    def selector(config: Config) -> str:
        if winner and config == winner.config:
            return ""
        if config in named or config in front:
            return f"--point {named.get(config) or front[config]}"
        if config in searched:
            return f"--point {TRIAL_PREFIX}{searched[config].number}"
        return f"--memory-budget {budgets[config]:.12g}GiB"

    def plotted(point: Point) -> dict[str, Any]:
        config, result, trial = point.config, point.result, searched.get(point.config)
        if selector(config).startswith("--memory-budget"):
            point = point.but(result=result.but(memory_budget_gib=round(budgets[config], 4)))
        in_full = every_text or config in named or not selector(config)
        has_text = in_full or len(shown) <= MOST_WITH_TEXT or config in front or config in budgets
        texts = _texts(study, point, best, in_full) if result.ok and has_text else {}
        projection = result.projection
        return {
            "label": study.label(config),
            "stages": stage_rows(setup.job, config, predictions[config]) if config in predictions else None,
            "caveats": _own_caveats(study, point) if result.ok else [],
            "winsFrom": least_budgets.get(config),
            "knobs": {name: spell_value(value) for name, value in config.changes().items()},
            "speed": result.tokens_per_s_per_gpu,
            "memory": result.peak_memory_gib,
            "bands": projection and [projection.speed_band, projection.memory_band],
            "predicted": [
                (trial.predicted if trial else result).speed,
                (trial.predicted if trial else result).memory,
            ],
            "evidence": wording.evidence(result),
            "mfu": wording.mfu(study, result) if result.ok else None,
            "failure": result.failure and f"{wording.cause(result.failure.cause)}: {result.failure.message}",
            "fits": setup.budget.admits(result),
            "front": front.get(config),
            "trial": trial.number if trial else None,
            "winner": not selector(config),
            "names": [name for name, other in recommendation.named.items() if other.config == config],
            "selector": selector(config),
            "texts": texts if result.ok else None,
        }

    return {
        "points": [plotted(point) for point in shown.values()],
        "byBudget": [
            [choice.least_budget_gib, list(shown).index(choice.config)] for choice in study.by_budget
        ],
        "trials": _timed_trials(study, list(shown)),
        "layers": layer_names(setup.job),
        "budget": setup.budget.memory_gib,
        "card": setup.job.gpu.memory_gib,
        "measured": setup.backend != "predict",
        "evidence": setup.evidence,
    }


def _own_caveats(study: Study, point: Point) -> list[str]:
    """Returns what a reader who takes this config, and not the winner, must know about it."""
    job, config = study.setup.job, point.config
    lines = [wording.host_need(point.result), wording.proxy_figures(study, config).replace("`", "")]
    if point.result.evidence == "predicted":
        lines += assumptions(job, config)
    return [*filter(None, lines), *config.precision_warnings(job)]


def _timed_trials(study: Study, shown: list[Config]) -> list[dict[str, Any]]:
    """Lists the figures of the trials table. A trial counts as the best so far only if it did not lose."""
    winner = study.recommendation.winner
    timed = [t for t in study.trials if t.result.speed and t.role != "check" and t.config in shown]
    own = max((t.result.speed for t in timed if winner and t.config == winner.config), default=0)
    return [
        {
            "number": trial.number,
            "point": shown.index(trial.config),
            "speed": trial.result.speed,
            "counts": trial.result.speed <= own and study.setup.budget.admits(trial.result),
        }
        for trial in timed
    ]


def _budgets(study: Study) -> dict[Config, float]:
    """Maps each config that wins under some budget to such a budget, as round a number as possible."""
    choices, found = study.by_budget, {}
    ends = [*(choice.least_budget_gib for choice in choices[1:]), study.setup.job.gpu.memory_gib]
    for choice, end in zip(choices, ends, strict=False):
        rounded = (math.ceil(choice.least_budget_gib * 10**digits) / 10**digits for digits in range(5))
        found[choice.config] = next((gib for gib in rounded if gib < end), choice.least_budget_gib)
    return found


def _texts(study: Study, point: Point, winner: Best | None, in_full: bool) -> dict[str, dict[str, Any]]:
    """Maps each tab's title to what `autotune export` prints for the point."""
    target = study.setup.target or [*able_targets(study.setup.job), DEFAULT][0].name
    best, caveats = as_best(study.setup, point, winner)
    notes = [*caveats, *best.warnings, *best.config.precision_warnings(best.job)]
    texts = {KNOBS_TAB: {"text": _knobs_text(best), "notes": notes}}
    for name in TARGETS if in_full else [target]:
        try:
            exported = export_legal(best, name, caveats)
        except InputError as refusal:
            texts[TARGETS[name].title] = {"text": "", "notes": [str(refusal)]}
            continue
        texts[TARGETS[name].title] = {"text": exported.text, "notes": exported.warnings}
        if name == target and study.setup.user_arguments:
            texts[DIFF_TAB] = {"text": script_changes(best, exported), "notes": exported.warnings}
    if in_full:
        exported = export_legal(best, BUILTIN.name, caveats)
        texts[BEST_FILE] = {"text": exported.text, "notes": exported.warnings}
    return texts


def _knobs_text(best: Best) -> str:
    listed = {*best.config.changes(), *ALWAYS_LISTED}
    knobs = {name: value for name, value in best.config.to_dict().items() if name in listed}
    return comment(["All other knobs keep their defaults.", *shell_exports(best)]) + dump_yaml(knobs)
