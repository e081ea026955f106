"""Reads and formats sizes and durations as people write them."""

import re

from autotune.errors import InputError

MIB = 2**20
GIB = 2**30

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
# A bare K, M, G or T is binary, as in Slurm.
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_POWERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_SECONDS = {
    name: seconds
    for seconds, names in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for name in names.split()
}


def parse_size(text: str, *, whole: float | None = None) -> float:
    """Returns the bytes in `72GiB`, `72 GB` or, as a share of `whole` bytes, `90%`."""
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]+|%)", text.strip().lower())
    if not match or match[2] not in (*_BYTES, "%"):
        raise InputError(f"{text!r} is not a size. Write it with a unit, like 72GiB, 72 GB or 90%.")
    amount, unit = float(match[1]), match[2]
    if amount == 0:
        raise InputError(f"The size {text!r} must be more than zero.")
    if unit != "%":
        return amount * _BYTES[unit]
    if whole is None:
        raise InputError(f"{text!r} is a share of an amount that is not known here. Write it like 500GiB.")
    if amount > 100:
        raise InputError(f"The size {text!r} is more than 100%.")
    return whole * amount / 100


def parse_duration(text: str) -> float:
    """Returns the seconds in `90s`, `30 min`, `1h30m`, or Slurm's `1:30:00` and `2-00:00:00`."""
    cleaned = text.strip().lower()
    parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", cleaned)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", cleaned):
        parts = list(zip(clock.groups("0"), "dhms", strict=True))
    elif not re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", cleaned) or any(
        u not in _SECONDS for _, u in parts
    ):
        raise InputError(f"{text!r} is not a duration. Write it like 90s, 30m, 1h30m or 1:30:00.")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if seconds == 0:
        raise InputError(f"The duration {text!r} must be more than zero.")
    return seconds


def parse_count(text: str) -> float:
    """Returns the number in `1T`, `300B`, `1.5e12` or `2,000,000`."""
    cleaned = re.sub(r"[,_](?=\d{3}(?!\d))", "", text.strip().lower())
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([kmbgt]?)", cleaned)
    if not match or not 1 <= (count := float(match[1]) * _POWERS[match[2]]) <= 1e30:
        raise InputError(f"{text!r} is not a count of 1 or more. Write it like 1T, 300B or 1.5e12.")
    return count


def format_count(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def format_gib(gib: float) -> str:
    return f"{gib:,.1f} GiB" if abs(gib) >= 1 else f"{gib * 1024:.1f} MiB"


def signed_gib(gib: float) -> str:
    return f"{'+' if gib > 0 else '-'}{format_gib(abs(gib))}" if abs(gib) >= 0.05 / 1024 else "0"


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
