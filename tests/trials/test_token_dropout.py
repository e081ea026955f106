"""ESM-2's token dropout, on a module that is called as Megatron's embedding is."""

import pytest

from autotune.trials.esm2.esm2_data import CLS, EOS, MASK, PAD, add_token_dropout


@pytest.mark.parametrize(("rank", "places"), [(0, slice(0, 6)), (0, slice(0, 3)), (1, slice(3, 6))])
def test_masked_tokens_are_zeroed_and_the_rest_rescaled_for_each_sample(rank, places):
    import torch

    class Embedding(torch.nn.Module):
        def forward(self, input_ids):
            return torch.ones(6, 2, 1)[places]  # sequence parallelism leaves a rank only its own places

    embedding = Embedding()
    add_token_dropout(embedding, rank)
    tokens = torch.tensor([[CLS, MASK, 5, EOS, PAD, PAD], [CLS, 7, MASK, MASK, 9, EOS]])
    first, second = 0.88 / (3 / 4), 0.88 / (4 / 6)
    expected = torch.tensor([[first, 0, first, first, first, first], [second, second, 0, 0, second, second]])
    torch.testing.assert_close(embedding(input_ids=tokens)[..., 0], expected.T[places])
