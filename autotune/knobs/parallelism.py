"""The knobs that spread the model and the batch over the GPUs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.job.job import Job
from autotune.knobs import fine_tuning
from autotune.knobs.arrays import Counts, Mask
from autotune.knobs.checkpoints import ANY_BUCKETS, EVERY_FORMAT, RESHARDED
from autotune.knobs.knob import Need, RowTest, Rule, SavedShape, divisors, flag, knob, since_release, word
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.delta_net import GatedDeltaNet
from autotune.models.blocks.mixer import Mixer
from autotune.models.blocks.mlp import Mlp

if TYPE_CHECKING:
    from autotune.knobs.config import Config
    from autotune.knobs.table import ConfigTable

# No GPU gains speed from more tokens than this in one micro batch.
MAX_MICRO_BATCH_TOKENS = 2**19
# With fewer tokens per rank than this, context parallelism spends nearly all its time on traffic.
MIN_CONTEXT_SHARD = 1024
MAX_MOE_CHUNKS = 16  # the most model chunks per stage that are tried for a mixture of experts
_LEVELS = "hierarchical_context_parallel_sizes"
_LAYOUT: dict[str, Any] = {"numerics": "rounding", "group": "layout", "holders": ("transformer",)}
_PASSES = _LAYOUT | {"group": "passes"}


def _ordered_kernels(config: Config, job: Job) -> dict[str, str]:
    """Before Blackwell, a collective overlaps a matrix product only if kernels start in launch order."""
    shares_layers = config.tensor_model_parallel_size > 1 or config.context_parallel_size > 1
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if shares_layers and job.gpu.compute_capability < 10 else {}


def _without_multicast(config: Config, job: Job) -> dict[str, str]:
    """Transformer Engine's overlap raises without CUDA multicast, unless it is told to do without."""
    return {"UB_SKIPMC": "1"} if config.tp_comm_overlap and not job.gpu.has_multicast else {}


def tensor_sizes(job: Job) -> list[int]:
    return divisors(math.gcd(job.gpus, 8) if job.gpu.nvlink_domain else job.gpus_per_node)


def cannot_quantize(t: ConfigTable, side: Counts) -> Mask | bool:
    """Returns the rows in which Transformer Engine refuses a matrix product with this side."""
    return t.job.quantization is not None and side % t.job.quantization.side_multiple != 0


