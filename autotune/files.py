"""Reads files as editors save them, and writes them so that a kill never leaves half of one."""

import itertools
import json
import logging
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import AutotuneError, InputError
from autotune.units import MIB

MAX_FILE_BYTES = 4 * MIB
MAX_NESTING = 32
MAX_ALIASES = 1000
MAX_VALUES = 200_000

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns that an empty file could not be decoded.


def read_text(path: Path, *, max_bytes: int = MAX_FILE_BYTES, allow_nul: bool = False) -> str:
    """Returns the file's text with plain newlines, whatever its encoding or line ends.

    A log may need `allow_nul`: a crash, or two writers on a network disk, leave runs of NUL bytes in it.
    """
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // MIB} MiB.")
    text, _ = _decode(data)
    if "\0" in text and not allow_nul:
        raise InputError(f"{path} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a file that may be too large to hold. Its first line gives the encoding."""
    with path.open("rb") as file:
        first = file.readline(MIB)
        _, encoding = _decode(first + bytes(len(first) % 2))  # A newline in UTF-16 has a second byte.
    with path.open(encoding=encoding, errors="replace") as text:
        yield from iter(lambda: text.readline(MIB), "")


def _decode(data: bytes) -> tuple[str, str]:
    """Returns the text and the name of its encoding."""
    from bs4 import UnicodeDammit  # It is slow to import, and many processes only write files.

    # Unlike the libraries that guess from statistics, this one tries a byte order mark and then a fixed list.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def read_mapping(path: Path) -> dict[str, Any]:
    """Reads a YAML or JSON file whose top level is a mapping."""
    return parse_mapping(read_text(path), str(path))


def parse_mapping(text: str, source: str) -> dict[str, Any]:
    document = parse_yaml(text, source)
    if not isinstance(document, dict):
        found = "is empty" if document is None else "does not hold `key: value` pairs"
        raise InputError(f"{source} {found}.")
    return document


def parse_yaml(text: str, source: str) -> Any:
    """Returns plain data from YAML or JSON. No tag builds an object, and sizes are bounded."""
    try:
        try:
            # JSON is tried first, because YAML rejects the tabs that editors indent JSON with.
            document = json.loads(text, object_pairs_hook=_unique_keys)
        except json.JSONDecodeError:
            document = yaml.load(_plain_spaces(text), _Loader)
        _check_size(document)
    except RecursionError:
        raise InputError(f"{source} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML or JSON: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {str(error).splitlines()[0]}.") from None
    return document


def _plain_spaces(text: str) -> str:
    """YAML rejects an editor's tabs and a web page's no-break spaces, where they indent or follow a key."""
    return re.sub(r"(?m)^[ \t\xa0]+|(?<=:)\xa0", lambda m: m[0].replace("\xa0", " ").expandtabs(2), text)


def _unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def _check_size(document: Any) -> None:
    """Counts through aliases, so a small file that expands enormously is refused too."""
    pending, seen = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_NESTING:
            raise RecursionError
        _check_count(seen)
        if isinstance(value, dict | list | tuple):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]


def _check_count(values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"it expands to more than the limit of {MAX_VALUES:,} values")


class _Loader(yaml.SafeLoader):
    aliases = 0
    depth = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MAX_ALIASES:
            raise ValueError(f"it has more than the limit of {MAX_ALIASES:,} aliases")
        self.values += index is not None  # a key has no index
        _check_count(self.values)  # Parsing millions of values would take a minute.
        if self.depth > MAX_NESTING:
            raise RecursionError
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        for before, item in itertools.pairwise(node.value):
            if node.flow_style and item.tag.endswith(("int", "str")) and re.fullmatch(r"0\d\d", item.value):
                raise ValueError(
                    f"{before.value},{item.value} is two values of a list. Write numbers without commas"
                )
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_ALIASES * 10:  # merge keys multiply before any value is built
            raise ValueError(f"its aliases expand a mapping past the limit of {MAX_ALIASES * 10:,} keys")

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _unique_keys([(k.value, None) for k, _ in node.value if isinstance(k.value, Hashable)])
        return node


# YAML 1.1 reads 1e-5 as text; people and JSON mean a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True


def dump_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def write_atomic(path: Path, text: str) -> None:
    """Replaces `path` in one step: a reader sees the old text or the new, never a mixture."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with writing(path):
        try:
            with temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            if temporary.is_file():
                temporary.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file if a write fails. Python's own error for a full disk names none."""
    try:
        yield
    except OSError as error:
        raise AutotuneError(f"Cannot write {path}: {error.strerror}.") from None
