"""Rewrites the reference in docs/knobs.md from the knobs' declarations. Usage: python docs/knobs.py"""

import re
from pathlib import Path

from autotune.knobs.checkpoints import DESCRIPTIONS, EVERY_FORMAT
from autotune.knobs.config import KNOBS
from autotune.knobs.knob import Knob, spell_value
from autotune.trainers.adapter import Adapter
from autotune.trainers.registry import TARGETS

PAGE = Path(__file__).with_suffix(".md")
MARKER = "<!-- `python docs/knobs.py` writes the rest of this page from the declarations. -->\n"
KINDS = {
    "flag": "true or false",
    "count": "a whole number",
    "counts": "a list of whole numbers",
    "number": "a number",
    "text": "a text",
    "word": "one of",
    "words": "any of",
}


def page() -> str:
    rows = [
        f"| [`{name}`](#{name}) | `{spell_value(knob.default)}` | {role(knob)} "
        f"| {knob.numerics} | {knob.trades} |"
        for name, knob in KNOBS.items()
    ]
    table = "\n".join(
        ["| Knob | Default | Role | Numerics | What it trades |", "|---|---|---|---|---|", *rows]
    )
    introduction = PAGE.read_text("utf-8").partition(MARKER)[0]
    return "\n\n".join([introduction + MARKER + "\n## Overview", table, *map(section, KNOBS.values())]) + "\n"


def role(knob: Knob) -> str:
    if knob.held:
        return "held"
    return "second round" if knob.first_round or (knob.enabled_by and not knob.balanced) else "searched"


def section(knob: Knob) -> str:
    takes = " ".join([KINDS[knob.kind], ", ".join(f"`{choice}`" for choice in knob.choices)]).strip()
    lines = [f"Takes {takes}."]
    if knob.needs:
        lines[0] += f" Needs {knob.needs.what}."
    if not knob.validated:
        lines[0] += " Its predicted effect has not been validated on GPUs."
    lines[0] += f" {resuming(knob)}"
    rules = [
        ("- Skipped. " if rule.twin or rule.ran_before else "- ") + re.sub(r"\{job[\w.]*\}", "N", rule.reason)
        for rule in knob.rules
    ]
    spellings = [f"| {target.title} | {spelled(knob, target)} |" for target in TARGETS.values()]
    parts = [
        [f"## {knob.name}"],
        lines,
        list(dict.fromkeys(rules)),
        ["| Trainer | Spelling |", "|---|---|", *spellings],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def resuming(knob: Knob) -> str:
    if knob.resumes == EVERY_FORMAT:
        said = "Any checkpoint [resumes](resuming.md) after it changes."
    elif knob.resumes:
        formats = ", ".join(f"`{name}`" for name in DESCRIPTIONS if name in knob.resumes)
        said = f"After it changes, a checkpoint [resumes](resuming.md) only in these formats: {formats}."
    else:
        said = "It keeps your value whenever a checkpoint has to [resume](resuming.md)."
    if knob.saved_shape:
        said += f" The change must not alter {knob.saved_shape.what}."
    if knob.groups_tokens:
        said += " If the experts have a capacity factor, it changes which tokens they drop."
    return said


def spelled(knob: Knob, trainer: Adapter) -> str:
    names = trainer.spellings(knob)
    return ", ".join(f"`{name}`" for name in names) or "None"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
