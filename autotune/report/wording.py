"""The sentences that the terminal, the report and best.yaml share."""

import re
import shlex
from collections.abc import Sequence
from statistics import median

import click

from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.predictor.assumptions import likely_range
from autotune.records.best import Best
from autotune.records.result import Budget, Point, Result
from autotune.records.study import Study
from autotune.report.padding import packing_advice
from autotune.trainers.resume_notes import harm_warnings, holding_notes
from autotune.units import format_count, format_gib


def printable(text: str) -> str:
    """Removes the escape sequences and control codes that a name or a log line may carry."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", "", click.unstyle(text))


def evidence(result: Result) -> str:
    if result.backend == "predict":
        return result.evidence
    place = "CPU ranks" if result.backend == "cpu" else result.device
    if result.evidence == "projected":
        return f"projected from proxies on {place}"
    return f"measured on {place}" + (", extrapolated from short steps" if result.extrapolated else "")


def speed(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if abs(tokens_per_s) >= 100 else f"{tokens_per_s:.3g}"


def figures(result: Result) -> str:
    parts = []
    if result.speed:
        parts.append(f"{speed(result.speed)} tokens/s/GPU")
    if result.peak_memory_gib:
        parts.append(format_gib(result.memory))
    return ", ".join(parts)


def has_mfu(study: Study, result: Result) -> bool:
    """CPU ranks have no known peak rate, and a model that cannot be predicted has no known FLOPs."""
    return bool(result.speed) and result.backend != "cpu" and not study.setup.cannot_predict


def mfu(study: Study, result: Result) -> str:
    """Returns the MFU as text, which is empty if there is none."""
    return f"{study.setup.job.mfu(result.speed):.1%}" if has_mfu(study, result) else ""


def describe(point: Point, study: Study | None = None) -> str:
    label = study.label(point.config) if study else point.config
    if failure := point.result.failure:
        return f"{label} ({cause(failure.cause)})"
    how = "extrapolated" if point.result.extrapolated else point.result.evidence
    return f"{label} ({figures(point.result)}, {how})"


def proxy_figures(study: Study, config: Config) -> str:
    """Says what was really measured for a config whose figures are projected."""
    trial = next((t for t in study.trials if t.config == config and t.searched and t.proxy), None)
    if not (trial and trial.proxy and trial.proxy.result.ok and trial.job):
        return ""
    return (
        f"Its proxy, `{trial.proxy.config}` with {trial.job.model.num_layers} layers on {trial.job.gpus} "
        f"GPUs, was measured at {figures(trial.proxy.result)}."
    )


def cause(name: str) -> str:
    return name.replace("_", " ")


def outcome(result: Result, budget: Budget) -> str:
    if result.failure:
        return cause(result.failure.cause)
    if (result.peak_memory_gib or 0) > budget.memory_gib:
        return "over budget"
    if budget.host_memory_gib and (result.host_memory_gib or 0) > budget.host_memory_gib:
        return "over host budget"
    return "ended early" if result.ended_early else "ok"


def headroom(study: Study, winner: Point) -> str:
    budget_gib, card_gib = study.setup.budget.memory_gib, study.setup.job.gpu.memory_gib
    return (
        f"Its peak is {format_gib(budget_gib - winner.result.memory)} under the budget of "
        f"{format_gib(budget_gib)}, and leaves {format_gib(card_gib - winner.result.memory)} free. "
        + host_need(winner.result)
    ).strip()


def host_need(result: Result) -> str:
    gib = result.host_memory_gib
    return f"It needs {format_gib(gib)} of host memory per node." if gib else ""


def started(study: Study) -> str:
    """Says that Megatron started the winner. If it did not, one of the caveats says so."""
    start = study.recommendation.winner_start
    return printable(str(start)) if start and start.status == "started" else ""


def ties(noise: float) -> str:
    return f"Speeds vary from run to run, so differences under {noise:.1%} count as ties."


def legend(configs: Sequence[Config]) -> list[tuple[str, Knob]]:
    """Lists each word in these configs' short names, with the knob that it stands for."""
    used = {"micro_batch_size", *(name for config in configs for name in config.changes())}
    used -= {name for name in used if KNOBS[name].held and len({getattr(c, name) for c in configs}) == 1}
    words: list[tuple[str, Knob]] = []
    for name, knob in KNOBS.items():
        if name in used and knob.label:
            word = knob.label.format("N" if knob.kind in ("count", "number") else "…")
            # A label such as `:{}` continues the word before it, as in `recompute:block:12`.
            words.append((words[-1][0] + word if word.startswith(":") else word, knob))
    return words


