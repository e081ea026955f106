"""Draws a weight's initial values, for both kinds of trainer."""

import math
import re

import torch

# Mamba and DeltaNet start these at random too, each in a range of its own.
OF_MIXERS = re.compile(r"A_log|dt_bias|conv1d")


def draw_values(
    name: str, whole: torch.Tensor, std: float, generator: torch.Generator | None
) -> torch.Tensor:
    """Fills `whole` from about the distribution that Megatron uses for a weight of this name."""
    if "A_log" in name:
        return whole.uniform_(1, 16, generator=generator).log_()
    if "dt_bias" in name:
        return whole.uniform_(math.log(0.001), math.log(0.1), generator=generator)
    if "conv1d" in name:
        return whole.uniform_(-0.5, 0.5, generator=generator)
    return whole.normal_(std=std, generator=generator)
