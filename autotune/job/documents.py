"""Describes the lengths of a job's documents, and the rows that a loader makes of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from autotune.schema import Record

GROUPS = 32
Length = Annotated[int, Field(gt=0, le=2**40)]


class Documents(Record):
    """The documents' lengths in tokens, before any is cut to the sequence length."""

    # The documents are sorted by length and split into equal groups. These are the groups' mean lengths.
    # A single entry means that only the mean is known.
    lengths: Annotated[tuple[Length, ...], Field(min_length=1, max_length=GROUPS)]

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        """Summarises the lengths of all the documents, or of a sample of them."""
        # Repeating each length makes the groups equal, whatever the number of documents.
        groups = np.repeat(np.sort(lengths), GROUPS).reshape(GROUPS, -1)
        means = tuple(round(mean) for mean in groups.mean(axis=1).tolist())
        return cls(lengths=means)

    def cut_to(self, seq_length: int) -> tuple[int, ...]:
        return tuple(min(length, seq_length) for length in self.lengths)


@lru_cache(maxsize=64)
def packed_share(lengths: tuple[int, ...], seq_length: int) -> float:
    """Returns the share of packed rows that documents fill, when each row takes the longest that still fit.

    A mean alone does not say how well documents fit together. Lengths that vary fill nearly all of a row.
    """
    if len(lengths) == 1:
        return 1.0
    left = [1.0] * len(lengths)  # the amount of each group that is not in a row yet
    rows = 0.0
    while any(left):
        room, counts = seq_length, {}
        for group in sorted(range(len(lengths)), key=lambda group: -lengths[group]):
            if left[group] and lengths[group] <= room:
                counts[group], room = divmod(room, lengths[group])
        # Rows like this one are made until one of their groups runs out.
        repeats = min(left[group] / count for group, count in counts.items())
        for group, count in counts.items():
            left[group] = max(round(left[group] - repeats * count, 9), 0)
        rows += repeats
    return round(sum(lengths) / (rows * seq_length), 3)  # The groups of lengths are no more exact than that.
