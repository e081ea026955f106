"""The knobs of the pipeline: how the layers are split over its stages, and how its schedule runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from autotune.knobs import fine_tuning
from autotune.knobs.arrays import Counts, Mask
from autotune.knobs.checkpoints import EVERY_FORMAT, RESHARDED
from autotune.knobs.knob import Need, Rule, flag, knob
from autotune.knobs.split import (
    SPLIT_KNOBS,
    balanced_layout,
    layers_of_chunks,
    layers_per_chunk,
    layout_chunks,
    normal_layout,
)
from autotune.models.blocks.sparse_attention import SparseAttention

if TYPE_CHECKING:
    from autotune.knobs.table import ConfigTable

FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
EMBEDDING, LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
LAYOUT = "pipeline_model_parallel_layout"
GROUP_SIZE = "microbatch_group_size_per_vp_stage"

_PIPELINE = Need("pipeline_model_parallel_size above 1", lambda t: t.pp > 1)
_NO_LAYOUT = Need(f"{_PIPELINE.what} and no {LAYOUT}", lambda t: (t.pp > 1) & t.equals(LAYOUT, None))
_INTERLEAVING = Need("virtual_pipeline_model_parallel_size above 1", lambda t: t.vpp > 1)
_SPLIT: dict[str, Any] = {
    "numerics": "rounding",
    "group": "layout",
    "holders": ("transformer",),
    "resumes": RESHARDED,
    "lean": "auto",
    "within_layer": False,
}
_SCHEDULE: dict[str, Any] = {
    "held": True,
    "group": "passes",
    "holders": ("transformer",),
    "resumes": EVERY_FORMAT,
}


def _counted_ends(t: ConfigTable) -> Counts:
    """Returns how many ends must count as layers for the model chunks to be equal and none empty.

    1 is the loss, and 2 is the loss and the embedding. It is 0 if none is needed, or if neither helps.
    """
    layers, chunks = t.model.num_layers, t.pp * t.vpp
    evens_out = [((layers + ends) % chunks == 0) & (layers + ends >= 2 * chunks) for ends in (1, 2)]
    return np.where((layers % t.pp == 0) | bool(t.model.hybrid), 0, np.select(evens_out, [1, 2], 0))


def _end_layers(t: ConfigTable) -> Counts:
    """Returns the layers left for the two end stages, or 0 if a simpler split works or too few are left."""
    layers = t.model.num_layers
    left = layers - (t.pp - 2) * -(-layers // t.pp)
    return np.where((layers % t.pp != 0) & (_counted_ends(t) == 0) & (left >= 2), left, 0)


def _balanced_layouts(t: ConfigTable) -> NDArray[np.str_]:
    """Returns each config's balanced layout, or an empty string if it has none."""
    first, group = t.groups(("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"))
    sizes = zip(t.pp[first].tolist(), t.vpp[first].tolist(), strict=True)
    return np.array([balanced_layout(t.model, t.job.seq_length, pp, vpp) or "" for pp, vpp in sizes])[group]


def _is_simplest_split(t: ConfigTable) -> Mask:
    """The first round gives a layout to unequal layers, and to experts that split in no simpler way."""
    if t.model.mixes_layers or not all(t.model.chunk_starts):
        return ~t.equals(LAYOUT, None)
    even = (t.model.num_layers % (t.pp * t.vpp) == 0) | (_counted_ends(t) > 0)
    return t.equals(LAYOUT, None) == (even | (t.model.moe is None))


def _in_layout(t: ConfigTable, count: Callable[[tuple[str, ...]], int]) -> Counts:
    return t.map(LAYOUT, lambda layout: count(layout_chunks(layout)) if layout else 0)


def _misplaces_prediction(t: ConfigTable) -> Mask:
    """Multi-token prediction must be complete, and in the last chunk of a stage."""
    chunks_after = _in_layout(t, lambda chunks: "|".join(chunks).partition("m")[2].count("|"))
    depths = _in_layout(t, lambda chunks: "".join(chunks).count("m"))
    return (depths != t.model.mtp_num_layers) | (chunks_after >= (1 if t.model.hybrid else t.pp))