def comparison(study: Study) -> str:
    """Says how the winner compares with the baseline."""
    recommendation = study.recommendation
    winner, baseline = recommendation.winner, recommendation.baseline
    name = "your baseline" if study.setup.baseline_is_users else "the default baseline"
    if study.trial_limit:
        return "The study has not finished, so this is only the best so far."
    if study.stopped_early and winner and (baseline is None or recommendation.keep_baseline):
        return f"{study.stopped_early} This is only the best so far."
    if winner is None or baseline is None:
        return "No baseline ran, so the gain is unknown."
    if baseline.result.failure:
        return f"The gain is unknown, because {name} failed ({cause(baseline.result.failure.cause)})."
    if winner.result.evidence == "traced":
        if recommendation.keep_baseline:
            return "Keep what you have: it fits. Only a study on GPUs can find a faster config."
        return "This config fits, and its speed is unknown. Only a study on GPUs can find the fastest."
    predicted = winner.result.evidence == "predicted"
    if recommendation.keep_baseline:
        how = study.setup.evidence
        surely = "measurably" if how == "measured" else f"{how} to be noticeably"
        nothing = "Keep what you have: nothing" if study.setup.baseline_is_users else "Nothing"
        keep = f"{nothing} is {surely} faster than {name}."
        saved_gib = baseline.result.memory - winner.result.memory
        if winner.config == baseline.config:
            return keep
        leaner = f" and needs {format_gib(saved_gib)} less" if saved_gib > 0 else ""
        return f"{keep} The winner ties with it{leaner}."
    gain = recommendation.gain or 0.0
    change = f"{abs(gain):.1%} {'faster' if gain >= 0 else 'slower'} than {name}"
    if study.setup.ran_out_of_memory:
        change += ", which ran out of memory. This is the smallest change that frees enough"
    elif not study.setup.budget.admits(baseline.result):
        change += ", which is over the budget"
    elif baseline not in study.points:
        change += ", which --fix or --target rules out"
    elif abs(gain) <= recommendation.noise:
        change += f", which is within the noise of {recommendation.noise:.1%}"
    repeated = {trial.config for trial in study.trials if trial.role == "repeat" and trial.result.ok}
    if not (predicted or winner.config in repeated):
        change += ", from one short trial of each"
    elif not (predicted or baseline.config in repeated):
        change += "; the baseline ran only one short trial"
    return (
        f"{change}."
        if study.setup.evidence == "measured"
        else f"{study.setup.evidence.title()} to be {change}."
    )


def status(study: Study, has_driver: bool) -> str:
    if study.stopped_early:
        return f"{study.stopped_early} The same command continues it."
    if study.trial_limit is None:
        trials = format_count(len(study.trials), "trial", "trials")
        return f"The search stopped because {study.recommendation.stopped_because}. {trials} ran in all."
    done = f"{min(study.searched, study.trial_limit)} of {study.trial_limit} trials"  # confirming may add one
    if not has_driver:
        return f"autotune stopped after {done}, before the study had finished. The same command continues it."
    own = [trial for trial in study.trials if trial.search_id == study.setup.search_id]
    confirming = study.searched >= study.trial_limit or (own and own[-1].role in ("repeat", "check"))
    return f"Running, {done}{', now confirming' if confirming else ''}; best so far."


def prediction_errors(study: Study) -> dict[str, str]:
    """Says how far the uncorrected predictions of speed and of memory were from the trials."""
    first = {trial.config: trial.predicted for trial in study.trials if trial.searched}
    pairs = [(first[point.config], point.result) for point in study.points if point.result.ok]
    sentences = {}
    for name in ("speed", "memory") if pairs else ():
        errors = [getattr(predicted, name) / getattr(result, name) - 1 for predicted, result in pairs]
        sentences[name] = (
            f"Off by {median(errors):+.1%} at the median, and {max(errors, key=abs):+.1%} at worst."
        )
    return sentences


