"""The software that runs a job, as far as it changes which knobs work and what they cost."""

from typing import Literal

from autotune.schema import Record


class Stack(Record):
    """The defaults describe a production container: CUDA, Transformer Engine and its fused attention."""

    device: Literal["cuda", "cpu"] = "cuda"
    # False: Megatron's local layers, with PyTorch's scaled_dot_product_attention.
    transformer_engine: bool = True
    # "fused" (cuDNN or PyTorch) and "flash" never keep the s x s matrix. "unfused" does, and so does
    # "math", which is what PyTorch runs on a CPU when attention has dropout.
    attention: Literal["fused", "flash", "unfused", "math"] = "fused"
    gradient_accumulation_fusion: bool = True


def local_stack(device: Literal["cuda", "cpu"], attention_dropout: float = 0.0) -> Stack:
    """What a trial runs where Transformer Engine is not installed."""
    return Stack(
        device=device,
        transformer_engine=False,
        attention="math" if device == "cpu" and attention_dropout else "fused",
        gradient_accumulation_fusion=False,
    )
