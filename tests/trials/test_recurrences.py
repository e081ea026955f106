"""The stand-ins for Mamba's and DeltaNet's kernels, against their recurrences taken a token at a time."""

import pytest

ENDS = [0, 3, 10]


@pytest.fixture
def draw():
    import torch

    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).requires_grad_()


def assert_same(ours, theirs, inputs):
    import torch

    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    grads = (torch.autograd.grad(each.square().sum(), inputs) for each in (ours, theirs))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-2)


def test_the_delta_rule_starts_anew_in_each_packed_document(draw):
    import torch

    from autotune.trials.standins import recurrences

    q, k, v, g, beta = inputs = (
        draw(1, 10, 2, 4),
        draw(1, 10, 2, 4),
        draw(1, 10, 2, 3),
        draw(1, 10, 2),
        draw(1, 10, 2),
    )
    ours = recurrences.chunk_gated_delta_rule(
        q, recurrences.l2norm(k), v, -g.abs(), beta.sigmoid(), torch.tensor(ENDS).int()
    )[0]
    keys, outputs = torch.nn.functional.normalize(k, dim=-1), []
    for t in range(10):
        state = torch.zeros(2, 4, 3) if t in ENDS else state * (-g[0, t].abs()).exp()[:, None, None]  # noqa: F821
        missing = v[0, t] - torch.einsum("hk,hkv->hv", keys[0, t], state)
        state = state + keys[0, t, :, :, None] * (beta[0, t].sigmoid()[:, None] * missing)[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[0, t], state) / 2)
    assert_same(ours, torch.stack(outputs)[None], inputs)


def test_mambas_convolution_and_scan_start_anew_in_each_packed_document(draw):
    import torch
    from torch.nn import functional

    from autotune.trials.standins import recurrences

    heads, width, states = 2, 3, 4
    channels = heads * width + 2 * states
    packed, weight, bias, dt_bias, a, d = inputs = (
        *(draw(1, 10, heads * width + channels + heads), draw(channels, 4), draw(channels)),
        *(draw(heads), draw(heads), draw(heads)),
    )
    documents = torch.tensor([[0] * 3 + [1] * 7])
    ours = recurrences.mamba_split_conv1d_scan_combined(
        packed, weight, bias, dt_bias, -a.exp(), d, width, 1, documents
    )
    outputs = []
    for document in packed[0].split([3, 7]):
        z, xbc, dt = document.split([heads * width, channels, heads], -1)
        xbc = functional.silu(
            functional.conv1d(functional.pad(xbc.T, (3, 0)), weight[:, None], bias, groups=channels).T
        )
        x, b, c = xbc.split([heads * width, states, states], -1)
        x, dt, state = (
            x.view(-1, heads, width),
            functional.softplus(dt + dt_bias),
            torch.zeros(heads, width, states),
        )
        for t in range(len(document)):
            state = (
                state * (-a.exp() * dt[t]).exp()[:, None, None] + (dt[t, :, None] * x[t])[..., None] * b[t]
            )
            outputs.append((state @ c[t] + d[:, None] * x[t]).flatten() * functional.silu(z[t]))
    assert_same(ours, torch.stack(outputs)[None], inputs)