def other_choices(study: Study) -> dict[str, Point]:
    titles = {"baseline": "Baseline", "safer": "Safer (more headroom)", "fp32": "At full precision"}
    titles["faster"] = "Faster (a larger change)"
    return {titles[name]: point for name, point in study.recommendation.named.items()}


def not_tried(study: Study) -> list[str]:
    """Lists what a production run does that no trial of the winner has done."""
    winner = study.recommendation.winner
    if winner is None:
        return []
    missing = [check.name for check in study.recommendation.winner_checks if check.status == "not tried"]
    repeated = any(finalist.config == winner.config for finalist in study.recommendation.finalists)
    if study.setup.projects:
        missing.insert(0, "any trial at full size")
    elif not repeated:
        missing.insert(0, "repeats at the real global batch")
    if study.setup.script is None or study.setup.backend == "predict":
        missing.append("your data loader")
    return [*missing, "a long run"]


def _projected(study: Study) -> list[str]:
    setup, winner = study.setup, study.recommendation.winner
    lines = [
        f"PROJECTED from trials on {setup.measure_on} of the job's {setup.job.gpus:,} GPUs, not measured."
    ]
    if projection := winner and winner.result.projection:
        # More CPU ranks share the same cores, which no proxy shows.
        speed_band = "" if setup.backend == "cpu" else f"the speed within {projection.speed_band:.1%} and "
        lines[0] += f" Expect {speed_band}the memory within {projection.memory_band:.1%}, nine times in ten."
        lines.append(f"The winner's proxy did not exercise: {'; '.join(projection.not_exercised)}.")
    return lines


def confirm_advice(study: Study) -> str:
    if not (study.setup.projects and study.recommendation.winner):
        return ""
    command = shlex.join(study.setup.confirm_command)
    return f"To confirm the best configs, run this on all the job's GPUs, or add --slurm:\n  {command}"


def against_projections(study: Study) -> list[str]:
    """Gives the projection's error for each config that ran both as a proxy and at full size."""
    measured = {point.config: point.result for point in study.points if point.result.ok}
    lines = []
    for trial in study.projections:
        if trial.searched and trial.result.ok and (result := measured.get(trial.config)):
            speed_gap, memory_gap = (
                trial.result.speed / result.speed - 1,
                trial.result.memory / result.memory - 1,
            )
            lines.append(f"{speed_gap:+.1%} in speed, {memory_gap:+.1%} in memory: {trial.config}")
    return lines


def caveats(study: Study) -> list[str]:
    recommendation = study.recommendation
    failed = [check for check in recommendation.winner_checks if check.status == "failed"]
    lines = [f"The winner failed its {check.name}. {check.detail}" for check in failed]
    lines += [str(start) for start in recommendation.starts if start.status != "started"]
    lines += recommendation.warnings
    if recommendation.winner and not (study.setup.script and study.setup.script.unmodelled):
        lines += packing_advice(study.setup.job, recommendation.winner.config, study.setup.software)
    if notes := holding_notes(study.setup):  # They are joined, since the terminal reverses the list.
        lines.append("\n".join(notes))
    if study.setup.script and (unmodelled := study.setup.script.unmodelled_warning):
        lines.append(unmodelled)
    if study.setup.evidence == "traced":
        lines.insert(0, "TRACED on meta tensors, not measured. Run the study on the GPUs before you train.")
    elif study.setup.evidence == "predicted":
        if recommendation.winner:
            lines[:0] = likely_range(study.setup.job, recommendation.winner.result)
        lines.insert(
            0, "PREDICTED, not measured: no trial ran. Run the study on the GPUs before you train on this."
        )
    lines[:0] = reversed(study.setup.log_notes)
    if study.stopped_early:
        lines.insert(0, status(study, has_driver=False))
    if study.setup.projects:
        lines[:0] = _projected(study)
    if recommendation.winner:
        lines[:0] = harm_warnings(Best.of(study.setup, recommendation.winner))
    if missing := not_tried(study):
        lines.append(f"Not tried: {', '.join(missing)}.")
    return [printable(line) for line in lines]
