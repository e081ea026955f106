"""Reads protein sequences from a FASTA file, and makes ESM-2's masked-LM samples from them.

`python esm2_data.py proteins.fasta` indexes a large file ahead of training.
"""

import array
import bisect
import codecs
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]
# This maps a step and a place in its batch to three rows: the inputs, the labels, and the number of each
# token's document within the row. That number starts at 1, and is 0 for padding.
Source = Callable[[int, int], Tokens]

NO_LABEL = -1
MASKED_SHARE = 0.15
# ESM-2's vocabulary, in its order.
CLS, PAD, EOS, UNKNOWN, MASK, VOCAB_SIZE = 0, 1, 2, 3, 32, 33
_FIRST_RESIDUE, _STANDARD_RESIDUES = 4, 20
_RESIDUES = "LAGVSERTIDPKQNFYMHWCXBUZO.-"
_TOKENS = bytes(
    _RESIDUES.index(c) + _FIRST_RESIDUE if c in _RESIDUES else UNKNOWN for c in map(chr, range(256))
)

PROGRESS_EVERY = 100_000  # proteins, which take a few seconds to index
MAX_LENGTH = 2**20  # thirty times the longest protein
_SPACING = re.compile(r"[\s\d*]+")  # with position numbers, and the mark for a stop codon
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z.\-]")


class FastaError(Exception):
    """The file cannot be trained on."""


def read_proteins(path: Path, count: int) -> list[bytes]:
    """Returns up to `count` sequences, from the top of the file."""
    return list(_proteins(path, count))


class IndexedProteins(Sequence[bytes]):
    """Reads some of a file's sequences on demand, from what `write_index` wrote."""

    def __init__(self, index: Path, rows: Tokens | None = None) -> None:
        self.residues = np.memmap(index.with_suffix(".residues"), np.uint8, "r")
        self.ends = np.memmap(index, np.int64, "r")
        self.rows = np.arange(len(self.ends) - 1) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> bytes:  # type: ignore[override]
        row = self.rows[number]
        return self.residues[self.ends[row] : self.ends[row + 1]].tobytes()

    def lengths(self) -> Tokens:
        return np.diff(self.ends)[self.rows]


def index_path(fasta: Path, folder: Path) -> Path:
    """The name changes with the file, so a stale index is never read."""
    if not fasta.is_file():
        raise FastaError(f"There is no file {fasta}.")
    return folder / f"{fasta.name}.{fasta.stat().st_size}-{int(fasta.stat().st_mtime)}.index"


def write_index(fasta: Path, index: Path, on_progress: Callable[[], object] = lambda: None) -> None:
    index.parent.mkdir(parents=True, exist_ok=True)
    ends = array.array("q", [0])
    with index.with_suffix(".residues").open("wb") as file:
        for protein in _proteins(fasta, None):
            ends.append(ends[-1] + file.write(protein))
            if len(ends) % PROGRESS_EVERY == 0:
                on_progress()
    index.with_suffix(".partial").write_bytes(ends)
    index.with_suffix(".partial").replace(index)


def _proteins(path: Path, count: int | None) -> Iterator[bytes]:
    if path.exists() and not path.is_file():
        raise FastaError(f"{path} is not a regular file, and every rank has to read it.")
    residues, only_bases = 0, True
    try:
        for protein in itertools.islice(_sequences(path), count):
            residues, only_bases = residues + len(protein), only_bases and not protein.strip(b"ACGTUN.-")
            yield protein
    except (OSError, EOFError, zlib.error) as error:
        raise FastaError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not residues:
        raise FastaError(f"{path} holds no sequences.")
    if residues >= 50 and only_bases:
        raise FastaError(f"{path} holds DNA or RNA, and ESM-2 trains on proteins. Translate it first.")


def _sequences(path: Path) -> Iterator[bytes]:
    sequence: bytearray | None = None
    for number, line in enumerate(_lines(path), start=1):
        place = f"{path}, line {number}"
        if line.startswith(">"):
            if sequence:
                yield bytes(sequence)
            sequence = bytearray()
        elif line and not line.startswith((";", "#")):
            if sequence is None:
                raise FastaError(
                    f"{place}: this is not FASTA, where a `>name` line comes before each sequence."
                )
            residues = _SPACING.sub("", line)
            if stray := _NOT_A_RESIDUE.search(residues):
                raise FastaError(f"{place}: {stray[0]!r} is not an amino acid.")
            sequence += residues.upper().encode()
            if len(sequence) >= MAX_LENGTH:
                raise FastaError(f"{place}: the sequence passes the limit of {MAX_LENGTH:,} residues.")
    if sequence:
        yield bytes(sequence)


def _lines(path: Path) -> Iterator[str]:
    """Streams the lines, since real files are larger than memory. The content shows how to decode them."""
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(data, "utf-16" if wide else "utf-8", errors="replace")
        while line := text.readline(MAX_LENGTH):
            yield line.strip("\ufeff\x1a").strip()  # joined files have a byte order mark at each seam


def masked_proteins(proteins: Sequence[bytes], seq_length: int, global_batch_size: int, seed: int) -> Source:
    """Shuffles the proteins in each epoch. A long one gives a random window, and a short one is padded."""
    return _rows(proteins, len(proteins), lambda row: [row], seq_length, global_batch_size, seed, multiple=1)


