"""Stands in for the kernels of rotary position embeddings."""

from functools import partial

import torch
from torch import Tensor

from .kernel import refuse


def _rotate(
    x: Tensor,
    angles: Tensor,
    start_positions: Tensor | None,
    layout: str,
    interleaved: bool,
    sequence_ends: Tensor | None,
    cp_size: int,
    cp_rank: int,
    *,
    direction: int,
) -> Tensor:
    refuse(layout != "NVTE_SBHD" or start_positions is not None, f"rotary positions on the layout {layout}")
    if cp_size > 1:  # a rank holds one piece from each end of the sequence
        pieces = angles[: len(x) * cp_size].chunk(2 * cp_size)
        angles = torch.cat([pieces[cp_rank], pieces[-1 - cp_rank]])
    angles, width = angles[: len(x)], angles.size(-1)
    turning = x[..., :width].float()
    if interleaved:
        quarter_turn = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        quarter_turn = torch.cat([-second, first], -1)
    turned = turning * angles.cos() + direction * quarter_turn * angles.sin()
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1).contiguous()


KERNELS = {
    "fused_rope_backward": partial(_rotate, direction=-1),
    "fused_rope_forward": partial(_rotate, direction=1),
}
