"""The order in which an experienced user would consider configs, and which features are risky."""

from typing import NamedTuple

import numpy as np

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.knobs.config import KNOBS, knobs_in
from autotune.knobs.knob import Knob, RowValues
from autotune.knobs.table import ConfigTable

# A user interleaves a pipeline, and shrinks its micro batches, until the bubble is at most this fraction.
USUAL_BUBBLE = 0.05
# Tensor-parallel overlap is usual from this hidden size, where there is enough work to hide the traffic.
OVERLAP_HIDDEN_SIZE = 4096
# A pipeline is preferred to context parallelism that leaves a rank fewer tokens of a sequence than this.
CONTEXT_TOKENS = 8192
# With fewer tokens x hidden size² than this on a tensor-parallel rank, its kernels take under a millisecond.
LEAST_WORK = 4e10


class _Preference(NamedTuple):
    knob: str | None  # None for a rule of thumb that needs whole configs
    cost: RowValues  # lower is more usual


def _low(name: str) -> _Preference:
    """Prefers a flag to be off, or a count to be small."""
    return _Preference(name, lambda t: t[name])


def _on(name: str) -> _Preference:
    return _Preference(name, lambda t: ~t[name])


def _usual(name: str) -> _Preference:
    """Prefers the value that a second-round knob has in the first round."""
    is_usual = KNOBS[name].first_round
    assert is_usual
    return _Preference(name, lambda t: np.logical_not(is_usual(t)))


def _doublings(ratio: Floats) -> Floats:
    return np.ceil(np.log2(np.maximum(ratio, 1)))


def _starved(t: ConfigTable) -> Floats:
    work = t.mbs * (t.job.seq_length / t.cp) * t.model.hidden_size**2 / t.tp
    return np.where(t.tp > 1, _doublings(LEAST_WORK / work), 0)


def _large_bubble(t: ConfigTable) -> Floats:
    return _doublings((t.pp - 1) / (t.vpp * np.maximum(t.micro_batches, 1)) / USUAL_BUBBLE)


def _unusual_overlap(t: ConfigTable) -> Mask:
    return t["tp_comm_overlap"] != (t["sequence_parallel"] & (t.model.hidden_size >= OVERLAP_HIDDEN_SIZE))


def _unusual_updates(t: ConfigTable) -> Mask:
    """Nobody resizes buckets or gives up an overlap just to make a layout fit."""
    names = [k.name for k in knobs_in("optimizer") if k.numerics != "lower precision" and not k.second_round]
    costs = [cost(t) for name, cost in _PREFERENCES if name in names]
    return np.any([cost > cost.min() for cost in costs], axis=0) & (t.replicas > 1)


def _needless_hybrid_ep(t: ConfigTable) -> Mask:
    return t.equals("moe_flex_dispatcher_backend", "hybridep") & (not t.job.gpu.nvlink_domain)


def _expert_ranks(t: ConfigTable) -> Floats:
    """Experts are spread over as many GPUs as NVLink joins, and over more only if they must be."""
    return np.maximum(t.ep, t.job.gpu.nvlink_domain or t.job.gpus_per_node)


# The strongest preference comes first. Each later one only breaks the ties that the earlier ones leave.
_PREFERENCES = (
    _usual("optimizer_cpu_offload"),
    _usual("fine_grained_activation_offloading"),
    _Preference(None, lambda t: ~is_standard(t)),
    _Preference("cpu_offloading_num_layers", lambda t: t["cpu_offloading_num_layers"] > 0),
    _usual("fp4_param_gather"),
    _usual("fp8_param_gather"),
    _usual("moe_token_dispatcher_type"),
    _usual("moe_permute_fusion"),
    _usual("moe_grouped_gemm"),
    _Preference(None, lambda t: t.runs(lambda kernels: kernels.keeps_scores)),
    _Preference("grad_reduce_in_fp32", lambda t: ~t.full_precision),
    _Preference(None, _unusual_updates),
    _usual("use_precision_aware_optimizer"),
    _Preference(None, lambda t: t.tp > t.job.gpus_per_node),
    _Preference("recompute_granularity", lambda t: t.recompute_level),
    _low("use_megatron_fsdp"),
    _Preference("expert_model_parallel_size", _expert_ranks),
    _Preference("expert_tensor_parallel_size", lambda t: t.expert_tp if t.model.moe else t.ep),
    _Preference("tensor_model_parallel_size", lambda t: t.tp * t.pp * t.cp),
    _Preference(None, lambda t: np.maximum(t.cp * CONTEXT_TOKENS // t.job.seq_length, 1)),
    _Preference(None, _starved),
    _low("pipeline_model_parallel_size"),
    _Preference(None, _large_bubble),
    _low("context_parallel_size"),
    _Preference("expert_model_parallel_size", lambda t: -t.ep),
    _low("virtual_pipeline_model_parallel_size"),
    _Preference("pipeline_model_parallel_layout", lambda t: t.map("pipeline_model_parallel_layout", bool)),
    _on("use_distributed_optimizer"),
    _on("grad_reduce_in_fp32"),
    _on("overlap_grad_reduce"),
    _on("overlap_param_gather"),
    _on("average_in_collective"),
    _on("sequence_parallel"),
    _low("bucket_size"),
    _Preference("recompute_method", lambda t: t.equals("recompute_method", "block")),
    _low("recompute_num_layers"),
    _low("muon_ns_batch_size"),
    _Preference("micro_batch_size", lambda t: -t.mbs),
    _Preference("tp_comm_overlap", _unusual_overlap),  # Its buffers must not cost a larger micro batch.
    _low("cpu_offloading_num_layers"),
    _on("cross_entropy_loss_fusion"),
    _on("overlap_moe_expert_parallel_comm"),
    _Preference("moe_flex_dispatcher_backend", _needless_hybrid_ep),
)


def most_usual_first(table: ConfigTable) -> Rows:
    """Returns the rows in order of preference. A knob with no preference is best left at its default."""
    if not len(table):
        return np.empty(0, np.intp)
    is_whole = table.columns.keys() == KNOBS.keys()
    costs = [cost(table) for name, cost in _PREFERENCES if is_whole or name in table.columns]
    listed = {name for name, _ in _PREFERENCES}
    others = [name for name, column in table.columns.items() if len(column.values) > 1 and name not in listed]
    costs += [~table.equals(name, KNOBS[name].default) for name in others]
    return np.lexsort(costs[::-1])


def is_standard(table: ConfigTable) -> Mask:
    """Returns the rows in which the search has chosen no lower precision and no unvalidated knob."""
    return np.asarray(np.all([table.equals(k.name, k.default) for k in _doubtful() if not k.held], axis=0))


def _doubtful() -> list[Knob]:
    return [knob for knob in KNOBS.values() if knob.numerics == "lower precision" or not knob.validated]


def without_extras(table: ConfigTable) -> Mask:
    """Returns the rows to try after a crash. Tensor-parallel overlap is the likeliest not to run here."""
    return ~table["tp_comm_overlap"]


def risky_features(table: ConfigTable) -> Mask:
    """Returns a line for each risky feature, which marks the rows that use it.

    A feature is risky if it lowers precision, if its effect has not been validated on GPUs, or if it needs
    communication kernels that do not run on every cluster.
    """
    return np.array(
        [
            *(~table.equals(knob.name, knob.default) for knob in _doubtful()),
            table.equals("tp_comm_overlap", True),
            table.equals("moe_token_dispatcher_type", "flex"),
        ]
    )
