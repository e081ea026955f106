"""The limits on a search whose trials run a user's own script."""

from dataclasses import replace

from autotune.job.software import Software
from autotune.knobs.config import KNOBS
from autotune.knobs.knob import Rule
from autotune.space.rules import ExtraRules
from autotune.space.space import BASELINE, Space

# These leave every weight on its rank and every layer's code as it is, so they hold for any model.
SAFE_KNOBS = (
    *("micro_batch_size", "recompute_granularity", "recompute_modules", "recompute_method"),
    *("recompute_num_layers", "use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"),
    *("bucket_size", "average_in_collective", "muon_ns_batch_size"),
)


def safe_part(space: Space) -> Space:
    """Holds all but the safe knobs at the baseline's values. What the user's own space lists is searched."""
    unsafe = {name: BASELINE for name, knob in KNOBS.items() if name not in SAFE_KNOBS and not knob.held}
    return replace(space, knobs={**space.knobs, **unsafe} if space.shipped else {**unsafe, **space.knobs})


def script_rules(software: Software) -> ExtraRules:
    """Returns the rules against what only the built-in trainer can do without Transformer Engine."""
    reason = "In a script, sequence parallelism needs Transformer Engine."
    return {
        "sequence_parallel": [
            Rule(reason, lambda t: t["sequence_parallel"] & (not software.transformer_engine))
        ]
    }
