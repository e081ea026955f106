"""Mamba-2's scan and the gated delta rule in plain PyTorch, under their packages' names and arguments.

Both are written as masked attention, which is exact and short, and quick enough for a CPU's short sequences.
Tensors have the batch first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .te.kernel import as_one_kernel

DELTA_CHUNK = 64  # The real delta rule keeps this many values for each token and head.


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        function: Callable[..., Tensor],
        also_kept: Callable[[Tensor], list[Tensor]],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.function, ctx.count = function, len(inputs)
        out = as_one_kernel(lambda: function(*(x.float() for x in inputs)).to(inputs[0].dtype).contiguous())()
        ctx.save_for_backward(*inputs, *also_kept(out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[: ctx.count]

        def gradients() -> list[Tensor]:
            with torch.enable_grad():
                wide = [x.detach().float().requires_grad_() for x in inputs]
                grads = torch.autograd.grad(ctx.function(*wide), wide, grad.float())
            return [each.to(x.dtype) for each, x in zip(grads, inputs, strict=True)]

        return None, None, *as_one_kernel(gradients)()


def fused(
    function: Callable[..., Tensor],
    *inputs: Tensor,
    also_kept: Callable[[Tensor], list[Tensor]] = lambda out: [],
) -> Tensor:
    """Runs the function in fp32 as one kernel. It keeps its inputs, and whatever `also_kept` makes."""
    return _Kernel.apply(function, also_kept, *inputs)


def _documents(x: Tensor, ends: Tensor | None) -> Tensor:
    """Returns the number of each token's packed document."""
    places = torch.arange(x.size(1), device=x.device, dtype=torch.int32)
    return torch.bucketize(places, ends[1:], right=True) if ends is not None else torch.zeros_like(places)


def _convolve(x: Tensor, weight: Tensor, documents: Tensor) -> Tensor:
    """Each channel sums its last few values, but none from an earlier document."""
    out = x * weight[:, -1]
    for back in range(1, min(weight.size(1), x.size(1))):
        same = (documents[back:] == documents[:-back])[:, None]
        out = out + functional.pad(x[:, :-back] * same, (0, 0, back, 0)) * weight[:, -1 - back]
    return out


def _decays(rates: Tensor, documents: Tensor) -> Tensor:
    """Returns how much of each earlier token's state reaches each token, as [batch, heads, to, from]."""
    sums = rates.cumsum(1).mT
    reaches = (documents[:, None] == documents).tril()
    return (sums[..., :, None] - sums[..., None, :]).masked_fill(~reaches, -torch.inf).exp()


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    weight: Tensor,
    bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    headdim: int,
    ngroups: int,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Tensor:
    heads, documents = len(A), _documents(zxbcdt, None) if seq_idx is None else seq_idx[0]

    def scan(zxbcdt: Tensor, weight: Tensor, bias: Tensor, dt_bias: Tensor, A: Tensor, D: Tensor) -> Tensor:
        z, xbc, dt = zxbcdt.split([heads * headdim, len(weight), heads], -1)
        x, bc = functional.silu(_convolve(xbc, weight, documents) + bias).tensor_split([heads * headdim], -1)
        x, dt = x.unflatten(-1, (heads, headdim)), functional.softplus(dt + dt_bias)
        B, C = bc.unflatten(-1, (2, ngroups, -1)).repeat_interleave(heads // ngroups, 3).unbind(2)
        weights = torch.einsum("bthn,bshn->bhts", C, B) * _decays(dt * A, documents)
        y = torch.einsum("bhts,bshp->bthp", weights, x * dt[..., None]) + x * D[:, None]
        return y.flatten(2) * functional.silu(z)

    # The real kernel also keeps its output from before the gate.
    return fused(scan, zxbcdt, weight, bias, dt_bias, A, D, also_kept=lambda out: [torch.empty_like(out)])


def grouped_rms_norm(x: Tensor, weight: Tensor, eps: float, group_size: int) -> Tensor:
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return (
            functional.rms_norm(x.unflatten(-1, (-1, group_size)), (group_size,), eps=eps).flatten(-2)
            * weight
        )

    return fused(
        norm, x, weight, also_kept=lambda out: [out.new_empty(out.numel() // group_size, dtype=torch.float32)]
    )


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    documents = _documents(x, cu_seqlens)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        return functional.silu(_convolve(x, weight, documents) + bias)

    return fused(convolve, x, weight, *([] if bias is None else [bias])), None


class _L2Norm(torch.autograd.Function):
    """Unlike the other kernels, it keeps its output and not its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = as_one_kernel(lambda: (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt())()
        y = as_one_kernel(lambda: (x * scale).to(x.dtype))()
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        return as_one_kernel(
            lambda: (scale * (grad - y * (grad.float() * y).sum(-1, keepdim=True))).to(y.dtype)
        )()


def l2norm(x: Tensor) -> Tensor:
    return _L2Norm.apply(x)


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    documents = _documents(q, cu_seqlens)

    def rule(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        q, k, v, beta = (x.transpose(1, 2) for x in (q, k, v, beta[..., None]))
        decays = _decays(g, documents)
        # Each token writes what the state does not yet give for its key. That is a triangular system.
        written = torch.linalg.solve_triangular(
            beta * decays * (k @ k.mT), beta * v, upper=False, unitriangular=True
        )
        return ((decays * (q @ k.mT)) @ written).transpose(1, 2) * q.size(-1) ** -0.5

    return fused(
        rule, v, q, k, g, beta, also_kept=lambda out: [out.new_empty(*out.shape[:3], DELTA_CHUNK)]
    ), None


def hadamard_transform(x: Tensor, scale: float) -> Tensor:
    matrix = x.new_full((1, 1), scale)
    while len(matrix) < x.size(-1):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return x @ matrix


OF_DELTA_NET = (causal_conv1d, chunk_gated_delta_rule, l2norm)
