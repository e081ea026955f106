"""Turns rows of packed documents into what Megatron's models take, and runs its BERT on them.

The documents of a micro batch are joined in one row. Attention and positions then start anew in each.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from numpy.typing import NDArray


class Packing(NamedTuple):
    places: NDArray[np.int64]  # the tokens of the joined rows that this rank holds
    position_ids: torch.Tensor
    params: PackedSeqParams

    def own(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Returns this rank's part of one value for each token, as a single row."""
        return rows.reshape(1, -1).take(self.places, 1)


def packing_of(documents: NDArray[np.int64], device: torch.device | int) -> Packing:
    """Takes each token's document number within its row, which is 0 for padding.

    With context parallelism, every document must start at a multiple of twice its size.
    """
    ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    multiple, seq_length, numbers = 2 * ranks if ranks > 1 else 1, documents.shape[1], documents.ravel()
    # The padding at a row's end counts as a document. That leaves no gaps unless documents are aligned.
    firsts, aligned = numbers[::multiple], np.arange(0, numbers.size, multiple)
    starts = aligned[(np.diff(firsts, prepend=-1) != 0) | (aligned % seq_length == 0)]
    spans = np.diff(starts, append=numbers.size)
    lengths = np.add.reduceat((numbers == np.repeat(numbers[starts], spans)).astype(np.int64), starts)

    places = np.arange(numbers.size)
    positions = places - np.repeat(starts, spans)
    if ranks > 1:  # A rank holds one piece from each end of every document.
        piece = positions // np.repeat(spans // multiple, spans)
        places = places[(piece == rank) | (piece == multiple - 1 - rank)]

    def ends(sizes: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([[0], sizes.cumsum()]).astype(np.int32)).to(device)

    real, padded = ends(lengths), ends(spans) if ranks > 1 else None
    params = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        # A constant keeps every batch's shapes the same, so that no later batch needs more memory.
        max_seqlen_q=seq_length,
        max_seqlen_kv=seq_length,
    )
    return Packing(places, torch.from_numpy(positions[None, places]).to(device), params)


def unwrapped(model: Any) -> Any:
    """Megatron's own `unwrap_model` stops at FSDP's inner wrapper."""
    while hasattr(model, "module"):
        model = model.module
    return model


def run_bert(
    model: Any, *arguments: Any, packing: Packing | None, scales: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """Calls Megatron's BERT, which takes no packing itself. `scales` multiply the tokens' embeddings."""
    bert = unwrapped(model)
    with contextlib.ExitStack() as hooks:
        for hook in _hooks(bert, packing, scales):
            hooks.enter_context(hook)
        output = model(*arguments, **options)
    return output[0] if isinstance(output, tuple) else output


def _hooks(bert: Any, packing: Packing | None, scales: torch.Tensor | None) -> Iterator[Any]:
    if bert.pre_process and scales is not None:
        yield bert.embedding.register_forward_hook(lambda _, __, embedded: scaled(embedded, scales))
    if packing is None:
        return

    def passing(module: Any, **changes: Any) -> Any:
        return module.register_forward_pre_hook(
            lambda _, given, named: (given, named | changes), with_kwargs=True
        )

    if bert.pre_process:
        yield passing(bert.embedding, position_ids=packing.position_ids)
    rotary = bert.position_embedding_type == "rope"
    angles = bert.rotary_pos_emb(packing.params.max_seqlen_q, packed_seq=True) if rotary else None
    yield passing(bert.encoder, attention_mask=None, rotary_pos_emb=angles, packed_seq_params=packing.params)


def scaled(embedded: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The embeddings have the sequence first, and the scales the batch."""
    scales = scales.T
    if len(embedded) < len(scales):  # Sequence parallelism has given this rank a part of the sequence.
        scales = scales.split(len(embedded))[parallel_state.get_tensor_model_parallel_rank()]
    return embedded * scales.unsqueeze(2).to(embedded.dtype)
