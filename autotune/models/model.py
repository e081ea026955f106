"""A transformer's shape, under Megatron's names."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from autotune.models.attention import Attention
from autotune.models.block import Block
from autotune.models.costs import Parameter, Sharding
from autotune.models.details import Details
from autotune.models.embedding import Embedding, Head, NextTokenInput
from autotune.models.experts import Experts
from autotune.models.latent_attention import LatentAttention
from autotune.models.mlp import Mlp
from autotune.models.variants import LayerPattern, Mla, Moe, Size
from autotune.schema import Record

Layer = tuple[Block, ...]  # in the order of the forward pass
Probability = Annotated[float, Field(ge=0, lt=1)]


class Model(Record):
    name: str
    # "esm2" and "bert" train as Megatron's BertModel, the others as its GPTModel.
    family: Literal["esm2", "bert", "gpt", "llama"]
    num_layers: Annotated[int, Field(gt=0, le=1024)]
    hidden_size: Size
    num_attention_heads: Size
    vocab_size: Size
    ffn_hidden_size: Size
    num_query_groups: Size
    kv_channels: Size
    gated_linear_unit: bool = False  # otherwise GELU
    normalization: Literal["LayerNorm", "RMSNorm"] = "LayerNorm"
    layernorm_epsilon: Annotated[float, Field(gt=0)] = 1e-5
    position_embedding_type: Literal["rope", "yarn", "learned_absolute", "none"] = "rope"
    max_position_embeddings: Size | None = None
    rotary_base: Annotated[int, Field(gt=0)] = 10_000
    share_embeddings_and_output_weights: bool = True
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    num_tokentypes: Annotated[int, Field(ge=0)] = 0
    hidden_dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    make_vocab_size_divisible_by: Size = 128
    squared_relu: bool = False  # in place of GELU
    gate_activation: Literal["silu", "gelu", "quick_gelu"] = "silu"  # of a gated linear unit
    glu_linear_offset: float = 0.0
    activation_func_clamp_value: float | None = None
    rotary_percent: Annotated[float, Field(gt=0, le=1)] = 1.0
    window_size: Size | None = None  # the tokens before its own that a query meets
    window_attn_skip_freq: LayerPattern | None = None  # every so many layers meet all tokens; or a 0 for each
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] = "vanilla"
    moe: Moe | None = None
    mla: Mla | None = None
    mtp_num_layers: Annotated[int, Field(ge=0, le=64)] = 0
    # Megatron has no setting for these. They take a layer spec of the model's own.
    norm_placement: Literal["before", "after", "both"] = "before"  # of attention, and of the MLP
    norm_weights: bool = True
    qk_layernorm_across_heads: bool = False
    details: Details = Details()

    @field_serializer("details")
    def _only_what_is_set(self, details: Details) -> dict[str, Any]:
        return details.model_dump(exclude_defaults=True)

    @model_validator(mode="before")
    @classmethod
    def _derive_sizes(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        try:
            hidden, heads = int(data["hidden_size"]), int(data["num_attention_heads"])
            width, rest = divmod(hidden, heads)
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return data  # the fields' own checks name the fault
        if rest and data.get("kv_channels") is None:
            raise ValueError(f"The hidden size {hidden} is not a multiple of the {heads} attention heads.")
        derived = {"ffn_hidden_size": 4 * hidden, "num_query_groups": heads, "kv_channels": width}
        return data | {key: value for key, value in derived.items() if data.get(key) is None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.num_query_groups:
            raise ValueError(
                f"{self.num_attention_heads} heads do not divide into {self.num_query_groups} query groups."
            )
        if self.squared_relu and self.gated_linear_unit:
            raise ValueError("An MLP has either SwiGLU or a squared ReLU, not both.")
        if self.learned_positions and self.max_position_embeddings is None:
            raise ValueError("Learned positions need max_position_embeddings.")
        patterns = {"window_attn_skip_freq": self.window_attn_skip_freq}
        for name, pattern in (patterns | {"moe_layer_freq": self.moe and self.moe.moe_layer_freq}).items():
            if isinstance(pattern, tuple) and len(pattern) != self.num_layers:
                raise ValueError(f"{name} has {len(pattern)} entries for {self.num_layers} layers.")
        if self.moe and not any(map(self.moe.has_experts, range(self.num_layers))):
            raise ValueError("moe_layer_freq leaves no layer with experts.")
        if self.mla and self.num_query_groups != self.num_attention_heads:
            raise ValueError("Multi-latent attention has no query groups.")
        if self.masked_lm and (self.moe or self.mla or self.mtp_num_layers or self.window_size):
            raise ValueError(
                "Experts, latent attention, windows and multi-token prediction need a GPT-style model."
            )
        return self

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

    @property
    def windowed_share(self) -> float:
        """Of the layers."""
        skipped = self.window_attn_skip_freq
        if not self.window_size or skipped is None:
            return 1 if self.window_size else 0
        if isinstance(skipped, int):
            return 1 - self.num_layers // skipped / self.num_layers
        return sum(skipped) / self.num_layers

    @property
    def own_layer_spec(self) -> str | None:
        """What Megatron's stock layers lack for this model, if anything."""
        lacking = {
            "norms after attention and the MLP": self.norm_placement != "before",
            "norms without weights": not self.norm_weights,
            "one norm across all heads' queries and keys": self.qk_layernorm_across_heads,
        }
        return " and ".join(what for what, needed in lacking.items() if needed) or None

    @property
    def unexpressed(self) -> str | None:
        """Names the settings that a model built from these fields alone would be without."""
        names = self.details.unexpressed
        return ", ".join([*names[:12], *(["and more"] if names[12:] else [])]) or None

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.kv_channels

    @property
    def kv_size(self) -> int:
        """The width of the keys, and of the values."""
        return self.num_query_groups * self.kv_channels

    @property
    def fc1_size(self) -> int:
        return self.ffn_hidden_size * (2 if self.gated_linear_unit else 1)

    @property
    def embedding(self) -> Embedding:
        return Embedding(self)

    @property
    def experts(self) -> Experts | None:
        return Experts(self, self.moe) if self.moe else None

    @property
    def layer_kinds(self) -> tuple[Layer, ...]:
        """The usual layer, and then the dense one that some mixtures of experts have as well."""
        attention = LatentAttention(self, self.mla) if self.mla else Attention(self)
        usual = (attention, self.experts or Mlp(self))
        return (usual, (attention, Mlp(self))) if any(self.kind_of_layer) else (usual,)

    @property
    def kind_of_layer(self) -> tuple[int, ...]:
        """For each layer, its place in `layer_kinds`. Multi-token prediction repeats the last layer's."""
        if self.moe is None:
            return (0,) * self.num_layers
        return tuple(0 if self.moe.has_experts(layer) else 1 for layer in range(self.num_layers))

    @property
    def head(self) -> Head:
        return Head(self)

    @property
    def next_token_input(self) -> NextTokenInput:
        return NextTokenInput(self)

    @property
    def parameters(self) -> int:
        """As models are published: before vocabulary padding, and without multi-token prediction."""
        return self._count(lambda parameter: parameter.size)

    @property
    def active_parameters(self) -> int:
        """Those that one token meets."""
        return self._count(self._active_size)

    @property
    def mtp_parameters(self) -> int:
        blocks = (self.next_token_input, *self.layer_kinds[self.kind_of_layer[-1]])
        return round(self.mtp_num_layers * _sum(blocks, lambda parameter: parameter.size))

    def forward_flops(self, blocks: Iterable[Block], seq_length: int) -> float:
        """For one token."""

        def products(parameter: Parameter) -> float:
            is_product = parameter.kind == "matrix" or parameter.name == "output_layer"
            return 2 * self._active_size(parameter) if is_product else 0

        return sum(_sum([block], products) + block.attention_flops(seq_length) for block in blocks)

    def training_flops(self, seq_length: int) -> float:
        """For one token, forward and backward. Recomputed work and masked attention scores do not count."""
        layers = [self.forward_flops(layer, seq_length) for layer in self.layer_kinds]
        head = self.forward_flops([self.head], seq_length)
        depth = (
            self.forward_flops([self.next_token_input], seq_length) + layers[self.kind_of_layer[-1]] + head
        )
        return 3 * (sum(layers[kind] for kind in self.kind_of_layer) + head + self.mtp_num_layers * depth)

    def _active_size(self, parameter: Parameter) -> float:
        if parameter.expert and self.moe:
            return float(parameter.size * self.moe.moe_router_topk / self.moe.num_moe_experts)
        return float(parameter.size)

    def _count(self, measure: Callable[[Parameter], float]) -> int:
        model = self.but(make_vocab_size_divisible_by=1)
        layers = [_sum(layer, measure) for layer in model.layer_kinds]
        total = _sum((model.embedding, model.head), measure) + sum(
            layers[kind] for kind in self.kind_of_layer
        )
        if self.share_embeddings_and_output_weights:
            total -= model.head.output_layer(1).size
        return round(total)

    def at_length(self, seq_length: int) -> Self:
        """Without a window that hides nothing of such a sequence."""
        if self.window_size and self.window_size + 1 >= seq_length:
            return self.but(window_size=None, window_attn_skip_freq=None)
        return self

    def padded_vocab_size(self, tensor_parallel_size: Any) -> Any:
        """As Megatron pads it. Takes one size or an array of them."""
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        return -(-self.vocab_size // multiple) * multiple


def _sum(blocks: Iterable[Block], measure: Callable[[Parameter], float]) -> float:
    return sum(measure(parameter) for block in blocks for parameter in block.parameters(Sharding()))
