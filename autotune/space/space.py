"""Search spaces: the values that each knob may take."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from autotune.errors import InputError, unknown_name
from autotune.files import parse_mapping, read_mapping
from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.schema import check_format, known_keys, normal_key

SPACE_FORMAT = 1
MAX_VALUES_PER_KNOB = 1024
AUTO = "auto"  # every value that makes sense for the job
BASELINE = "baseline"  # the baseline's value
DEFAULT = "default"
HELD = "held"  # the user's value, wherever it is legal


@dataclass(frozen=True)
class Space:
    name: str
    knobs: Mapping[str, tuple[Any, ...] | str]
    # Fixed values always hold. A list of one value does not: the knob drops it where it has no effect.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    others: str = DEFAULT  # the keyword for the knobs that are neither listed nor held
    held: Mapping[str, Any] = field(default_factory=dict)  # the user's values of the held knobs
    baseline: Config = field(default_factory=Config)
    shipped: bool = False
    undeferred: tuple[str, ...] = ()  # second-round knobs whose usual value rules out one that was asked for

    def listing(self, name: str) -> tuple[Any, ...] | str:
        """Returns the knob's values as they are listed, or a keyword such as AUTO."""
        if name in self.fixed:
            return (self.fixed[name],)
        return self.knobs.get(name, HELD if KNOBS[name].held else self.others)

    def values(self, name: str, job: Job) -> tuple[Any, ...]:
        """Returns the values to try where the knob has an effect. A balanced value is added later."""
        knob, listed, own = KNOBS[name], self.listing(name), getattr(self.baseline, name)
        if listed == AUTO and knob.balanced:
            return (*knob.values(job), *(() if own == knob.default else (own,)))
        if listed == AUTO:  # `values` has only the usual choices, so the baseline's own is added.
            also = (own,) if knob.kind in ("word", "words", "number") and own != knob.default else ()
            return tuple(dict.fromkeys((*knob.values(job), *also)))
        if isinstance(listed, str):
            listed = (
                {DEFAULT: knob.default, BASELINE: own, HELD: self.held.get(name, knob.default)}[listed],
            )
        return tuple(dict.fromkeys(knob.null_means if value is None else value for value in listed))

    def defers(self, name: str) -> bool:
        """Returns whether the knob waits for the second round. Named knobs and those they need do not."""
        named = (*self.fixed, *self.knobs)
        if (
            KNOBS[name].first_round is None
            or self.listing(name) != AUTO
            or name in (*named, *self.undeferred)
        ):
            return False
        return not any(name in _enablers(other) for other in named)

    def must_enable(self, name: str) -> bool:
        """Returns whether a knob that is fixed or listed at more than its default needs this knob on."""
        listed = {other: self.listing(other) for other in (*self.fixed, *self.knobs)}
        return any(
            not isinstance(values, str) and values != (KNOBS[other].default,) and name in _enablers(other)
            for other, values in listed.items()
        )

    def fix(self, values: Mapping[str, Any]) -> "Space":
        return replace(self, fixed={**self.fixed, **values})

    def holding(self, values: Mapping[str, Any]) -> "Space":
        return replace(self, held=values)

    @property
    def follows_baseline(self) -> bool:
        return BASELINE in map(self.listing, KNOBS)

    def around(self, baseline: Config) -> "Space":
        return replace(self, baseline=baseline)


def _enablers(name: str) -> set[str]:
    direct = KNOBS[name].enabled_by
    return {*direct, *(enabler for other in direct for enabler in _enablers(other))}


def load_space(name: str) -> Space:
    """Loads a shipped space by its name, or a user's space from a YAML file."""
    path = Path(name).expanduser()
    shipped = {
        file.name.removesuffix(".yaml"): file
        for file in resources.files("autotune.search_spaces").iterdir()
        if file.name.endswith(".yaml")
    }
    if (key := name.strip().lower()) in shipped:
        return replace(_parse_space(parse_mapping(shipped[key].read_text("utf-8"), key), key), shipped=True)
    if path.suffix or path.exists():
        return _parse_space(read_mapping(path), str(path))
    raise unknown_name("search space", name, sorted(shipped))


def _parse_space(document: dict[str, Any], source: str) -> Space:
    check_format(document, SPACE_FORMAT, source)
    try:
        keys = known_keys(document, ("format", "description", "knobs", "others"))
        knobs, others = keys.get("knobs", {} if "others" in keys else None), keys.get("others", DEFAULT)
        if (others := str(others).strip().lower()) not in (AUTO, BASELINE, DEFAULT):
            raise unknown_name("value of `others`", others, (AUTO, BASELINE, DEFAULT))
        if not isinstance(knobs, dict):
            raise InputError("`knobs` must map each knob's name to its values.")
        listed = known_keys(knobs, KNOBS, "knob")
        values = {name: _parse_values(KNOBS[name], listed[name]) for name in listed}
        return Space(Path(source).stem, values, others=others)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _parse_values(knob: Knob, listed: Any) -> tuple[Any, ...] | str:
    if isinstance(listed, str) and listed.strip().lower() in (AUTO, BASELINE):
        return listed.strip().lower()
    values = listed if isinstance(listed, list) else [listed]
    if knob.kind == "counts" and all(isinstance(value, int) for value in values):
        values = [values]
    if not 0 < len(values) <= MAX_VALUES_PER_KNOB:
        raise InputError(f"{knob.name} needs from 1 to {MAX_VALUES_PER_KNOB} values, not {len(values)}.")
    return tuple(dict.fromkeys(_parse_value(knob, value) for value in values))


def _parse_value(knob: Knob, value: Any) -> Any:
    return getattr(Config.parse({knob.name: value}), knob.name)


def _short_names() -> dict[str, str]:
    """Maps the abbreviations in a config's label, such as `tp`, to their knobs."""
    labels = {knob.label.removesuffix("{}"): name for name, knob in KNOBS.items()}
    return {label: name for label, name in labels.items() if re.fullmatch("[a-z]?[a-z]p|mbs", label)}


def parse_fixes(fixes: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Parses knob values from `KNOB=VALUE` texts, or from a mapping."""
    fixed: dict[str, Any] = {}
    for pair in fixes.items() if isinstance(fixes, Mapping) else (fix.split("=", 1) for fix in fixes):
        if len(pair) != 2:
            raise InputError(f"--fix takes KNOB=VALUE, like micro_batch_size=4, not {pair[0]!r}.")
        (name,) = known_keys({_short_names().get(normal_key(pair[0]), pair[0]): None}, KNOBS, "knob")
        value = _parse_value(KNOBS[name], pair[1])
        if fixed.setdefault(name, value) != value:
            raise InputError(f"{name} is fixed twice, to different values.")
    return fixed
