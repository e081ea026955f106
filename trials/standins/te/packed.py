"""Stands in for the kernels on packed sequences, whose layout Transformer Engine calls THD.

A tensor holds the tokens of several documents in a row, and `ends` has the position at which each one ends.
"""

from typing import Any

import torch
from torch import Tensor

from .kernel import refuse


def spans(ends: Tensor, padded_ends: Tensor | None, tokens: int) -> list[slice]:
    """Returns where each document's tokens lie. Meta tensors have no values, so they hold one document."""
    if ends.is_meta:
        return [slice(0, tokens)]
    starts = (ends if padded_ends is None else padded_ends).tolist()
    return [slice(start, start + length) for start, length in zip(starts, ends.diff().tolist(), strict=False)]


def _halves(ends: Tensor, half: int, tokens: int) -> Tensor:
    """Returns the positions in the first or the second half of every document."""
    if ends.is_meta:
        return ends.new_empty(tokens // 2, dtype=torch.long)
    return torch.cat([torch.arange(s.start, s.stop).view(2, -1)[half] for s in spans(ends, None, tokens)])


def thd_get_partitioned_indices(ends: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Context parallelism gives a rank one piece from each end of every document."""
    if ends.is_meta:
        return ends.new_empty(tokens // ranks)
    pieces = (torch.arange(s.start, s.stop).view(2 * ranks, -1) for s in spans(ends, None, tokens))
    return torch.cat([each[[rank, -1 - rank]].flatten() for each in pieces]).int()


def thd_read_half_tensor(x: Tensor, ends: Tensor, half: int) -> Tensor:
    own = _halves(ends, half, len(x))
    read = x.new_zeros(len(x) // 2, *x.shape[1:])
    read[: len(own)] = x[own]
    return read


def thd_read_second_half_lse(sums: Tensor, ends: Tensor, is_packed: bool, length: int) -> Tensor:
    refuse(not is_packed, "log-sum-exps that are padded by document")
    own = _halves(ends, 1, sums.size(1))
    return torch.nn.functional.pad(sums[:, own], (0, length - len(own)))


def thd_second_half_lse_correction(sums: Tensor, step_sums: Tensor, ends: Tensor, is_packed: bool) -> None:
    own = _halves(ends, 1, sums.size(1))
    sums[:, own] = torch.logaddexp(sums[:, own], step_sums[:, : len(own)])


def thd_out_correction(out: Tensor, step_out: Tensor, *rest: Any) -> None:
    """Adds one step of ring attention to the output. From 2.21 on, it also rescales the earlier steps."""
    *earlier_sums, sums, step_sums, ends, only_second_half, _ = rest
    own = _halves(ends, 1, len(out)) if only_second_half else torch.arange(len(out), device=out.device)

    def weighed(part: Tensor, part_sums: Tensor) -> Tensor:
        # A query that has seen no key yet has a sum of minus infinity.
        return part.float() * (part_sums - sums[:, own]).exp().nan_to_num(0).T[..., None]

    so_far = weighed(out[own], earlier_sums[0][:, own]) if earlier_sums else out[own]
    out[own] = (so_far + weighed(step_out[: len(own)], step_sums[:, : len(own)])).to(out.dtype)


def thd_grad_correction(grad: Tensor, step_grad: Tensor, ends: Tensor, *actions: str) -> None:
    """Does one action to each half. If that is "none" or "zero", `step_grad` holds only the other half."""
    is_whole = not {"none", "zero"} & set(actions)
    for half, action in enumerate(actions):
        own = _halves(ends, half, len(grad))
        step = step_grad[own] if is_whole else step_grad[: len(own)]
        if action != "none":
            grad[own] = 0 if action == "zero" else step if action == "copy" else grad[own] + step


KERNELS = {name: kernel for name, kernel in dict(globals()).items() if name.startswith("thd_")}
