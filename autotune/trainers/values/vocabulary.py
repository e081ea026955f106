"""Finds a run's vocabulary size. Megatron takes it from the tokenizer, and mostly ignores --vocab-size."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from autotune.errors import InputError
from autotune.files import read_text
from autotune.trainers.values import Values
from autotune.trainers.values.source import Source
from autotune.units import MIB

MAX_TOKENIZER_BYTES = 128 * MIB
_USUAL = {
    "GPT2BPETokenizer": 50257,
    "BertWordPieceLowerCase": 30522,
    "BertWordPieceCase": 28996,
    "Llama2Tokenizer": 32000,
}
_TIKTOKEN_SIZE = 2**17
_SIZED_BY_FLAG = ("", "NullTokenizer", "NullMultimodalTokenizer", "TikTokenizer")
_DEFAULT_TOKENIZERS = {"pretrain_gpt.py": "GPT2BPETokenizer", "pretrain_bert.py": "BertWordPieceLowerCase"}
_ADVICE = "Pass --vocab-size N to autotune"


def read_vocabulary(source: Source, of_preset: int | None) -> tuple[int, list[str]]:
    """Returns the size, and a warning if it is only assumed."""
    tokenizer, flagged = source.values.get("tokenizer_type", ""), source.values.get("vocab_size")
    padded = source.values.get("padded_vocab_size")
    known = source.vocab_size or padded or (flagged if tokenizer in _SIZED_BY_FLAG else None)
    if size := known or _on_disk(source.values):
        return size, []
    usual = _TIKTOKEN_SIZE if tokenizer == "TikTokenizer" else _USUAL.get(tokenizer)
    default = None if tokenizer else _USUAL.get(_DEFAULT_TOKENIZERS.get(Path(source.script).name, ""))
    size = usual or flagged or of_preset or default
    if size is None:
        raise InputError(
            f"The vocabulary's size comes from the tokenizer, whose files are not here. {_ADVICE}."
        )
    ignored = f" Megatron ignores your --vocab-size {flagged} under {tokenizer}." if flagged else ""
    return size, [f"Assumed a vocabulary of {size:,}.{ignored} {_ADVICE} if yours differs."]


def _on_disk(values: Values) -> int | None:
    """Reads the size from GPT-2's or BERT's vocabulary file, or a Hugging Face tokenizer's folder."""
    with suppress(InputError, ValueError, KeyError, TypeError):
        if file := values.get("vocab_file"):
            text = _read(Path(file))
            return len(from_json(text)) if text.startswith("{") else len(text.rstrip("\n").split("\n"))
        if name := values.get("tokenizer_model"):
            folder = Path(name) if os.path.isdir(name) else Path(name).parent  # noqa: PTH112
            tokenizer = from_json(_read(folder / "tokenizer.json")) if os.path.exists(name) else {}  # noqa: PTH110
            added = (token["id"] + 1 for token in tokenizer.get("added_tokens", ()))
            return max([len(tokenizer["model"]["vocab"]), *added])
    return None


def _read(path: Path) -> str:
    if not os.path.isfile(path):  # noqa: PTH113  # reading a pipe could wait for ever
        raise ValueError(path)
    return read_text(path, max_bytes=MAX_TOKENIZER_BYTES)
