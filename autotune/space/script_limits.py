"""The limits on a search whose trials run a user's own script."""

from dataclasses import replace

from autotune.knobs.config import KNOBS
from autotune.space.space import BASELINE, Space

SAFE_KNOBS = [name for name, knob in KNOBS.items() if knob.safe_for_any_model]


def safe_part(space: Space) -> Space:
    """Holds all but the safe knobs at the baseline's values. What the user's own space lists is searched."""
    unsafe = {name: BASELINE for name, knob in KNOBS.items() if name not in SAFE_KNOBS and not knob.held}
    return replace(space, knobs={**space.knobs, **unsafe} if space.shipped else {**unsafe, **space.knobs})
