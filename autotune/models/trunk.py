"""The settings of a model that all its blocks share, under Megatron's names."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autotune.models.hybrid import HybridPattern
from autotune.schema import Record


def _not_true_or_false(value: object) -> object:
    if isinstance(value, bool):  # Pydantic would read `true` as 1.
        raise ValueError(f"must be a number, not {str(value).lower()}.")
    return value


Size = Annotated[int, Field(gt=0, le=2**24), BeforeValidator(_not_true_or_false)]
Probability = Annotated[float, Field(ge=0, lt=1)]
# Selects some of the layers: either a frequency, or a 0 or a 1 for each layer.
LayerPattern = Size | tuple[Annotated[int, Field(ge=0, le=1)], ...]

Letters = Annotated[str, Field(min_length=1, max_length=1024)]


class Trunk(Record):
    # "esm2" and "bert" train as Megatron's BertModel, the others as its GPTModel.
    family: Literal["esm2", "bert", "gpt", "llama"]
    num_layers: Annotated[int, Field(gt=0, le=1024), BeforeValidator(_not_true_or_false)]
    hidden_size: Size
    vocab_size: Size
    make_vocab_size_divisible_by: Size = 128
    num_tokentypes: NonNegativeInt = 0
    share_embeddings_and_output_weights: bool = True
    mtp_num_layers: Annotated[int, Field(ge=0, le=64)] = 0
    mtp_use_repeated_layer: bool = False  # whether all its depths share their weights
    # A hybrid has one block in each layer. These have a letter for each layer of the model, and for each
    # layer of one depth of multi-token prediction.
    hybrid_layer_pattern: Letters | None = None
    mtp_hybrid_override_pattern: Letters | None = None
    position_embedding_type: Literal["rope", "yarn", "learned_absolute", "none"] = "rope"
    max_position_embeddings: Size | None = None
    rotary_base: PositiveInt = 10_000
    rotary_percent: Annotated[float, Field(gt=0, le=1)] = 1.0
    add_bias_linear: bool = True
    hidden_dropout: Probability = 0.0
    # Dense MLPs and experts use the same activation, which is GELU unless one of the next two is set.
    gated_linear_unit: bool = False
    squared_relu: bool = False
    gate_activation: Literal["silu", "gelu", "quick_gelu"] = "silu"
    glu_linear_offset: float = 0.0
    activation_func_clamp_value: float | None = None
    normalization: Literal["LayerNorm", "RMSNorm"] = "LayerNorm"
    layernorm_epsilon: PositiveFloat = 1e-5
    # Megatron has no setting for these two, so other values need a custom layer spec.
    norm_placement: Literal["before", "after", "both"] = "before"  # relative to each block
    norm_weights: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.squared_relu and self.gated_linear_unit:
            raise ValueError("An MLP has either SwiGLU or a squared ReLU, not both.")
        if self.learned_positions and self.max_position_embeddings is None:
            raise ValueError("Learned positions need max_position_embeddings.")
        if self.mtp_num_layers and self.masked_lm:
            raise ValueError("Multi-token prediction needs a GPT-style model.")
        if pattern := self.hybrid_layer_pattern:
            if len(pattern) != self.num_layers:
                raise ValueError(
                    f"hybrid_layer_pattern has {len(pattern)} letters for {self.num_layers} layers."
                )
            if self.masked_lm:
                raise ValueError("A hybrid_layer_pattern needs a GPT-style model.")
            if self.mtp_num_layers and not self.mtp_hybrid_override_pattern:
                raise ValueError("A hybrid's multi-token prediction needs layers of its own, as in M*M*/MM.")
        return self

    @property
    def hybrid(self) -> HybridPattern | None:
        """The whole pattern of a model that trains as Megatron's HybridModel."""
        if not self.hybrid_layer_pattern:
            return None
        prediction = self.mtp_hybrid_override_pattern if self.mtp_num_layers else None
        return HybridPattern((self.hybrid_layer_pattern,), prediction or "", self.mtp_num_layers)

    @property
    def masked_lm(self) -> bool:
        return self.family in ("esm2", "bert")

    @property
    def learned_positions(self) -> bool:
        return self.position_embedding_type == "learned_absolute"

    @property
    def rotary(self) -> bool:
        return self.position_embedding_type in ("rope", "yarn")

    @property
    def norms_per_block(self) -> int:
        return 2 if self.norm_placement == "both" else 1

    def padded_vocab_size(self, tensor_parallel_size: Any) -> Any:
        """Returns the vocabulary size after Megatron's padding. It takes one size or an array of sizes."""
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        return -(-self.vocab_size // multiple) * multiple
