"""Megatron's notation for a hybrid's layers, such as `M-M*|M-ME/*E`.

Each letter is a layer of one block. A bar ends a model chunk of the pipeline, and each slash starts a depth
of multi-token prediction.
"""

from typing import NamedTuple

from autotune.errors import InputError

# The layers of DeepSeek-V4, which Megatron has and no block describes.
UNPRICED_LETTERS = {"C": "compressed sparse attention", "H": "heavily compressed attention"}
UNPRICED_LETTERS |= {"W": "DeepSeek-V4's window attention"}


class HybridPattern(NamedTuple):
    chunks: tuple[str, ...]
    prediction: str  # the layers of one depth of multi-token prediction
    depths: int

    @classmethod
    def parse(cls, text: str) -> "HybridPattern":
        main, *depths = text.strip("'\"").replace("\\", "").split("/")
        if len(set(depths)) > 1:
            raise InputError(f"Every depth after a / needs the same layers, unlike in {text[-60:]!r}.")
        prediction = depths[0] if depths else ""
        return cls(tuple(main.split("|")), prediction, len(depths) if prediction else 0)

    @property
    def layers(self) -> str:
        return "".join(self.chunks)

    def __str__(self) -> str:
        return "|".join(self.chunks) + f"/{self.prediction}" * self.depths


def pattern_of_ratios(layers: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Returns the layers that Megatron picks for --hybrid-attention-ratio and --hybrid-mlp-ratio."""
    if min(attention_ratio, mlp_ratio) < 0 or attention_ratio + mlp_ratio > 1:
        raise InputError("The hybrid's ratios of attention and MLP layers must add up to between 0 and 1.")
    letters = ["M"] * layers
    attention, mlps = round(layers * attention_ratio), round(layers * mlp_ratio)
    gaps = {"*": (layers - attention) / (attention + 1)}  # the Mamba layers before each such layer
    if mlps:
        gaps["-"] = (layers - attention - mlps) / mlps
    for letter, gap in gaps.items():
        to_pass = gap
        for number in [number for number, own in enumerate(letters) if own == "M"]:
            if to_pass < 0.5:
                letters[number] = letter
            to_pass += gap if to_pass < 0.5 else -1
    return "".join(letters)