def _odd_widths(t: ConfigTable) -> Mask | bool:
    widths = [block.ffn_hidden_size for block in t.model.blocks_of(Mlp)]
    widths += [block.query_size for block in t.model.blocks_of(Attention) if t.model.mla is None]
    for mixer in (block for block in t.model.blocks if isinstance(block, Mixer)):
        widths += [mixer.projected_size, mixer.inner_size]
    widths.append((t.model.moe and t.model.moe.moe_shared_expert_intermediate_size) or 0)
    return cannot_quantize(t, math.gcd(*widths) // t.tp)


def _splits_query_groups(t: ConfigTable) -> Mask:
    return t.tp > min((block.num_query_groups for block in t.model.blocks_of(Attention)), default=math.inf)


def _tokens(t: ConfigTable) -> Counts:
    """Returns the tokens of one rank's micro batch, before sequence parallelism splits them."""
    return t.mbs * (t.job.seq_length // t.cp)


def _odd_shard(t: ConfigTable) -> Mask | bool:
    quantization = t.job.quantization
    return quantization is not None and t["sequence_parallel"] & (
        _tokens(t) // t.tp % quantization.shard_multiple != 0
    )


def _has_torch_norms(t: ConfigTable) -> Mask:
    """Megatron's local layers take LayerNorm from Apex if it is there, and any other norm from PyTorch."""
    from_apex = t.model.normalization == "LayerNorm" and t.software.gradient_accumulation_fusion
    return (t.equals("transformer_impl", "local") | t.equals("attention_backend", "local")) & (not from_apex)


def _without_overlap(reason: str, test: RowTest) -> Rule:
    return Rule(reason, lambda t: t["tp_comm_overlap"] & test(t), own_config="reset")


def _virtual_sizes(job: Job) -> list[int | None]:
    """Returns the virtual sizes worth trying. The embedding and the loss can each count as one more layer."""
    layers = job.model.num_layers
    ends = 0 if job.model.mixes_layers else 2  # Its layout weighs them instead.
    sizes = {size for more in range(ends + 1) for size in divisors(layers + more)[1:-1]}
    if (
        job.model.moe or job.model.mixes_layers
    ):  # A pipeline layout can split its layers into any number of chunks.
        sizes = {size for size in sizes | {2, 4, 8} if size <= MAX_MOE_CHUNKS}
    return [None, *sorted(sizes)]


@dataclass(frozen=True, kw_only=True)
class ParallelismKnobs:
    tensor_model_parallel_size: int = knob(
        1,
        kind="count",
        values=tensor_sizes,
        trades="Splits each layer's weights and activations over GPUs. Every layer then runs collectives.",
        **_LAYOUT,
        label="tp{}",
        splits="within layers",
        resumes=RESHARDED | {"fsdp_dtensor"},
        saved_shape=SavedShape("the padded vocabulary", lambda t: t.model.padded_vocab_size(t.tp)),
        groups_tokens=True,
        env=_ordered_kernels,
        lean="auto",
        partitions_work=True,
        rules=(
            fine_tuning.RANK_BY_TENSOR_SIZE,
            since_release(
                "A tensor-parallel size above the number of query groups", (0, 16), _splits_query_groups
            ),
            Rule(
                "In fp8, a tensor-parallel rank's share of the attention's and the MLP's width must be a "
                "multiple of 16. In mxfp8 and nvfp4 it must be a multiple of 32.",
                _odd_widths,
                own_config="warned",
            ),
        ),
    )
    pipeline_model_parallel_size: int = knob(
        1,
        kind="count",
        values=lambda job: [n for n in divisors(job.gpus) if n <= job.model.num_layers],
        trades="Splits the layers over GPUs with little traffic, at the cost of idle time in every step.",
        **_LAYOUT,
        label="pp{}",
        splits="between layers or experts",
        resumes=RESHARDED,
        within_layer=False,
        lean="auto",
        partitions_work=True,
    )
    context_parallel_size: int = knob(
        1,
        kind="count",
        values=lambda job: [
            n for n in divisors(job.gpus) if n <= max(2, job.seq_length // MIN_CONTEXT_SHARD)
        ],
        trades="Splits each sequence over GPUs. Every attention layer then exchanges keys and values.",
        **_LAYOUT,
        label="cp{}",
        # Some releases take the default bucket size from the data-parallel size, which this changes.
        resumes=ANY_BUCKETS,
        groups_tokens=True,
        env=_ordered_kernels,
        lean="auto",
        partitions_work=True,
        rules=(
            Rule(
                "Context parallelism cannot take the padding mask that ESM-2 and BERT pass. "
                "With --packed, ESM-2 has none.",
                lambda t: (t.cp > 1) & (t.model.masked_lm and not t.job.packed),
            ),
            Rule(
                "Context parallelism needs Transformer Engine and its fused attention.",
                lambda t: (t.cp > 1) & t.runs(lambda k: k.keeps_scores or not k.transformer_engine),
            ),
            since_release(
                "With DeltaNet, context parallelism",
                (0, 19),
                lambda t: (t.cp > 1) & bool(t.model.blocks_of(GatedDeltaNet)),
            ),
            Rule(
                "Twice the context-parallel size must divide the sequence length of {job.seq_length}.",
                lambda t: (t.cp > 1) & (t.job.seq_length % (2 * t.cp) != 0),
            ),
            Rule(
                "The tensor, pipeline and context sizes multiplied must divide the {job.gpus} GPUs.",
                lambda t: t.job.gpus % (t.tp * t.pp * t.cp) != 0,
            ),
        ),
    )
    micro_batch_size: int = knob(
        1,
        kind="count",
        values=lambda job: [
            n
            for n in divisors(job.global_batch_size)
            if n == 1 or n * job.seq_length <= MAX_MICRO_BATCH_TOKENS
        ],
        trades="A larger micro batch runs faster, but its activation memory grows in proportion.",
        numerics="rounding",
        group="passes",
        holders=(),
        label="mbs{}",
        safe_for_any_model=True,
        resumes=EVERY_FORMAT,
        groups_tokens=True,
        partitions_work=True,
        rules=(
            fine_tuning.ONE_PACKED_ROW,
            Rule(
                "The micro batch times the data-parallel size must divide the global batch "
                "of {job.global_batch_size}.",
                lambda t: t.job.global_batch_size % (t.mbs * t.dp) != 0,
            ),
            Rule(
                "In fp8, the micro batch times a rank's share of the sequence of {job.seq_length} must be a "
                "multiple of 16 tokens. In mxfp8 and nvfp4 it must be a multiple of 32.",
                lambda t: cannot_quantize(t, _tokens(t)),
                own_config="warned",
            ),
        ),
    )
    virtual_pipeline_model_parallel_size: int | None = knob(
        None,
        kind="count",
        values=_virtual_sizes,
        trades="Interleaving shrinks the pipeline bubble, but keeps more activations and adds traffic.",
        **_LAYOUT,
        label="vpp{}",
        resumes=RESHARDED,
        within_layer=False,
        partitions_work=True,
        needs=Need("pipeline_model_parallel_size above 1", lambda t: t.pp > 1),
    )
    sequence_parallel: bool = flag(
        False,
        trades="Splits the norms' and residuals' activations over the tensor group, with no more traffic.",
        **_PASSES,
        label="sp",
        splits="within layers",
        resumes=EVERY_FORMAT,
        lean="auto",
        partitions_work=True,
        needs=Need("tensor_model_parallel_size above 1", lambda t: t.tp > 1),
        rules=(
            Rule(
                "Sequence parallelism needs the tensor size to divide each rank's share of the sequence.",
                lambda t: t["sequence_parallel"] & ((t.job.seq_length // t.cp) % t.tp != 0),
            ),
            Rule(
                "A mixture of experts under tensor parallelism needs sequence_parallel.",
                lambda t: (t.tp > 1) & ~t["sequence_parallel"] & (t.model.moe is not None),
            ),
            Rule(
                "Under sequence parallelism, a rank's share of the micro batch must be a multiple of 8 "
                "tokens in fp8, 16 in nvfp4 and 32 in mxfp8.",
                _odd_shard,
                own_config="warned",
            ),
            Rule(
                "Megatron's local layers refuse sequence parallelism, unless their norm is Apex's LayerNorm.",
                lambda t: t["sequence_parallel"] & _has_torch_norms(t),
                own_config="warned",
            ),
        ),
    )
    tp_comm_overlap: bool = flag(
        False,
        trades="Hides tensor-parallel traffic behind matrix products, at the cost of fixed buffers.",
        **_PASSES,
        headline=True,
        label="tp-overlap",
        resumes=EVERY_FORMAT,
        env=_without_multicast,
        partitions_work=True,
        needs=Need("sequence_parallel", lambda t: t["sequence_parallel"]),
        rules=(
            Rule(
                "Tensor-parallel overlap needs Transformer Engine.",
                lambda t: t["tp_comm_overlap"] & ~t.runs(lambda k: k.transformer_engine),
            ),
            Rule(
                "Tensor-parallel overlap needs Transformer Engine on a GPU: its buffers have no stand-in.",
                lambda t: t["tp_comm_overlap"] & t.software.standin_kernels,
            ),
            Rule(
                "Megatron-LM refuses tensor-parallel overlap in deterministic mode.",
                lambda t: t["tp_comm_overlap"] & t["deterministic_mode"],
                twin={"tp_comm_overlap": False},
            ),
            _without_overlap(
                "With latent attention, Megatron turns tensor-parallel overlap off as it builds the model.",
                lambda t: t.model.mla is not None,
            ),
            _without_overlap(
                "With multi-token prediction, Megatron turns tensor-parallel overlap off part-way through "
                "building the model. Releases before 0.17 fail there.",
                lambda t: t.model.mtp_num_layers > 0,
            ),
            _without_overlap(
                "The buffers of tensor-parallel overlap cannot hold fp8-blockwise or nvfp4.",
                lambda t: t.job.quantization is not None and not t.job.quantization.has_overlap_buffers,
            ),
            _without_overlap(
                "In mxfp8, tensor-parallel overlap needs a rank's share of the micro batch to be a multiple "
                "of 128 tokens.",
                lambda t: t.job.recipe == "mxfp8" and _tokens(t) // t.tp % 128 != 0,
            ),
        ),
    )
    use_tp_pp_dp_mapping: bool = flag(
        False,
        held=True,
        trades="Places a pipeline's stages next to each other, and its data-parallel replicas far apart.",
        numerics="rounding",
        group="layout",
        holders=(),
        label="pp-first",
        rules=(
            Rule(
                "Without experts, use_tp_pp_dp_mapping cannot combine pipeline and context parallelism.",
                lambda t: t["use_tp_pp_dp_mapping"] & (t.pp > 1) & (t.cp > 1) & (t.model.moe is None),
                own_config="warned",
            ),
        ),
    )
    hierarchical_context_parallel_sizes: tuple[int, ...] | None = knob(
        None,
        kind="counts",
        held=True,
        values=lambda job: (None, (2, 2)),
        trades="Under `a2a+p2p`, the size of each all-to-all group and then the size of each ring.",
        **_LAYOUT,
        label="cp-levels:{}",
        resumes=EVERY_FORMAT,
        rules=(
            Rule(
                "hierarchical_context_parallel_sizes must be two sizes whose product is the context size.",
                lambda t: (
                    ~t.equals(_LEVELS, None)
                    & (t.map(_LEVELS, lambda sizes: math.prod(sizes) if len(sizes or ()) == 2 else 0) != t.cp)
                ),
            ),
        ),
    )
    cp_comm_type: str = word(
        "p2p",
        ("p2p", "a2a", "all_gather", "a2a+p2p"),
        held=True,
        trades="How context-parallel ranks exchange keys and values: by ring, all-to-all or all-gather.",
        **_LAYOUT,
        label="cp:{}",
        resumes=EVERY_FORMAT,
        needs=Need("context_parallel_size above 1", lambda t: t.cp > 1),
        rules=(
            Rule(
                "cp_comm_type a2a+p2p needs hierarchical_context_parallel_sizes.",
                lambda t: t.equals("cp_comm_type", "a2a+p2p") & t.equals(_LEVELS, None),
            ),
            Rule(
                "With a sliding window, context parallelism needs cp_comm_type a2a or all_gather.",
                lambda t: (
                    (t.cp > 1)
                    & t.map("cp_comm_type", lambda kind: "p2p" in kind)
                    & any(block.window_size for block in t.model.blocks_of(Attention))
                ),
                own_config="warned",
            ),
            Rule(
                "With attention sinks, context parallelism needs cp_comm_type a2a.",
                lambda t: (
                    (t.cp > 1)
                    & ~t.equals("cp_comm_type", "a2a")
                    & any(block.softmax_type != "vanilla" for block in t.model.blocks_of(Attention))
                ),
                own_config="warned",
            ),
        ),
    )
