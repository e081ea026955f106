"""Reads protein sequences from a FASTA file, and makes ESM-2's masked-LM samples from them.

`python esm2_data.py proteins.fasta` indexes a large file ahead of training.
"""

import array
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
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]
# This maps a step and a place in its batch to three rows: the inputs, the labels and the padding mask.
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

    @lru_cache(maxsize=2)
    def order(epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([seed % 2**64, epoch]).permutation(len(proteins))

    def sample(step: int, place: int) -> Tokens:
        epoch, index = divmod(step * global_batch_size + place, len(proteins))
        protein, random = proteins[order(epoch)[index]], generator(seed, step, place)
        length = min(len(protein), seq_length - 2)
        start = random.integers(len(protein) - length + 1)
        residues = np.frombuffer(protein[start : start + length].translate(_TOKENS), np.uint8)

        # Of the places to predict, 80% show the mask, 10% a random residue and 10% the true one.
        chosen, fate = choose_masked(random, length), random.random(length)
        swapped = _FIRST_RESIDUE + random.integers(_STANDARD_RESIDUES, size=length)
        shown = np.select([chosen & (fate < 0.8), chosen & (fate < 0.9)], [MASK, swapped], residues)

        inputs, labels, visible = rows = np.tile([[PAD], [NO_LABEL], [0]], seq_length)
        inputs[: length + 2] = np.concatenate([[CLS], shown, [EOS]])
        labels[1 : length + 1][chosen] = residues[chosen]
        visible[: length + 2] = 1
        return rows

    return sample


def generator(seed: int, step: int, place: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, step, place])


def add_token_dropout(embedding: Any, tensor_rank: int) -> None:
    """Makes Megatron's embedding module zero the masked tokens, and rescale the others, as ESM-2 does.

    The scale is the share of tokens that masking leaves on average, over the share left in this sample.
    """

    def drop(module: Any, arguments: Any, keywords: dict[str, Any], output: Any) -> Any:
        tokens = keywords["input_ids"]  # batch first, while the output has the sequence first
        masked = tokens == MASK
        left = 1 - masked.sum(1, keepdim=True) / (tokens != PAD).sum(1, keepdim=True)
        scales = (~masked * (1 - 0.8 * MASKED_SHARE) / left).T
        if len(output) < len(scales):  # sequence parallelism has given this rank a part of the sequence
            scales = scales.split(len(output))[tensor_rank]
        return output * scales.unsqueeze(2).to(output.dtype)

    embedding.register_forward_hook(drop, with_kwargs=True)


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
