"""Takes the documents' lengths from a FASTA or JSONL file, in a few seconds whatever its size."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import IO, Any, NamedTuple

from autotune.errors import InputError
from autotune.job.documents import Documents
from autotune.units import GIB, MIB

WHOLE_BYTES = 16 * MIB  # A larger file is sampled, in windows that add up to this size.
WINDOWS = 256
MOST_UNZIPPED_BYTES = GIB // 2  # A gzip file has no random access, so only this much of it is sampled.
MOST_RECORD_BYTES = 64 * MIB
BYTES_PER_TOKEN = 4  # This is usual for English text. Code and other languages have more tokens.
PROTEIN_END_TOKENS = 2  # ESM-2 puts one token before each protein, and one after it.
SORTED_RATIO = 1.15

_IDS = ("input_ids", "token_ids", "tokens", "ids")
_COUNTS = ("num_tokens", "n_tokens", "token_count", "seq_length", "seq_len", "length")
_TEXTS = (
    *("system", "instruction", "context", "prompt", "question", "query", "input", "messages"),
    *("conversations", "output", "completion", "response", "answer", "content", "value", "sequence"),
)
_NOT_A_LETTER = re.compile(r"[^A-Za-z.\-\s\d*]")
_SPACING = str.maketrans("", "", " \t\r\n*0123456789")  # with position numbers and the mark of a stop codon
_COMMENT = re.compile(r"^[;#].*\n?", re.MULTILINE)
_INSTEAD = "You can also give the documents' mean length with --mean-length."


class _Sample(NamedTuple):
    pieces: list[str]  # each holds whole records
    is_fasta: bool
    extent: str  # "whole", "spread" over the file, or from its "top" only


def read_documents(path: Path, *, proteins: bool) -> tuple[Documents, str]:
    """Returns the lengths, and a sentence that says how they were found. `proteins` is true for ESM-2."""
    try:
        sample = _sample(path)
        read = _fasta_lengths if sample.is_fasta else _jsonl_lengths
        found = [(n, how) for piece in sample.pieces for n, how in read(piece, proteins) if n]
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error} {_INSTEAD}") from None
    if not found:
        raise InputError(f"{path} holds no documents.")
    lengths, ways = [n for n, _ in found], sorted({how for _, how in found})
    if sample.extent == "top" and len(lengths) > 1:
        halves = fmean(lengths[: len(lengths) // 2]), fmean(lengths[len(lengths) // 2 :])
        if max(halves) > SORTED_RATIO * min(halves):
            raise InputError(
                f"{path} is too large to read to its end, and seems to be sorted by length, so its top is no "
                f"fair sample. Save it uncompressed in UTF-8, which can be sampled throughout. {_INSTEAD}"
            )
    which = {"whole": "The", "spread": "A sample of", "top": "From the top only, a sample of"}[sample.extent]
    note = (
        f"{which} {len(lengths):,} documents in {path.name} {'have' if which == 'The' else 'has'} a mean "
        f"length of {fmean(lengths):,.0f} tokens, {' or '.join(ways[:3])}."
    )
    return Documents.of(lengths), note


def _sample(path: Path) -> _Sample:
    if path.exists() and not path.is_file():
        raise InputError("It is not a regular file.")
    with path.open("rb") as raw:
        zipped = raw.peek(2).startswith(b"\x1f\x8b")
        file: Any = gzip.GzipFile(fileobj=raw) if zipped else raw
        top = file.read(WHOLE_BYTES + 1)
        wide = top.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = _decode(top, "utf-16" if wide else "utf-8")
        first = _COMMENT.sub("", text[:MIB]).lstrip()[:1]
        if first not in ("", ">", "{", "[") or "\0" in text[:1024]:
            raise InputError("It is neither FASTA nor JSONL, plain or compressed with gzip.")
        is_fasta = first == ">"
        if len(top) <= WHOLE_BYTES:
            return _Sample([text], is_fasta, "whole")
        if wide or b"\n" not in top:
            whole_records, found, _ = text.rpartition("\n>" if is_fasta else "\n")
            if not found:
                raise InputError(f"Its first record is larger than the limit of {WHOLE_BYTES // MIB} MiB.")
            return _Sample([whole_records], is_fasta, "top")
        size = path.stat().st_size
        # The top shows roughly how well the whole file is compressed.
        span = min(size * len(top) // raw.tell(), MOST_UNZIPPED_BYTES) if zipped else size
        pieces = []
        for start in range(0, MOST_UNZIPPED_BYTES if zipped else size, span // WINDOWS):
            pieces.append(_decode(_records_from(file, start, is_fasta), "utf-8"))
            if not file.peek(1):
                return _Sample(pieces, is_fasta, "spread")
        return _Sample(pieces, is_fasta, "top" if zipped else "spread")


def _records_from(file: Any, start: int, is_fasta: bool) -> bytes:
    """Returns the records that begin in one window, so that long and short ones are equally likely."""
    end = start + WHOLE_BYTES // WINDOWS
    if not start:
        file.seek(0)
    elif file.tell() < start:  # Otherwise the last window's last record has reached into this one.
        file.seek(start - 1)
        _line(file)
        while is_fasta and file.peek(1)[:1] not in (b">", b"") and file.tell() < end:
            _line(file)
    if file.tell() >= end:
        return b""
    lines = [file.read(end - file.tell() - 1), _line(file)]
    while is_fasta and file.peek(1)[:1] not in (b">", b""):
        lines.append(_line(file))
        if file.tell() > end + MOST_RECORD_BYTES:
            raise InputError(f"A record is larger than the limit of {MOST_RECORD_BYTES // MIB} MiB.")
    return b"".join(lines)


def _line(file: IO[bytes]) -> bytes:
    line = file.readline(MOST_RECORD_BYTES)
    if len(line) == MOST_RECORD_BYTES:
        raise InputError(f"A line is longer than the limit of {MOST_RECORD_BYTES // MIB} MiB.")
    return line


def _decode(data: bytes, encoding: str) -> str:
    """Files that were joined have a byte order mark at each seam."""
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").replace("\x1a", "")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _letters(count: int, proteins: bool) -> tuple[int, str]:
    if proteins:
        return count and count + PROTEIN_END_TOKENS, "counting each residue and the two end tokens"
    return count, "counting each letter as one token"


def _fasta_lengths(text: str, proteins: bool) -> Iterator[tuple[int, str]]:
    for record in re.split(r"\n[ \t]*>", "\n" + _COMMENT.sub("", text))[1:]:
        name, _, sequence = record.partition("\n")
        if stray := _NOT_A_LETTER.search(sequence):
            raise InputError(f"The sequence {name[:40]!r} holds {stray[0]!r}, which is not a residue.")
        yield _letters(len("".join(sequence.translate(_SPACING).split())), proteins)


def _jsonl_lengths(text: str, proteins: bool) -> Iterator[tuple[int, str]]:
    for line in filter(str.strip, text.split("\n")):
        try:
            yield _record_length(json.loads(line), proteins)
        except (json.JSONDecodeError, RecursionError):
            raise InputError(f"JSONL has one JSON object on each line, and {line[:40]!r} is none.") from None


def _record_length(record: Any, proteins: bool) -> tuple[int, str]:
    record = {"input_ids": record} if _is_ids(record) else record
    if not isinstance(record, dict):
        raise InputError("JSONL has one JSON object on each line, and a line here holds something else.")
    if record.keys() & {"seq_start_id", "seq_boundaries", "cu_seqlens"}:
        raise InputError("Its rows are packed already. Give the file of single documents.")
    for key in _IDS:
        if _is_ids(record.get(key)):
            return len(record[key]), f"counting the ids in `{key}`"
    for key in _COUNTS:
        if type(record.get(key)) in (int, float) and 0 <= record[key] < 2**40:
            return round(record[key]), f"taking `{key}` as the number of tokens"
    keys = _text_keys(record)
    if not keys:
        raise InputError(
            f"A record with the keys {', '.join(list(record)[:8])[:200] or '(none)'} has no token ids "
            "(`input_ids`), no count (`num_tokens`) and no text (`text`, `messages`, `input` and `output`)."
        )
    text = "".join(_text(record[key]) for key in keys)
    if proteins:
        return _letters(len("".join(text.split())), proteins)
    size = len(text.encode(errors="replace"))
    fields = " and ".join(f"`{key}`" for key in keys)
    return -(-size // BYTES_PER_TOKEN), (
        f"estimated without a tokenizer from {fields}, at {BYTES_PER_TOKEN} bytes a token"
    )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and (not value or type(value[0]) is int)


def _text_keys(record: dict[str, Any]) -> list[str]:
    """A field that holds the whole document is used alone, since the other fields would repeat its parts."""
    present = [key for key in ("text", *_TEXTS) if isinstance(record.get(key), str | list)]
    return next(([key] for key in ("messages", "conversations", "text") if key in present), present)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "".join(_text(value[key]) for key in _text_keys(value))
    return "".join(map(_text, value)) if isinstance(value, list) else value if isinstance(value, str) else ""
