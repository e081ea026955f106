"""What follows from a loader whose micro batches are only as long as their samples need."""

from autotune.knobs.knob import Rule
from autotune.space.rules import ExtraRules

FULL_ROWS_NOTE = (
    "Your loader's micro batches vary in length. Predictions and trials use the longest that it can make, "
    "so the memory is the most that your run can need, and its steps on shorter samples are faster."
)
# Trials run only full rows, so they would not show that these fail on shorter ones.
VARYING_ROWS: ExtraRules = {
    "tp_comm_overlap": [
        Rule(
            "tp_comm_overlap needs micro batches of one length, and your loader's vary.",
            lambda t: t["tp_comm_overlap"],
            own_config="warned",
        )
    ],
    "cuda_graph_impl": [
        Rule(
            "CUDA graphs need micro batches of one length, and your loader's vary.",
            lambda t: ~t.equals("cuda_graph_impl", "none"),
            own_config="warned",
        )
    ],
    "moe_token_dispatcher_type": [
        Rule(
            "The allgather dispatcher needs micro batches of one length, and your loader's vary.",
            lambda t: t.model.moe is not None and t.equals("moe_token_dispatcher_type", "allgather"),
            own_config="warned",
        )
    ],
}
