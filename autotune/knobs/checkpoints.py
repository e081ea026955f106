"""Checkpoint formats, and the sets of them that a knob names as still resuming after it changes.

tests/knobs/test_resuming.py saves and resumes on real ranks for each declaration.
"""

from typing import Literal, get_args

# A format also says whether the optimizer's state is loaded. Those that end in "weights" load none.
CheckpointFormat = Literal[
    "torch",
    "torch weights",
    "torch_dist",  # the distributed optimizer's default, which stores its state bucket by bucket
    "torch_dist reshardable",  # the optimizer's state is stored parameter by parameter
    "torch_dist weights",
    "fsdp_dtensor",  # Megatron-LM loads no such weights without their optimizer
    "unknown",
]
Formats = frozenset[CheckpointFormat]

DESCRIPTIONS: dict[CheckpointFormat, str] = {
    "torch": "the `torch` format, which has a file for each rank",
    "torch weights": "the `torch` format, of which only the weights are loaded",
    "torch_dist": "the `torch_dist` format, with the optimizer's state stored by bucket",
    "torch_dist reshardable": "the `torch_dist` format, with fully reshardable optimizer state",
    "torch_dist weights": "the `torch_dist` format, of which only the weights are loaded",
    "fsdp_dtensor": "the `fsdp_dtensor` format",
    "unknown": "a format that autotune has not tested",
}

# The knob touches nothing that any checkpoint stores.
EVERY_FORMAT: Formats = frozenset(get_args(CheckpointFormat))
KNOWN_FORMATS: Formats = EVERY_FORMAT - {"unknown"}
# The knob changes the optimizer's state, but not the weights.
WEIGHTS_ONLY: Formats = frozenset({"torch weights", "torch_dist weights"})
# The knob changes which rank holds which weights.
RESHARDED: Formats = frozenset({"torch_dist reshardable", "torch_dist weights"})
# The knob changes the buffers and buckets that hold the gradients.
ANY_BUCKETS: Formats = KNOWN_FORMATS - {"torch_dist"}
