"""ESM-2's token dropout, on padded and on packed rows."""

import numpy as np

from autotune.trials.esm2.esm2_data import CLS, EOS, MASK, PAD, token_dropout_scales

FIRST, SECOND = [CLS, MASK, 5, EOS], [CLS, 7, MASK, MASK, 9, EOS]
ONE, TWO = 0.88 / (3 / 4), 0.88 / (4 / 6)
EXPECTED = [ONE, 0, ONE, ONE, TWO, TWO, 0, 0, TWO, TWO]


def test_masked_tokens_are_zeroed_and_the_rest_rescaled_for_each_sample():
    documents = np.array([[1, 1, 1, 1, 0, 0], [1] * 6])
    scales = token_dropout_scales(np.array([[*FIRST, PAD, PAD], SECOND]), documents)
    np.testing.assert_allclose(scales[documents > 0], EXPECTED, rtol=1e-6)


def test_a_packed_protein_is_rescaled_by_its_own_masked_share():
    documents = np.array([[1] * 4 + [2] * 6 + [0]])
    scales = token_dropout_scales(np.array([[*FIRST, *SECOND, PAD]]), documents)
    np.testing.assert_allclose(scales[documents > 0], EXPECTED, rtol=1e-6)
