"""Samples that depend on the seed, the step and their place in the global batch, never on the layout."""

from typing import Any

import numpy as np

from ..esm2.esm2_data import NO_LABEL, Source, Tokens, choose_masked, generator


def synthetic(model: Any, seq_length: int, seed: int) -> Source:
    """Makes learnable tokens: their frequencies follow Zipf's law, and half repeat the one before."""
    mask_token = model.vocab_size - 1  # as in ESM-2
    places = np.arange(seq_length + 1)

    def sample(step: int, place: int) -> Tokens:
        random = generator(seed, step, place)
        fresh = (model.vocab_size ** random.random(len(places))).astype(np.int64) - 1
        tokens = fresh[np.maximum.accumulate(places * (random.random(len(places)) < 0.5))]
        inputs, visible = tokens[:-1], np.ones(seq_length, np.int64)
        if not model.masked_lm:
            return np.stack([inputs, tokens[1:], visible])
        chosen = choose_masked(random, seq_length)
        return np.stack([np.where(chosen, mask_token, inputs), np.where(chosen, inputs, NO_LABEL), visible])

    return sample