def packed_proteins(
    proteins: Sequence[bytes], seq_length: int, global_batch_size: int, seed: int, context_parallel_size: int
) -> Source:
    """Fills each row with several whole proteins, and shuffles the rows in each epoch."""
    multiple = 2 * context_parallel_size if context_parallel_size > 1 else 1  # Each is split in that many.
    residues = (
        proteins.lengths() if isinstance(proteins, IndexedProteins) else np.array([*map(len, proteins)])
    )
    packs = Packs(np.minimum(-((residues + 2) // -multiple) * multiple, seq_length), seq_length)
    return _rows(proteins, len(packs), packs.members, seq_length, global_batch_size, seed, multiple)


class Packs:
    """Groups documents into rows, each of which takes the longest that are left and still fit.

    Rows with the same lengths are planned together, so that millions of documents take only seconds.
    """

    def __init__(self, lengths: Tokens, seq_length: int) -> None:
        self._by_length = np.argsort(lengths.astype(np.min_scalar_type(seq_length)), kind="stable")
        left = np.bincount(lengths).tolist()
        taken = [0, *itertools.accumulate(left)]  # where each length's next document is in `_by_length`
        present = np.flatnonzero(left).tolist()
        self._first_rows, self._firsts = [0], []
        while present:
            uses, room, below = {}, seq_length, len(present)
            while below := bisect.bisect_right(present, room, hi=below):
                length = present[below := below - 1]
                uses[length] = min(left[length], room // length)
                room -= uses[length] * length
            rows = min(left[length] // count for length, count in uses.items())
            self._first_rows.append(self._first_rows[-1] + rows)
            self._firsts.append([taken[length] + n * rows for length in uses for n in range(uses[length])])
            for length, count in uses.items():
                taken[length] += count * rows
                left[length] -= count * rows
                if not left[length]:
                    present.remove(length)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def members(self, row: int) -> list[int]:
        group = bisect.bisect_right(self._first_rows, row) - 1
        return [self._by_length[first + row - self._first_rows[group]] for first in self._firsts[group]]


def _rows(
    proteins: Sequence[bytes],
    count: int,
    members: Callable[[int], list[int]],
    seq_length: int,
    global_batch_size: int,
    seed: int,
    multiple: int,
) -> Source:
    @lru_cache(maxsize=2)
    def order(epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([seed % 2**64, epoch]).permutation(count)

    def sample(step: int, place: int) -> Tokens:
        epoch, index = divmod(step * global_batch_size + place, count)
        rows, start, random = np.tile([[PAD], [NO_LABEL], [0]], seq_length), 0, generator(seed, step, place)
        for number, member in enumerate(members(order(epoch)[index]), start=1):
            inputs, labels = _masked(proteins[member], seq_length - 2, random)
            rows[:, start : start + len(inputs)] = inputs, labels, np.full(len(inputs), number)
            start += -(len(inputs) // -multiple) * multiple
        return rows

    return sample


def _masked(protein: bytes, most: int, random: np.random.Generator) -> tuple[Tokens, Tokens]:
    """Returns the inputs and the labels of at most `most` residues, with the start and end tokens."""
    length = min(len(protein), most)
    start = random.integers(len(protein) - length + 1)
    residues = np.frombuffer(protein[start : start + length].translate(_TOKENS), np.uint8).astype(np.int64)
    # Of the places to predict, 80% show the mask, 10% a random residue and 10% the true one.
    chosen, fate = choose_masked(random, length), random.random(length)
    swapped = _FIRST_RESIDUE + random.integers(_STANDARD_RESIDUES, size=length)
    shown = np.select([chosen & (fate < 0.8), chosen & (fate < 0.9)], [MASK, swapped], residues)
    labels = np.where(chosen, residues, NO_LABEL)
    return np.concatenate([[CLS], shown, [EOS]]), np.pad(labels, 1, constant_values=NO_LABEL)


def generator(seed: int, step: int, place: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, step, place])


def token_dropout_scales(inputs: Tokens, documents: Tokens) -> NDArray[np.float32]:
    """Returns the factor for each token's embedding. ESM-2 zeroes the masked tokens, and rescales the others.

    The scale is the share of tokens that masking leaves on average, over the share left in this protein.
    """
    masked, distinct = inputs == MASK, documents + np.arange(len(inputs))[:, None] * (documents.max() + 1)
    left = (
        1 - np.bincount(distinct.ravel(), masked.ravel())[distinct] / np.bincount(distinct.ravel())[distinct]
    )
    return (~masked * (1 - 0.8 * MASKED_SHARE) / left).astype(np.float32)


def choose_masked(random: np.random.Generator, length: int) -> NDArray[np.bool_]:
    """Chooses the places to predict. Their number differs between samples, and is never zero."""
    draws = random.random(length)
    return draws <= max(MASKED_SHARE, draws.min())


if __name__ == "__main__":
    try:
        for fasta in map(Path, sys.argv[1:] or sys.exit(__doc__)):
            write_index(fasta, index := index_path(fasta, fasta.parent))
            print(f"{len(IndexedProteins(index)):,} proteins are indexed in {index}.")
    except (FastaError, OSError) as error:
        sys.exit(f"Error: {error}")
