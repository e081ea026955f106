"""Reads the `stack` key of a stored file, which describes the installed software."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from autotune.job.software import Software

# Earlier releases also wrote these keys there. Each one only repeats what the job and the config say.
_COPIES = {
    *("attention", "apex", "cross_entropy_fusion", "attention_mask", "deterministic", "fp8", "cp_comm_type"),
    *("wgrad_deferral_limit", "num_distributed_optimizer_instances", "microbatch_group_size_per_vp_stage"),
    "end_stage_layers",
}


def _without_copies(stack: Any) -> Any:
    if not isinstance(stack, dict):
        return stack
    software = {key: value for key, value in stack.items() if key not in _COPIES}
    # `apex` meant that Transformer Engine was installed, but that the config chose local layers.
    return software | {"transformer_engine": True} if stack.get("apex") else software


StoredSoftware = Annotated[Software, BeforeValidator(_without_copies)]
