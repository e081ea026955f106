"""The types that a knob is declared with."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError, unknown_name
from autotune.knobs.checkpoints import EVERY_FORMAT, Formats

if TYPE_CHECKING:
    from autotune.job.job import Job
    from autotune.knobs.config import Config
    from autotune.knobs.table import ConfigTable

# A test of every config in a table at once. A plain bool answers for all rows.
RowTest = Callable[["ConfigTable"], NDArray[np.bool_] | bool]
RowValues = Callable[["ConfigTable"], NDArray[Any]]
# What a knob acts on. The passes and the optimizer step are predicted apart, so a knob that acts on both
# belongs to "layout", or to "kernels" if it chooses which code runs. Spaces are built in this order.
KnobGroup = Literal["kernels", "layout", "passes", "optimizer"]
MAX_COUNT = 2**40


@dataclass(frozen=True)
class Rule:
    """Rules out the configs for which `broken` is true.

    It may read the knobs of the kernels and the layout, and those of its own group up to its own knob.
    """

    reason: str  # one sentence; `{job.…}` is filled in
    broken: RowTest
    # If set, the config is legal, but no better than the one with these values. A search skips it only if its
    # space has that other config too.
    twin: Mapping[str, Any] | None = None
    # Earlier Megatron releases ran such configs. A user's own is still predicted, but no search proposes one.
    ran_before: bool = False
    # What becomes of a user's own config, or a stored one, that breaks it. Unless that is "refused", it is
    # still predicted and exported, with a warning. With "reset", the baseline also runs without the knob.
    own_config: Literal["refused", "warned", "reset"] = "refused"


@dataclass(frozen=True)
class Need:
    """A condition without which the knob has no effect, and so stays at its default."""

    what: str
    met: RowTest


@dataclass(frozen=True)
class SavedShape:
    """A property of the saved state that depends on a knob, and that must not change on resuming."""

    what: str
    of: RowValues
    formats: Formats = EVERY_FORMAT  # the formats that store it


@dataclass(frozen=True, kw_only=True)
class Knob:
    """Declares everything about one setting except its cost, which is in the predictor."""

    default: Any
    kind: Literal["flag", "count", "counts", "word", "words", "number", "text"]
    values: Callable[[Job], Sequence[Any]]  # what `auto` stands for in a search space
    trades: str  # what it gains and what it costs, for docs/knobs.md
    numerics: Literal["same", "rounding", "lower precision"]
    group: KnobGroup
    # The Megatron-Core config classes that have a field of this name.
    holders: tuple[Literal["transformer", "ddp", "optimizer"], ...]
    label: str  # stands for a value other than the default in a config's short name; `{}` is the value
    name: str = field(default="", compare=False)
    summary: Callable[[Any], str] | None = None  # shortens a value that is too long for people to read
    headline: bool = False  # whether the terminal always shows what it is worth, even if the winner lacks it

    # A held knob keeps the user's value wherever its rules allow. Only a space that names it searches it.
    held: bool = False
    choices: tuple[str, ...] = ()
    needs: Need | None = None
    rules: tuple[Rule, ...] = ()
    null_means: Any = None  # the value that Megatron uses for null when the knob is in effect
    # Replaces `values` for a knob whose one good value follows from the knobs before it.
    balanced: RowValues | None = None
    env: Callable[[Config, Job], Mapping[str, str]] = lambda config, job: {}  # the variables that it needs
    # Its side effects: the other Megatron settings that go with it, given a config and a precision's name.
    implies: Callable[[Config, str], Mapping[str, Any]] = lambda config, precision: {}
    quantized_only: bool = False  # it exists only in fp8 and fp4 jobs
    in_training_loop: bool = False  # the trainer's own loop has to implement it
    outlives_trial: tuple[Any, ...] = ()  # the values that leave state in a process, so it is not reused
    no_standin: tuple[Any, ...] = ()  # the values that cannot run on meta tensors, so starts go without them
    # It moves no weight and changes no layer's code, so it is searched even if the model has unknown layers.
    safe_for_any_model: bool = False
    # It spreads such a model over GPUs. A user's own layers may not know how to be split within themselves.
    splits: Literal["between layers or experts", "within layers"] | None = None
    within_layer: bool = True  # false if it does not change one layer's cost for one micro batch
    speed_only: bool = False  # it saves no memory, so a trainer that lacks it can run the config without it
    validated: bool = True  # false if its predicted effect has not been checked against a GPU run

    # If set, the knob is searched in a second round, on the best configs of the first. The first round has
    # only the values that pass this test. See `space.refining`.
    first_round: RowTest | None = None
    enabled_by: tuple[str, ...] = ()  # the second-round knobs that turn it on

    refines: tuple[str, ...] = ()  # any other knobs of which it only says how they work

    lean: tuple[Any, ...] | Literal["auto"] = ()  # its values in a search for the least memory
    partitions_work: bool = False  # it splits the work over GPUs, so prediction errors depend on it
    feature: RowValues | None = None  # its value as the sampler sees it, if that is not its logarithm
    # The formats in which a checkpoint that was saved with one value resumes with another. In any other,
    # the knob keeps the value of the run that saved the checkpoint.
    resumes: Formats = frozenset()
    saved_shape: SavedShape | None = None  # what must stay the same even in those formats
    # Gives the value that Megatron uses on a number of GPUs, for a knob whose null depends on that number.
    for_gpus: Callable[[Config, int], Any] | None = None
    groups_tokens: bool = False  # it changes which tokens a router sees at once
    normal_form: Callable[[str], str] = str  # normalises a text value, or raises `InputError`
    warning: str = ""  # what a value that lowers precision does; `{job.…}` is filled in

    @property
    def leaders(self) -> tuple[str, ...]:
        """The knobs with which this one changes as a part of the same decision."""
        return (*self.refines, *(self.enabled_by if self.label.startswith(":") or self.balanced else ()))

    @property
    def second_round(self) -> bool:
        return bool(self.first_round or self.enabled_by)

    def only_default(self, reason: str) -> Rule:
        """Returns a rule that allows only the default, for a trainer that cannot set this knob."""
        same_as_default = self.null_means or self.default
        return Rule(
            reason, lambda t: ~t.equals(self.name, self.default) & ~t.equals(self.name, same_as_default)
        )

    def parse(self, value: Any) -> Any:
        """Returns the value that a user's spelling stands for."""
        word = str(value).strip().lower()
        if word in ("none", "null", "~"):
            return self.default
        if self.kind == "flag":
            if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
                raise InputError(f"{self.name} is true or false, not {value!r}.")
            return word in ("true", "yes", "on", "1")
        if self.kind == "count":
            return self._count(word, least=1 if self.default else 0) or self.default
        if self.kind == "number":
            if not 0 <= _as_float(word) <= MAX_COUNT:
                raise InputError(f"{self.name} is a number from 0 up, not {word!r}.")
            return float(word)
        if self.kind == "text":
            return self.normal_form(str(value))
        if self.kind == "word":
            return self._choice(word)
        listed = " ".join(map(str, value)).lower() if isinstance(value, list | tuple) else word
        words = [part.strip("'\"") for part in listed.strip("[]").replace(",", " ").split()]
        if self.kind == "counts":
            return tuple(self._count(word, least=1) for word in words) or None
        return tuple(sorted(set(map(self._choice, words)))) or None

    def _count(self, word: str, least: int) -> int:
        number = _as_float(word)
        if not (number.is_integer() and least <= number <= MAX_COUNT):
            raise InputError(f"{self.name} is a whole number from {least} to 2^40, not {word!r}.")
        return int(number)

    def _choice(self, word: str) -> str:
        if word not in self.choices:
            raise unknown_name(f"value of {self.name}", word, self.choices)
        return word


