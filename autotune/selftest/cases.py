"""Defines the tiny jobs, and a test case for each searched knob."""

from typing import Any, NamedTuple

from autotune.cluster.resources import Resources
from autotune.job.job import Job
from autotune.knobs.config import Config
from autotune.models.model import Model
from autotune.models.presets import LLAMA
from autotune.selftest import effects
from autotune.selftest.effects import LESS_MEMORY, Effect, calls

SAMPLES_PER_RANK = 4


class Case(NamedTuple):
    job: str  # as `tiny_job` names it
    off: Config
    changes: dict[str, Any]  # the knobs under test, with their values when on
    effect: Effect | None  # None where the knob changes only speed

    @property
    def on(self) -> Config:
        return self.off.but(**self.changes)

    @property
    def name(self) -> str:
        return next(iter(self.changes))


def tiny_job(name: str, resources: Resources, gpus: int) -> Job:
    """Returns a job that just outweighs library workspaces. Raises if the GPU lacks its precision."""
    width, length = (1024, 1024) if resources.backend == "cuda" else (64, 64)
    shape = {
        "name": "tiny",
        "num_layers": 4,
        "hidden_size": width,
        "num_attention_heads": max(4, width // 128),
    }
    llama = shape | LLAMA | {"vocab_size": 4 * width, "ffn_hidden_size": 2 * width}
    sizes = dict.fromkeys(("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"), 2 * width)
    experts = llama | {"num_layers": 2, "moe": {"num_moe_experts": 4, **sizes}}
    odd = llama | {"num_layers": 3}
    kinds: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "esm": (shape | {"family": "esm2", "vocab_size": 33}, {}),
        "llama": (llama, {}),
        "odd": (odd, {}),
        "wide": (odd, {"global_batch_size": _wide_batch(resources) * gpus}),
        "experts": (experts, {}),
        "fp8": (llama, {"precision": "fp8"}),
        "fp4": (llama, {"precision": "nvfp4"}),
        "muon": (llama, {"optimizer": "muon"}),
    }
    model, changes = kinds[name]
    place = {"gpus": gpus, "gpu": resources.gpu, "gpus_per_node": resources.gpus_per_node}
    batch = {"seq_length": length, "global_batch_size": SAMPLES_PER_RANK * gpus}
    return Job.parse({"model": Model.parse(model), **place, **batch, **changes})


def _wide_batch(resources: Resources) -> int:
    """Transformer Engine offloads only tensors of 2^18 elements or more, and Megatron those of 2^20."""
    return SAMPLES_PER_RANK if resources.backend == "cuda" else 256


def cases(resources: Resources) -> list[Case]:
    plain, wide = Config(micro_batch_size=2), Config(micro_batch_size=_wide_batch(resources))
    tensor = plain.but(tensor_model_parallel_size=2)
    staged = plain.but(pipeline_model_parallel_size=2)
    reducing = plain.but(overlap_grad_reduce=True)
    aware = plain.but(use_precision_aware_optimizer=True)
    routed = plain.but(moe_token_dispatcher_type="alltoall")
    spread = routed.but(expert_model_parallel_size=2)
    sequence = tensor.but(sequence_parallel=True)
    whole_layers = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2}
    attention = ("attn_proj", "core_attn", "qkv_linear")

    def case(job: str, off: Config, effect: Effect | None, **changes: Any) -> Case:
        return Case(job, off, changes, effect)

    return [
        case("esm", plain, effects.FEWER_PASSES, micro_batch_size=4),
        case("esm", plain, LESS_MEMORY, **whole_layers),
        case("llama", plain, LESS_MEMORY, recompute_modules=("mlp",), recompute_granularity="selective"),
        case("wide", wide, LESS_MEMORY, cpu_offloading_num_layers=1),
        case("esm", plain.but(use_distributed_optimizer=False), LESS_MEMORY, use_distributed_optimizer=True),
        case("esm", plain, LESS_MEMORY, grad_reduce_in_fp32=False),
        case("esm", plain, effects.EARLY_REDUCTIONS, overlap_grad_reduce=True, bucket_size=50_000),
        case("esm", reducing, calls("reduce_scatter", rises=True), bucket_size=50_000),
        case("esm", reducing, effects.EARLY_GATHERS, overlap_param_gather=True),
        case("esm", plain, effects.FEWER_SCALINGS, average_in_collective=True),
        case("esm", plain, LESS_MEMORY, tensor_model_parallel_size=2),
        case("esm", tensor, LESS_MEMORY, sequence_parallel=True),
        case("esm", sequence, calls("all_gather", rises=False), tp_comm_overlap=True),
        case("llama", plain, LESS_MEMORY, context_parallel_size=2),
        case("esm", plain, LESS_MEMORY, pipeline_model_parallel_size=2),
        case("esm", staged, calls("send", rises=True), virtual_pipeline_model_parallel_size=2),
        case("llama", staged, effects.LIGHTER_FIRST_STAGE, num_layers_in_first_pipeline_stage=1),
        case("llama", staged, effects.LIGHTER_LAST_STAGE, num_layers_in_last_pipeline_stage=1),
        case("llama", staged, effects.LIGHTER_LAST_STAGE, pipeline_model_parallel_layout="Ettt|tL"),
        case(
            "odd",
            plain,
            effects.LIGHTER_FIRST_STAGE,
            account_for_embedding_in_pipeline_split=True,
            pipeline_model_parallel_size=2,
        ),
        case(
            "odd",
            plain,
            effects.LIGHTER_LAST_STAGE,
            account_for_loss_in_pipeline_split=True,
            pipeline_model_parallel_size=2,
        ),
        case("llama", plain, None, cross_entropy_loss_fusion=True),
        case("llama", plain, LESS_MEMORY, use_precision_aware_optimizer=True),
        case("llama", aware, LESS_MEMORY, optimizer_cpu_offload=True, optimizer_offload_fraction=0.5),
        case("llama", aware.but(optimizer_cpu_offload=True), None, overlap_cpu_optimizer_d2h_h2d=True),
        case("wide", wide, LESS_MEMORY, fine_grained_activation_offloading=True, offload_modules=attention),
        case("llama", reducing.but(overlap_param_gather=True), LESS_MEMORY, use_megatron_fsdp=True),
        case("llama", plain, None, cuda_graph_impl="local", cuda_graph_modules=("attn",)),
        case("fp8", plain, LESS_MEMORY, fp8_param_gather=True),
        case("fp4", plain, LESS_MEMORY, fp4_param_gather=True),
        case("muon", plain, None, muon_ns_batch_size=2),
        case("experts", routed, LESS_MEMORY, expert_model_parallel_size=2),
        case(
            "experts",
            spread.but(moe_token_dispatcher_type="allgather"),
            calls("all_gather", rises=False),
            moe_token_dispatcher_type="alltoall",
        ),
        case("experts", spread, None, moe_flex_dispatcher_backend="deepep", moe_token_dispatcher_type="flex"),
        case("experts", routed, LESS_MEMORY, expert_tensor_parallel_size=2),
        case("experts", spread, None, moe_grouped_gemm=True),
        case("experts", spread, None, moe_permute_fusion=True),
        case("experts", spread, None, moe_shared_expert_overlap=True),
        case("experts", spread, None, overlap_moe_expert_parallel_comm=True, delay_wgrad_compute=True),
    ]
