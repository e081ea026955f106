"""Reads the config that is really in force from Megatron's own objects."""

import enum
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import get_attr_wrapped_model, get_model_config

from .errors import ConfigMismatchError
from .plan import RankPlan
from .training import Training

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.uint8}
_UNREAD = object()


def read_back(plan: RankPlan, training: Training) -> dict[str, Any]:
    """Returns the knobs that Megatron's objects show, and raises if any copy of one is not as requested."""
    found = {}
    for name, source, value in (*_config_fields(plan, training), *_built(plan, training)):
        if name not in plan.expected or value is _UNREAD:
            continue
        if value != (asked := plan.expected[name]):
            raise ConfigMismatchError(f"{name} is {value!r} in Megatron's {source}, not {asked!r}.")
        found[name] = value
    return found


def default_bucket_size(replicas: int) -> int:
    """Returns the size that Megatron's DDP uses for a null `bucket_size`."""
    return max(40_000_000, 1_000_000 * replicas)


def _config_fields(plan: RankPlan, training: Training) -> Iterator[tuple[str, str, Any]]:
    holders = {
        "transformer": [get_model_config(chunk) for chunk in training.chunks],
        "ddp": [chunk.ddp_config for chunk in training.chunks],
        "optimizer": [training.optimizer.config],
    }
    for name, kinds in plan.holders.items():
        for kind in kinds:
            # An older Megatron lacks some fields. The report lists those knobs as unread.
            for holder in (holder for holder in holders[kind] if hasattr(holder, name)):
                yield name, f"{kind} config", _value(holder, name, plan)


def _built(plan: RankPlan, training: Training) -> Iterator[tuple[str, str, Any]]:
    tensor = parallel_state.get_tensor_model_parallel_world_size()
    context = parallel_state.get_context_parallel_world_size()
    stages = dist.get_process_group_ranks(parallel_state.get_pipeline_model_parallel_group())
    sizes = {
        "tensor_model_parallel_size": tensor,
        "context_parallel_size": context,
        "pipeline_model_parallel_size": len(stages),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    yield from ((name, "process groups", size) for name, size in sizes.items())
    if len(stages) > 1 and parallel_state.get_data_parallel_world_size() > 1:
        yield "use_tp_pp_dp_mapping", "process groups", stages[1] - stages[0] == tensor * context
    for chunk in training.chunks:
        for buffer in chunk.buffers if isinstance(chunk.buffers, list) else ():  # only DDP has a list
            if buffer.param_dtype != torch.float32:
                yield "grad_reduce_in_fp32", "gradient buffer", buffer.grad_data.dtype == torch.float32
    chunks = len(training.chunks)
    yield "virtual_pipeline_model_parallel_size", "model", chunks if chunks > 1 else None
    layout = plan.knobs["pipeline_model_parallel_layout"]
    if layout and get_model_config(training.chunks[0]).is_hybrid_model:
        yield "pipeline_model_parallel_layout", "model", _hybrid_layout(layout, len(stages), training)
    for shape in training.input_shapes:
        packed = math.prod(shape) * context / plan.seq_length  # several samples in one row
        yield "micro_batch_size", "input", packed if shape[0] == 1 and packed > 1 else shape[0]


def _hybrid_layout(asked: str, stages: int, training: Training) -> str:
    """Returns `asked` if this rank's chunks have as many layers as it gives them."""
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    own = PipelineParallelLayerLayout(asked, stages).layout[parallel_state.get_pipeline_model_parallel_rank()]
    wanted = [sum(part.name == "decoder" for part in chunk) for chunk in own]
    built = [
        get_attr_wrapped_model(chunk, "decoder").num_layers_per_pipeline_rank for chunk in training.chunks
    ]
    return asked if built == wanted else f"chunks of {built} layers"


def _value(holder: Any, name: str, plan: RankPlan) -> Any:
    """Returns a field as the knob spells it. Megatron fills in some nulls, and ignores some fields."""
    value = getattr(holder, name)
    match name:
        case "recompute_modules":
            return sorted(value) if holder.recompute_granularity == "selective" else None
        case "cpu_offloading_num_layers":
            return value if holder.cpu_offloading else 0
        case "bucket_size" if plan.knobs[name] is None:
            replicas = (parallel_state.get_data_parallel_world_size(cp) for cp in (False, True))
            return None if value in [default_bucket_size(count) for count in replicas] else value
        case "offload_modules":
            return sorted(value or ()) if holder.fine_grained_activation_offloading else []
        case "cuda_graph_modules":
            return sorted(module.name for module in value or ())
        case "pipeline_model_parallel_layout" if holder.is_hybrid_model:
            return _UNREAD  # Its pattern holds the split, so `_built` counts the layers.
        case "pipeline_model_parallel_layout" if value is not None:  # the same layout has many spellings
            asked = plan.knobs[name]
            same = asked and type(value)(asked, holder.pipeline_model_parallel_size).layout == value.layout
            return asked if same else str(value)
        case "data_parallel_sharding_strategy" if not holder.use_megatron_fsdp:
            return "no_shard"
        case "overlap_grad_reduce" | "overlap_param_gather" if getattr(holder, "use_megatron_fsdp", False):
            return _UNREAD  # FSDP turns on those that its sharding needs
        case "optimizer_offload_fraction" if not holder.optimizer_cpu_offload:
            return _UNREAD
        case "use_distributed_optimizer":
            return value or getattr(holder, "use_layer_wise_distributed_optimizer", False)
    if isinstance(value, torch.dtype):
        return next(spelling for spelling, dtype in DTYPES.items() if dtype == value)
    return value.name if isinstance(value, enum.Enum) else value