def _parts_shared_indexer(t: ConfigTable) -> Mask | bool:
    def parts(*split: Any) -> bool:
        return not all(t.model.chunk_starts[own.stop] for own in layers_of_chunks(t.model, *split))

    if all(t.model.chunk_starts):
        return False
    return t.where(SPLIT_KNOBS, parts)


def _has_empty_stage(t: ConfigTable) -> Mask:
    def has_one(layout: str | None, stages: int) -> bool:
        chunks = layout_chunks(layout) if layout else ("t",) * stages
        return any(not "".join(chunks[stage::stages]).strip("EL") for stage in range(stages))

    return t.where((LAYOUT, "pipeline_model_parallel_size"), has_one)


def _split(default: bool | None, **declaration: Any) -> Any:
    return knob(
        default,
        kind="count" if default is None else "flag",
        values=lambda job: (),
        enabled_by=(LAYOUT,),
        needs=_NO_LAYOUT,
        **_SPLIT,
        **declaration,
    )


def _leftover_layers(t: ConfigTable) -> Mask:
    layers, stages = t.shared_split
    left = np.where(stages > 0, (layers % np.maximum(stages, 1) != 0) | (layers < stages), layers != 0)
    return left & t.equals(LAYOUT, None)


def _bad_group_size(t: ConfigTable) -> Mask:
    size, last_group = t.microbatch_group_size, t.micro_batches % t.microbatch_group_size
    return (size < t.pp) | (size > t.micro_batches) | ((last_group > 0) & (last_group < t.pp))


