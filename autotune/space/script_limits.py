"""The limits on a search whose trials run a user's own script."""

from dataclasses import replace

from autotune.knobs.config import KNOBS
from autotune.space.space import BASELINE, Space

SAFE_KNOBS = [name for name, knob in KNOBS.items() if knob.safe_for_any_model]


def safe_part(space: Space, has_own_code: bool) -> Space:
    """Searches only the knobs that suit a model with unknown layers, and holds the rest at the baseline's.

    What the user's own space lists is searched too.
    """
    splits = ["between layers or experts"] + ([] if has_own_code else ["within layers"])
    unsafe = {
        name: BASELINE
        for name, knob in KNOBS.items()
        if not (knob.safe_for_any_model or knob.held or knob.splits in splits)
    }
    return replace(space, knobs={**space.knobs, **unsafe} if space.shipped else {**unsafe, **space.knobs})
