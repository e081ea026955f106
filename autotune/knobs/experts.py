"""The knobs of a mixture of experts. None of them changes which expert a token goes to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.job.job import Job
from autotune.knobs import fine_tuning
from autotune.knobs.arrays import Counts, Mask
from autotune.knobs.checkpoints import EVERY_FORMAT, RESHARDED
from autotune.knobs.knob import Need, Rule, SavedShape, at_default, divisors, flag, knob, since_release, word
from autotune.knobs.parallelism import cannot_quantize, tensor_sizes

if TYPE_CHECKING:
    from autotune.knobs.config import Config
    from autotune.knobs.table import ConfigTable

DISPATCHER, BACKEND = "moe_token_dispatcher_type", "moe_flex_dispatcher_backend"
OVERLAP, CAPACITY = "overlap_moe_expert_parallel_comm", "moe_expert_rank_capacity_factor"
NVLINK_BANDWIDTH = 100  # GB/s: a slower link is PCIe
# DeepEP has launch settings for groups of these sizes only.
DEEP_EP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)

_EXPERTS = Need("a mixture of experts", lambda t: t.model.moe is not None)
_SHARED: dict[str, Any] = {"numerics": "rounding", "holders": ("transformer",)}
_PASSES = _SHARED | {"group": "passes"}


def _experts(job: Job) -> int:
    return job.model.moe.num_moe_experts if job.model.moe else 1


def _needs_transformer_engine(name: str) -> Rule:
    return Rule(
        f"{name} needs Transformer Engine.", lambda t: t[name] & ~t.runs(lambda k: k.transformer_engine)
    )


def _usually_on(name: str, **declaration: Any) -> Any:
    return flag(False, needs=_EXPERTS, first_round=lambda t: t[name], **_PASSES, **declaration)


def _has_deep_ep(t: ConfigTable) -> bool:
    software, has_nvlink = t.software, t.job.gpu.intra_node_bandwidth >= NVLINK_BANDWIDTH
    return software.deep_ep and software.transformer_engine and software.device == "cuda" and has_nvlink


def _suits_deep_ep(t: ConfigTable) -> Mask:
    return np.isin(t.ep * t.expert_tp, DEEP_EP_RANKS)


def _is_usual_dispatcher(t: ConfigTable) -> Mask:
    has_backend = _suits_deep_ep(t) | bool(t.software.hybrid_ep and t.job.gpu.nvlink_domain)
    usual = np.where(_has_deep_ep(t) & has_backend & (t.ep > 1) & (not pads(t)), "flex", "alltoall")
    return t.map(DISPATCHER, str) == usual


def pads(t: ConfigTable) -> bool:
    return t.model.moe is not None and t.model.moe.moe_pad_expert_input_to_capacity


def drops_tokens(job: Job) -> bool:
    """Says whether experts can drop tokens. A capacity is a share of the tokens that one router sees."""
    moe = job.model.moe
    factor = moe and moe.moe_expert_capacity_factor
    return bool(moe and factor and factor * moe.moe_router_topk < moe.num_moe_experts)


def _own_optimizer(t: ConfigTable) -> Counts:
    """Returns 2 if expert parallelism gives the experts their own optimizer, and 0 if they have none.

    It returns 1 if only their tensor-parallel size differs, which gives them one in later releases.
    """
    return np.where(t.ep > 1, 2, (t.expert_tp != t.tp) & (t.model.moe is not None))


def _many_queues(config: Config, job: Job) -> dict[str, str]:
    """The overlap needs several CUDA connections, but tensor and context parallelism prefer one."""
    alone = config.tensor_model_parallel_size == config.context_parallel_size == 1
    wanted = config.overlap_moe_expert_parallel_comm and (alone or job.gpu.compute_capability >= 10)
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if wanted else {}


@dataclass(frozen=True, kw_only=True)
class ExpertKnobs:
    expert_model_parallel_size: int = knob(
        1,
        kind="count",
        values=lambda job: [n for n in divisors(_experts(job)) if job.gpus % n == 0],
        trades="Spreads the experts over GPUs. That saves memory, but every layer then exchanges tokens.",
        group="layout",
        label="ep{}",
        splits="between layers or experts",
        resumes=RESHARDED | {"fsdp_dtensor"},
        lean="auto",
        partitions_work=True,
        needs=_EXPERTS,
        **_SHARED,
    )
    expert_tensor_parallel_size: int | None = knob(
        None,
        kind="count",
        values=lambda job: (None, *tensor_sizes(job)),
        # More expert parallelism saves as much memory, with less traffic, until the experts run out.
        first_round=lambda t: (t.expert_tp == 1) | ((t.ep == _experts(t.job)) & (t.expert_tp == t.tp)),
        trades="Splits each expert over GPUs, each of which gets all of that expert's tokens. Null means "
        "the tensor-parallel size.",
        group="layout",
        label="etp{}",
        resumes=RESHARDED,
        saved_shape=SavedShape(
            "whether the experts have an optimizer of their own",
            _own_optimizer,
            frozenset({"torch_dist reshardable"}),
        ),
        feature=lambda t: np.log2(t.expert_tp if t.model.moe else t.ep),
        partitions_work=True,
        needs=_EXPERTS,
        rules=(
            fine_tuning.RANK_BY_EXPERT_TENSOR_SIZE,
            Rule(
                "The product of the pipeline, expert and expert-tensor sizes must divide the {job.gpus} "
                "GPUs.",
                lambda t: t.job.gpus % (t.pp * t.ep * t.expert_tp) != 0,
            ),
            Rule(
                "Experts with biases need an expert_tensor_parallel_size of 1.",
                lambda t: (t.expert_tp > 1) & (t.model.moe is not None and t.model.add_bias_linear),
                ran_before=True,
            ),
            Rule(
                "Under Muon, experts with biases must be split as the other layers are, with no expert "
                "parallelism. Megatron cannot shard Adam's state for those biases.",
                lambda t: t.job.optimizer == "muon" and t.model.add_bias_linear and _own_optimizer(t) > 0,
                own_config="warned",
            ),
            Rule(
                "In fp8, a rank's share of an expert's width must be a multiple of 16. In mxfp8 and nvfp4 it "
                "must be a multiple of 32.",
                lambda t: (
                    t.model.moe is not None
                    and cannot_quantize(t, t.model.moe.moe_ffn_hidden_size // t.expert_tp)
                ),
                own_config="warned",
            ),
            Rule(
                "Under use_tp_pp_dp_mapping, the experts must be spread over as many ranks as attention is.",
                lambda t: (
                    t["use_tp_pp_dp_mapping"]
                    & (t.pp > 1)
                    & (t.ep * t.expert_tp != t.tp * t.cp)
                    & (t.model.moe is not None)
                ),
            ),
            Rule(
                "An expert_tensor_parallel_size equal to the tensor-parallel size is Megatron's default.",
                lambda t: t["expert_tensor_parallel_size"] == t.tp,
                twin={"expert_tensor_parallel_size": None},
            ),
        ),
        **_SHARED,
    )
    moe_grouped_gemm: bool = _usually_on(
        "moe_grouped_gemm",
        trades="Runs the matrix multiplies of all a rank's experts in one call, instead of a loop.",
        label="grouped-gemm",
        resumes=RESHARDED,
        rules=(
            fine_tuning.SHARED_ADAPTERS_NEED_GROUPS,
            _needs_transformer_engine("moe_grouped_gemm"),
            Rule(
                "Megatron's hybrids always group their experts' products, so they need moe_grouped_gemm.",
                lambda t: ~t["moe_grouped_gemm"] & bool(t.model.hybrid and t.model.moe),
                own_config="warned",
            ),
            Rule(
                "For experts with biases, moe_grouped_gemm needs bias_dropout_fusion off.",
                lambda t: (
                    t["moe_grouped_gemm"] & t["bias_dropout_fusion"].astype(bool) & t.model.add_bias_linear
                ),
                own_config="warned",
            ),
        ),
    )
    moe_permute_fusion: bool = _usually_on(
        "moe_permute_fusion",
        trades="Sorts tokens by expert, and back, in one kernel each way.",
        label="permute-fusion",
        resumes=EVERY_FORMAT,
        rules=(
            Rule(
                "moe_permute_fusion needs Transformer Engine, and a GPU for its Triton kernels.",
                lambda t: t["moe_permute_fusion"] & t.runs(lambda k: k.on_cpu or not k.fused),
            ),
        ),
    )
    moe_router_fusion: bool = flag(
        False,
        held=True,
        trades="Scores and chooses the experts in one kernel.",
        label="router-fusion",
        no_standin=(True,),
        resumes=EVERY_FORMAT,
        needs=_EXPERTS,
        rules=(
            Rule(
                "moe_router_fusion needs Transformer Engine, and a GPU.",
                lambda t: t["moe_router_fusion"] & t.runs(lambda k: k.on_cpu or not k.fused),
            ),
        ),
        **_PASSES,
    )
    use_fused_weighted_squared_relu: bool = flag(
        False,
        held=True,
        trades="Applies the router's weights inside the experts' squared ReLU, which keeps one tensor less.",
        label="fused-squared-relu",
        resumes=EVERY_FORMAT,
        needs=Need("experts with a squared ReLU", lambda t: bool(t.model.moe and t.model.squared_relu)),
        **_PASSES,
    )
    moe_token_dispatcher_type: str = word(
        "allgather",
        ("allgather", "alltoall", "flex"),
        first_round=_is_usual_dispatcher,
        trades="Chooses how tokens reach their experts. `allgather` sends all tokens to every rank, "
        "`alltoall` sends a copy for each chosen expert, and `flex` sends a token to each rank only once.",
        label="dispatch:{}",
        outlives_trial=("flex",),  # Its buffers lie outside PyTorch, and keep their process group.
        resumes=EVERY_FORMAT,
        lean="auto",
        needs=_EXPERTS,
        rules=(
            Rule(
                "The flex dispatcher needs DeepEP, Transformer Engine and GPUs with NVLink.",
                lambda t: t.equals(DISPATCHER, "flex") & (not _has_deep_ep(t)),
            ),
            Rule(
                "The flex dispatcher needs the experts spread over several ranks, except with HybridEP on "
                "recent releases such as 0.20.",
                lambda t: t.equals(DISPATCHER, "flex") & (t.ep * t.expert_tp == 1),
                own_config="reset",
            ),
            Rule(
                "autotune does not tune the flex dispatcher before megatron-core 0.16, where it needs "
                "--moe-enable-deepep.",
                lambda t: t.equals(DISPATCHER, "flex") & t.software.megatron_before(0, 16),
                twin={DISPATCHER: "alltoall"},
            ),
        ),
        **_PASSES,
    )
    moe_flex_dispatcher_backend: str = word(
        "deepep",
        ("deepep", "hybridep", "deepepv2", "ncclep"),
        values=lambda job: ("deepep", "hybridep"),
        first_round=lambda t: t.equals(BACKEND, "hybridep" if t.job.gpu.nvlink_domain else "deepep"),
        enabled_by=(DISPATCHER,),
        no_standin=("deepepv2", "ncclep"),
        trades="Chooses the flex dispatcher's library. HybridEP permutes the tokens as it moves them, and "
        "can use NVLink between nodes.",
        label=":{}",
        resumes=EVERY_FORMAT,
        speed_only=True,
        needs=Need("the flex dispatcher", lambda t: t.equals(DISPATCHER, "flex")),
        rules=(
            Rule(
                "DeepEP cannot pad the experts' inputs to their capacity.",
                lambda t: (
                    t.equals(DISPATCHER, "flex") & t.map(BACKEND, lambda name: "deepep" in name) & pads(t)
                ),
            ),
            since_release("HybridEP", (0, 16), lambda t: t.equals(BACKEND, "hybridep")),
            Rule(
                "HybridEP needs a Hopper or newer GPU.",
                lambda t: t.equals(BACKEND, "hybridep") & (t.job.gpu.compute_capability < 9),
            ),
            Rule(
                "HybridEP needs a build of DeepEP that has it.",
                lambda t: t.equals(BACKEND, "hybridep") & (not t.software.hybrid_ep),
            ),
            Rule(
                "DeepEP needs the expert and expert-tensor sizes multiplied to be one of "
                f"{', '.join(map(str, DEEP_EP_RANKS))}.",
                lambda t: t.equals(DISPATCHER, "flex") & t.equals(BACKEND, "deepep") & ~_suits_deep_ep(t),
                own_config="warned",
            ),
        ),
        **_PASSES,
    )
    moe_router_padding_for_quantization: bool = flag(
        False,
        held=True,
        enabled_by=(DISPATCHER,),
        trades="Pads each expert's token count in the routing map, which saves a copy before fp8 or fp4 "
        "matrix multiplies.",
        label="router-padding",
        resumes=EVERY_FORMAT,
        needs=Need(
            "a mixture of experts in fp8 or fp4, with the alltoall or the flex dispatcher",
            lambda t: ~t.equals(DISPATCHER, "allgather") & (t.job.quantization is not None),
        ),
        **_PASSES,
    )
    use_transformer_engine_op_fuser: bool = flag(
        False,
        held=True,
        enabled_by=("moe_grouped_gemm",),
        trades="Fuses the experts' activation and casts into their matrix multiplies.",
        label="op-fuser",
        no_standin=(True,),
        needs=Need("moe_grouped_gemm", lambda t: t["moe_grouped_gemm"]),
        **_PASSES,
    )
    moe_expert_rank_capacity_factor: float | None = knob(
        None,
        kind="number",
        held=True,
        values=lambda job: (None, 1.2, 1.5),
        enabled_by=(DISPATCHER, BACKEND),
        trades="Sizes each rank's token buffers at this multiple of an even share, so that the CPU never "
        "waits for a token count.",
        label="rank-capacity:{}",
        in_training_loop=True,
        resumes=EVERY_FORMAT,
        needs=Need(
            "the ncclep backend, or hybridep with use_transformer_engine_op_fuser",
            lambda t: (
                t.equals(BACKEND, "ncclep")
                | (t.equals(BACKEND, "hybridep") & t["use_transformer_engine_op_fuser"])
            ),
        ),
        **_PASSES,
    )
    moe_paged_stash: bool = flag(
        False,
        held=True,
        trades="Saves for the backward pass only the filled part of the buffers that "
        "moe_expert_rank_capacity_factor sizes.",
        label="paged-stash",
        in_training_loop=True,
        resumes=EVERY_FORMAT,
        needs=Need(CAPACITY, lambda t: t[CAPACITY] > 0),
        **_PASSES,
    )
    overlap_moe_expert_parallel_comm: bool = flag(
        False,
        trades="Overlaps one micro batch's token exchanges with the compute of another.",
        label="ep-overlap",
        resumes=EVERY_FORMAT,
        speed_only=True,
        env=_many_queues,
        within_layer=False,
        needs=Need(
            "expert parallelism with the alltoall or the flex dispatcher, and interleaving in any pipeline",
            lambda t: (t.ep > 1) & ~t.equals(DISPATCHER, "allgather") & ((t.pp == 1) | (t.vpp > 1)),
        ),
        rules=(
            _needs_transformer_engine(OVERLAP),
            Rule(
                f"Megatron's hybrids have no schedule for {OVERLAP}.",
                lambda t: t[OVERLAP] & bool(t.model.hybrid),
            ),
            Rule(
                f"{OVERLAP} allows at most one layer of multi-token prediction.",
                lambda t: t[OVERLAP] & (t.model.mtp_num_layers > 1),
            ),
            since_release(
                f"With multi-token prediction and no pipeline, {OVERLAP}",
                (0, 18),
                lambda t: t[OVERLAP] & (t.pp == 1) & (t.model.mtp_num_layers > 0),
            ),
        ),
        first_round=at_default(OVERLAP),
        **_PASSES,
    )
    delay_wgrad_compute: bool = flag(
        False,
        enabled_by=(OVERLAP,),
        trades="Delays the weight gradients, so that they too can overlap a token exchange.",
        label="delay-wgrad",
        resumes=EVERY_FORMAT,
        speed_only=True,
        within_layer=False,
        needs=Need(OVERLAP, lambda t: t[OVERLAP]),
        rules=(
            fine_tuning.not_with_lora("delay_wgrad_compute", "Frozen weights have no gradients to delay."),
            Rule(
                "Transformer Engine refuses delay_wgrad_compute together with tensor-parallel overlap, "
                "unless tp_comm_bulk_wgrad is off. autotune does not tune that setting.",
                lambda t: t["delay_wgrad_compute"] & t["tp_comm_overlap"],
                own_config="reset",
            ),
        ),
        **_PASSES,
    )
    moe_shared_expert_overlap: bool = flag(
        False,
        trades="Runs the shared experts during the token exchange.",
        label="shared-overlap",
        resumes=EVERY_FORMAT,
        validated=False,
        needs=Need(
            f"shared experts, the alltoall or the flex dispatcher, and no {OVERLAP}",
            lambda t: (
                ~t.equals(DISPATCHER, "allgather")
                & ~t[OVERLAP]
                & bool(t.model.moe and t.model.moe.moe_shared_expert_intermediate_size)
            ),
        ),
        rules=(
            fine_tuning.NO_SPLIT_SHARED_OVERLAP,
            since_release(
                "With the flex dispatcher, moe_shared_expert_overlap",
                (0, 18),
                lambda t: t["moe_shared_expert_overlap"] & t.equals(DISPATCHER, "flex"),
            ),
        ),
        first_round=at_default("moe_shared_expert_overlap"),
        **_PASSES,
    )