def _as_float(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def knob(default: Any, **declaration: Any) -> Any:
    """Declares a field of `Config`."""
    return field(default=default, metadata={"knob": Knob(default=default, **declaration)})


def flag(default: bool | None, **declaration: Any) -> Any:
    """Declares a switch. A default of None means on wherever its kernel is installed."""
    values = (None, False) if default is None else (False, True)
    return knob(default, kind="flag", values=lambda job: values, **declaration)


def word(default: str | None, choices: tuple[str, ...], **declaration: Any) -> Any:
    values = tuple(dict.fromkeys((default, *choices)))
    return knob(default, kind="word", choices=choices, **{"values": lambda job: values} | declaration)


def at_default(name: str, default: Any = False) -> RowTest:
    return lambda t: t.equals(name, default)


def since_release(what: str, release: tuple[int, int], used: RowTest) -> Rule:
    """Returns the rule that keeps something off the releases of megatron-core that lack it."""
    return Rule(
        "{} needs megatron-core {}.{} or later.".format(what, *release),
        lambda t: t.software.megatron_before(*release) and used(t),
        own_config="warned",  # A fork or a checkout may have more than its version says.
    )


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def spell_value(value: Any) -> str:
    """Returns the value as `--fix` takes it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, str):
        return value
    return "null" if value is None else str(value).lower()
