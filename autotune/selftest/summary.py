"""Formats the self-test's table, and the file to attach to a bug report."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from autotune.cluster.node_info import DISTRIBUTION
from autotune.cluster.resources import Resources
from autotune.cluster.settings import performance_settings
from autotune.records.result import Result
from autotune.records.study import Trial
from autotune.redaction import Redactor, redact_argument
from autotune.selftest.run import Finding

_HEADINGS = ("knob", "result", "MiB off", "MiB on", "ms off", "ms on", "shown")
_FIGURES: tuple[Callable[[Result], float], ...] = (
    lambda result: 1024 * (result.peak_allocated_gib or 0),
    lambda result: 1000 * (result.step_time_s or 0),
)


def table(findings: Sequence[Finding]) -> list[str]:
    rows = [_HEADINGS, *(_row(finding) for finding in findings if finding.status != "skipped")]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    counts = Counter(finding.status.lower() for finding in findings)
    return [
        "Peak allocated memory and step time: measured, and in brackets predicted.",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        *(f"Skipped {one.name}: {one.detail}" for one in findings if one.status == "skipped"),
        ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")) + ".",
    ]


def _row(finding: Finding) -> tuple[str, ...]:
    cells = [""] * 4
    if len(finding.trials) == 2 and all(trial.result.ok for trial in finding.trials):
        cells = [
            f"{_number(figure(trial.result))} ({_number(figure(trial.predicted))})"
            for figure in _FIGURES
            for trial in finding.trials
        ]
    return finding.name, finding.status, *cells, " ".join(finding.detail.split())[:200]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def attachment(resources: Resources, findings: Sequence[Finding], trials: Sequence[Trial]) -> str:
    """Returns JSON whose `trials` have the same records as a study's."""
    document = {
        "selftest": metadata.version(DISTRIBUTION),
        "table": table(findings),
        "failures": [
            {"name": finding.name, "detail": finding.detail, "log": finding.log.splitlines()}
            for finding in findings
            if finding.status == "FAILED"
        ],
        "notes": resources.notes,
        "backend": resources.backend,
        "stack": resources.software.model_dump(),
        "versions": resources.versions,
        "env": performance_settings(os.environ),
        "trials": [trial.model_dump(mode="json") for trial in trials],
    }
    return json.dumps(_without_secrets(document, Redactor(os.environ)), indent=1) + "\n"


def _without_secrets(value: Any, redact: Redactor) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(one, redact) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(one, redact) for one in value]
    return redact_argument(redact(value)) if isinstance(value, str) else value
