"""Describes which layers each model chunk of a pipeline holds, and Megatron's notation for that.

Chunks are in the model's order, so chunk `n` is on stage `n % pipeline size`.
"""

import re
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any

from autotune.errors import InputError
from autotune.knobs.balance import balanced_sizes
from autotune.models.blocks.sparse_attention import SparseAttention
from autotune.models.model import Model

SPLIT_KNOBS = (
    *("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    "pipeline_model_parallel_layout",
)
MAX_LAYOUT_LENGTH = 2**14
_REPEATS = (r"\(([^()]+)\)\*(\d+)", r"([^()])\*(\d+)")


@lru_cache(maxsize=2**10)
def layout_chunks(layout: str) -> tuple[str, ...]:
    """Expands a layout into its chunks: E is the embedding, t a layer, m a depth of MTP, and L the loss."""
    letters, length = re.sub(r"[\s,'\"\\]", "", layout), len(layout)

    def repeat(match: re.Match[str]) -> str:
        nonlocal length
        length += len(match[1]) * int(match[2][:9])
        if length > MAX_LAYOUT_LENGTH:
            raise InputError(
                f"A pipeline layout expands to more than the limit of {MAX_LAYOUT_LENGTH:,} letters."
            )
        return match[1] * int(match[2][:9])

    for pattern in _REPEATS:
        letters = re.sub(pattern, repeat, letters)
    if not re.fullmatch(r"\|*E[t|]*m*\|*L\|*", letters):
        raise InputError(
            f"{layout[:60]!r} is no pipeline layout. One like 'Et*3|(t*4|)*2tmL' has E, then the layers (t), "
            "then any multi-token prediction (m), then L, with | between model chunks."
        )
    return tuple(letters.split("|"))


def spell_layout(chunks: tuple[str, ...]) -> str:
    def short(chunk: str) -> str:
        return re.sub(r"t{3,}", lambda run: f"t*{len(run[0])}", chunk)

    runs = [(short(chunk) + "|", len(list(same))) for chunk, same in groupby(chunks[:-1])]
    return "".join(text if n == 1 else f"({text})*{n}" for text, n in runs) + short(chunks[-1])


def layers_per_chunk(layout: str) -> str:
    """Returns the fewest and the most layers in a model chunk, like `2-3`."""
    sizes = [chunk.count("t") for chunk in layout_chunks(layout)]
    return "-".join(map(str, sorted({min(sizes), max(sizes)})))


def normal_layout(layout: str) -> str:
    return spell_layout(layout_chunks(layout))


def model_chunks(layers: int, depths: int, pp: int, *split: Any) -> list[str]:
    """Returns the letters of each chunk. `pp` and `split` are the values of `SPLIT_KNOBS`."""
    vpp, first, last, counts_embedding, counts_loss, layout = split
    vpp = vpp or 1
    if layout:
        return [*layout_chunks(layout), *[""] * (pp * vpp)][: pp * vpp]
    own = {stage: size for stage, size in ((0, first), (pp - 1, last)) if size}
    shared = max(layers + counts_embedding + counts_loss - (first or 0) - (last or 0), 0)
    # Megatron allows no remainder. Other trainers give it to the first stages.
    each, rest = divmod(shared, max(pp - len(own), 1))
    stages = [own.get(stage, each + (stage < rest)) for stage in range(pp)]
    sizes = [size // vpp + (chunk < size % vpp) for chunk in range(vpp) for size in stages]
    sizes[0] -= counts_embedding
    sizes[-1] -= counts_loss
    return _with_ends(sizes, depths)


def layers_of_chunks(model: Model, *split: Any) -> list[range]:
    """Returns the numbers of each chunk's layers. `split` has the values of `SPLIT_KNOBS`."""
    sizes = (chunk.count("t") for chunk in model_chunks(model.num_layers, 0, *split))
    ends = (min(end, model.num_layers) for end in accumulate(sizes, initial=0))
    return [range(*pair) for pair in pairwise(ends)]


def kinds_of_chunks(model: Model, *split: Any) -> list[tuple[int, ...]]:
    """Returns the kind of each layer of each chunk, with those of multi-token prediction."""
    letters = model_chunks(model.num_layers, model.mtp_num_layers, *split)
    return [
        model.kind_of_layer[own.start : own.stop] + model.kind_of_mtp_layer * chunk.count("m")
        for own, chunk in zip(layers_of_chunks(model, *split), letters, strict=True)
    ]


@lru_cache(maxsize=2**10)
def balanced_layout(model: Model, seq_length: int, pp: int, vpp: int) -> str | None:
    """Returns the layout that gives the slowest stage the fewest FLOPs.

    Layers of similar cost are all taken at their mean. It returns None if that is an even split, or if
    there are too few layers to fill the chunks.
    """
    if pp == 1 or pp * vpp > model.num_layers + 1:
        return None
    if model.mixes_layers or model.blocks_of(SparseAttention):
        sizes = balanced_sizes(model, seq_length, pp, vpp)
        return layout_of_sizes(sizes, model.mtp_num_layers) if len(set(sizes)) > 1 else None
    mean_layer = model.sum_layers(lambda block: block.forward_flops(seq_length)) / model.num_layers
    head = model.head.forward_flops(seq_length) / mean_layer
    sizes = [1] * (pp * vpp - 1) + [0]
    # Loads are counted in layers. The first stage holds the most micro batches, so it loses every tie.
    extra = [0.01] + [0.0] * (pp * vpp - 2) + [head + model.mtp_num_layers * (1 + head)]
    loads = [sum(sizes[stage::pp]) + sum(extra[stage::pp]) for stage in range(pp)]
    for _ in range(model.num_layers - sum(sizes)):
        stage = loads.index(min(loads))
        chunk = min(range(stage, pp * vpp, pp), key=lambda n: sizes[n] + extra[n])
        sizes[chunk] += 1
        loads[stage] += 1
    return None if len(set(sizes)) == 1 else layout_of_sizes(sizes, model.mtp_num_layers)


def hybrid_pattern(model: Model, knobs: Any) -> str:
    """Returns a hybrid's pattern, with bars between its model chunks wherever a config needs them."""
    assert model.hybrid
    if not (knobs.pipeline_model_parallel_layout or knobs.virtual_pipeline_model_parallel_size):
        return str(model.hybrid)
    split = (getattr(knobs, name) for name in SPLIT_KNOBS)
    chunks = tuple(model.hybrid.layers[own.start : own.stop] for own in layers_of_chunks(model, *split))
    return str(model.hybrid._replace(chunks=chunks))


def layout_of_sizes(sizes: list[int], depths: int) -> str:
    return spell_layout(tuple(_with_ends(sizes, depths)))


def _with_ends(sizes: list[int], depths: int) -> list[str]:
    chunks = ["t" * size for size in sizes]
    chunks[0] = "E" + chunks[0]
    chunks[-1] += "m" * depths + "L"
    return chunks
