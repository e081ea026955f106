"""Finds the options that no other option beats on every cost."""

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows

LARGE_GROUP = 256


def undominated(costs: Floats, groups: Rows) -> Rows:
    """Returns the columns that no other column of their group matches or beats in every row of `costs`."""
    scaled = costs / np.maximum(costs.max(axis=1, keepdims=True), 1e-30)
    # In this order, a column can be dominated only by an earlier one of its group.
    order = np.lexsort((scaled.sum(axis=0), groups))
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    kept = _of_small_groups(costs, groups, order[np.repeat(sizes <= LARGE_GROUP, sizes)])
    for start, size in zip(starts[sizes > LARGE_GROUP], sizes[sizes > LARGE_GROUP], strict=True):
        columns = order[start : start + size]
        kept.append(columns[_of_large_group(costs[:, columns])])
    return np.sort(np.concatenate(kept))


def first_of_each_group(order: Rows, groups: Rows) -> Rows:
    """Returns the first row of each group when the rows are taken in `order`, still in that order."""
    return order[np.sort(np.unique(groups[order], return_index=True)[1])]


def _of_small_groups(costs: Floats, groups: Rows, left: Rows) -> list[Rows]:
    """Each round keeps the first column of every group, and drops the columns that it dominates."""
    kept = []
    while len(left):
        _, starts, group = np.unique(groups[left], return_index=True, return_inverse=True)
        kept.append(left[starts])
        left = left[(costs[:, left] < costs[:, left[starts][group]]).any(axis=0)]
    return kept


def _of_large_group(costs: Floats) -> Rows:
    """A knob with many values can leave thousands undominated, so each round keeps a block of columns."""
    # Small integers compare faster than floats, and the pipeline's stages often rank the columns alike.
    ranked = (np.unique(row, return_inverse=True)[1].astype(np.min_scalar_type(len(row))) for row in costs)
    ranks = np.stack(list({row.tobytes(): row for row in ranked}.values()))
    left, kept = np.arange(costs.shape[1]), []
    while len(left):
        block, left = left[:LARGE_GROUP], left[LARGE_GROUP:]
        block = block[~np.triu(_dominates(ranks, block, block), 1).any(axis=0)]
        kept.append(block)
        left = left[~_dominates(ranks, block, left).any(axis=0)]
    return np.concatenate(kept)


def _dominates(ranks: Rows, some: Rows, others: Rows) -> Mask:
    """Returns a matrix that says whether each of `some` dominates each of `others`."""
    found = np.ones((len(some), len(others)), bool)
    for row in ranks:
        found &= row[some, None] <= row[others]
    return found
