"""Samples that depend on the seed, the step and their place in the global batch, never on the layout."""

import math
from typing import Any

import numpy as np

from ..esm2.esm2_data import NO_LABEL, Source, Tokens, choose_masked, generator

# Synthetic documents have a multiple of this many tokens, so that up to 8 context ranks can split them.
DOCUMENT_MULTIPLE = 16


def synthetic(
    model: Any, seq_length: int, seed: int, packed_lengths: list[int] | None = None, context_ranks: int = 1
) -> Source:
    """Makes learnable tokens: their frequencies follow Zipf's law, and half repeat the one before.

    Every row is full, which takes the most memory. A packed row has documents of `packed_lengths`.
    """
    multiple = math.lcm(
        math.gcd(DOCUMENT_MULTIPLE, seq_length), 2 * context_ranks if context_ranks > 1 else 1
    )
    lengths = (
        np.maximum(np.round(np.array(packed_lengths or [seq_length]) / multiple), 1).astype(int) * multiple
    )
    mask_token = model.vocab_size - 1  # as in ESM-2
    places = np.arange(seq_length + 1)

    def sample(step: int, place: int) -> Tokens:
        random = generator(seed, step, place)
        fresh = (model.vocab_size ** random.random(len(places))).astype(np.int64) - 1
        tokens = fresh[np.maximum.accumulate(places * (random.random(len(places)) < 0.5))]
        inputs, documents = tokens[:-1], np.ones(seq_length, np.int64)
        if packed_lengths:
            ends = random.choice(lengths, seq_length // lengths.min() + 1).cumsum()
            documents += np.searchsorted(ends, places[:-1], side="right")
        if not model.masked_lm:
            return np.stack([inputs, tokens[1:], documents])
        chosen = choose_masked(random, seq_length)
        return np.stack([np.where(chosen, mask_token, inputs), np.where(chosen, inputs, NO_LABEL), documents])

    return sample
