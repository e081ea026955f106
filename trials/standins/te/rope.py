"""Stands in for the kernels of rotary position embeddings."""

from functools import partial

import torch
from torch import Tensor

from .kernel import refuse
from .packed import spans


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
    covered = layout in ("NVTE_SBHD", "NVTE_THD") and start_positions is None
    refuse(not covered, f"rotary positions on the layout {layout}")
    if sequence_ends is not None:  # Each packed document counts its positions from zero.
        out = x.clone(memory_format=torch.contiguous_format)
        for span in [] if x.is_meta else spans(sequence_ends // cp_size, None, len(x)):
            alone = x[span, None], angles, None, "NVTE_SBHD", interleaved, None, cp_size, cp_rank
            out[span] = _rotate(*alone, direction=direction)[:, 0]
        return out
    if cp_size > 1 and len(x):  # a rank holds one piece from each end of the sequence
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