@dataclass(frozen=True, kw_only=True)
class PipelineKnobs:
    pipeline_model_parallel_layout: str | None = knob(
        None,
        kind="text",
        normal_form=normal_layout,
        values=lambda job: (None,),
        balanced=_balanced_layouts,
        first_round=_is_simplest_split,
        trades="Lists the layers of each model chunk, so that the stage with the loss is no slower than "
        "the others. A hybrid's export has it as the bars in hybrid_layer_pattern.",
        refines=("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
        label="chunks:{}",
        summary=layers_per_chunk,
        needs=Need(f"{_PIPELINE.what} and a GPT-style model", lambda t: (t.pp > 1) & (not t.model.masked_lm)),
        rules=(
            Rule(
                "A pipeline layout must have as many chunks as the pipeline size times the virtual size.",
                lambda t: ~t.equals(LAYOUT, None) & (_in_layout(t, len) != t.pp * t.vpp),
            ),
            Rule(
                "A pipeline layout must hold the model's {job.model.num_layers} layers.",
                lambda t: (
                    ~t.equals(LAYOUT, None)
                    & (_in_layout(t, lambda chunks: "".join(chunks).count("t")) != t.model.num_layers)
                ),
            ),
            Rule(
                "A pipeline layout must hold the model's {job.model.mtp_num_layers} layers of multi-token "
                "prediction, in the last chunk of a stage.",
                lambda t: ~t.equals(LAYOUT, None) & _misplaces_prediction(t),
            ),
            Rule(
                "With sparse attention, multi-token prediction needs a layer in its own model chunk. "
                "Megatron copies that layer's kind.",
                lambda t: (
                    bool(t.model.blocks_of(SparseAttention) and not t.model.hybrid)
                    and _in_layout(t, lambda chunks: sum("m" in c and "t" not in c for c in chunks)) > 0
                ),
                own_config="warned",
            ),
            Rule(
                "Under Muon, a pipeline layout must give every stage a layer.",
                lambda t: t.job.optimizer == "muon" and _has_empty_stage(t),
                own_config="warned",
            ),
        ),
        **_SPLIT,
    )
    account_for_embedding_in_pipeline_split: bool = _split(
        False,
        trades="Counts the embedding as a layer, so that the first stage has one layer fewer.",
        label="split:embedding",
        balanced=lambda t: _counted_ends(t) == 2,
    )
    account_for_loss_in_pipeline_split: bool = _split(
        False,
        trades="Counts the loss as a layer, so that the last stage has one layer fewer.",
        label="split:loss",
        balanced=lambda t: _counted_ends(t) > 0,
    )
    num_layers_in_first_pipeline_stage: int | None = _split(
        None,
        trades="Gives the first stage its own number of layers.",
        label="first:{}",
        balanced=lambda t: (_end_layers(t) + 1) // 2,
    )
    num_layers_in_last_pipeline_stage: int | None = _split(
        None,
        trades="Gives the last stage its own number of layers.",
        label="last:{}",
        balanced=lambda t: _end_layers(t) // 2,
        rules=(
            Rule(
                "An end stage's own number of layers cannot be combined with counting the embedding or loss.",
                lambda t: ((t[FIRST] > 0) | (t[LAST] > 0)) & (t[EMBEDDING] | t[LOSS]),
            ),
            Rule(
                "A hybrid cannot count the embedding or the loss as a layer. Give it a pipeline layout.",
                lambda t: (t[EMBEDDING] | t[LOSS]) & bool(t.model.hybrid),
            ),
            Rule(
                "An interleaved hybrid cannot give an end stage its own number of layers. Give it a pipeline "
                "layout.",
                lambda t: ((t[FIRST] > 0) | (t[LAST] > 0)) & (t.vpp > 1) & bool(t.model.hybrid),
            ),
            Rule(
                "A layer that reuses an earlier layer's indexer must be in the same model chunk.",
                _parts_shared_indexer,
            ),
            Rule(
                "Pipeline parallelism must divide the {job.model.num_layers} layers, "
                "less those of any end stage that has its own number.",
                _leftover_layers,
            ),
            Rule(
                "The virtual pipeline size must divide the layers of a pipeline stage.",
                lambda t: (
                    (np.gcd(np.gcd(t[FIRST], t[LAST]), t.even_layers) % t.vpp != 0) & t.equals(LAYOUT, None)
                ),
            ),
        ),
    )
    microbatch_group_size_per_vp_stage: int | None = knob(
        None,
        kind="count",
        values=lambda job: (None, 4, 8, 16),
        trades="The number of micro batches that pass through one model chunk in a row. A larger group "
        "holds more activations.",
        numerics="rounding",
        label="group:{}",
        needs=_INTERLEAVING,
        rules=(
            Rule(
                "Interleaving needs a number of micro batches that is a multiple of the pipeline size.",
                lambda t: (t.vpp > 1) & (t[GROUP_SIZE] == 0) & _bad_group_size(t),
            ),
            Rule(
                "Every group of micro batches, the last too, must be at least as large as the pipeline.",
                lambda t: (t[GROUP_SIZE] > 0) & _bad_group_size(t),
            ),
        ),
        **_SCHEDULE,
    )
    overlap_p2p_comm: bool = flag(
        True,
        trades="Overlaps the interleaved schedule's sends with compute.",
        numerics="same",
        label="no-p2p-overlap",
        needs=Need(
            "interleaving over more than two stages before it can be turned off",
            lambda t: (t.vpp > 1) & (t.pp > 2),
        ),
        **_SCHEDULE,
    )
    overlap_p2p_comm_warmup_flush: bool = flag(
        False,
        trades="Also overlaps the sends while the pipeline fills and drains.",
        numerics="same",
        label="flush-overlap",
        needs=Need("interleaving and overlap_p2p_comm", lambda t: (t.vpp > 1) & t["overlap_p2p_comm"]),
        **_SCHEDULE,
    )
    defer_embedding_wgrad_compute: bool = flag(
        False,
        trades="Delays the output layer's weight gradient until the pipeline drains. Its inputs stay in "
        "memory until then.",
        numerics="rounding",
        label="defer-wgrad",
        needs=Need(
            "a pipeline, a GPT-style model and gradient accumulation fusion",
            lambda t: (t.pp > 1) & t.runs(lambda k: k.accumulation_fusion) & (not t.model.masked_lm),
        ),
        rules=(
            fine_tuning.not_with_lora(
                "defer_embedding_wgrad_compute", "A frozen output layer has no gradient to defer."
            ),
        ),
        **_SCHEDULE,
    )
    wgrad_deferral_limit: int = knob(
        0,
        kind="count",
        values=lambda job: (0, 2, 8),
        trades="The largest number of micro batches whose weight gradient is delayed. 0 means all of them.",
        numerics="rounding",
        label=":{}",
        needs=Need("defer_embedding_wgrad_compute", lambda t: t["defer_embedding_wgrad_compute"]),
        **_SCHEDULE,
    )
