"""How trainers spell a knob: as command-line flags, or as keys of their config objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.job.job import Job
    from autotune.knobs.config import Config
    from autotune.knobs.knob import Knob
    from autotune.trainers.arguments import Arguments


@dataclass(frozen=True)
class Option:
    """A flag that takes the value. Null and zero are spelled by leaving it out."""

    flag: str
    rivals: tuple[str, ...] = ()  # other flags, old ones too, that set the same knob

    @property
    def flags(self) -> tuple[str, ...]:
        return (self.flag, *self.rivals)

    def words(self, value: Any) -> tuple[str, ...]:
        if not value:
            return ()
        return (self.flag, *map(str, value)) if isinstance(value, tuple) else (self.flag, str(value))

    def read(self, knob: Knob, arguments: Arguments) -> Any:
        if self.flag not in arguments:
            return knob.default
        several = knob.kind in ("words", "counts")
        return knob.parse(arguments.values(self.flag) if several else arguments.text(self.flag))


@dataclass(frozen=True, kw_only=True)
class Switch:
    """Flags without a value. The side that has none is what the trainer does unasked."""

    on: str | None = None
    off: str | None = None
    rivals: tuple[str, ...] = ()

    @property
    def flags(self) -> tuple[str, ...]:
        return (*filter(None, (self.on, self.off)), *self.rivals)

    def words(self, value: Any) -> tuple[str, ...]:
        flag = self.on if value else self.off
        return (flag,) if flag and value is not None else ()

    def read(self, knob: Knob, arguments: Arguments) -> Any:
        for flag, value in ((self.off, False), (self.on, True)):
            if flag and arguments.switch(flag):
                return value
        return None if knob.default is None else self.off is not None


OMIT = object()  # as a `Derived` value: the key is not written, so the recipe's own value stays


@dataclass(frozen=True)
class Derived:
    """A key whose value is not the knob's own."""

    path: str
    value: Callable[[Config, Job], Any]
    read: Callable[[Any], Any] | None = None  # back to the knob's value, if no other key holds that


# Dotted paths, in which `*` stands for the knob's name. Every copy that can override another is listed.
Keys = Sequence[str | Derived]
