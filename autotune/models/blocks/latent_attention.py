"""Multi-latent attention: queries, keys and values are compressed, then projected up for each head."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import UNFUSED_ROPE_OPERATORS, Attention
from autotune.models.blocks.residual import (
    backward_products,
    casts,
    forward_product,
    pipelined,
    tensor_transfer,
)
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.costs import (
    Launches,
    Operation,
    Parameter,
    Peak,
    SavedTensor,
    Sharding,
    Stream,
    in_graph,
    in_module,
)
from autotune.models.settings import Setting
from autotune.models.trunk import Size

UP = "mla_up_proj"


class LatentAttention(Attention):
    section, switch, letter = "mla", "multi_latent_attention", "+"
    replaces = (Attention,)
    recompute_modules = (*Attention.recompute_modules, UP)
    operand_modules = (UP,)
    fusable_norm = has_qkv_tensor = False

    q_lora_rank: Size | None = None  # without one, the queries are not compressed
    kv_lora_rank: Size = 32
    qk_head_dim: Size = 128
    qk_pos_emb_head_dim: Size = 64
    v_head_dim: Size = 128
    rotary_scaling_factor: PositiveFloat = 1.0
    mscale: NonNegativeFloat = 1.0
    mscale_all_dim: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check_latent(self) -> Self:
        if self.num_query_groups != self.num_attention_heads:
            raise ValueError("Multi-latent attention has no query groups.")
        if self.trunk.masked_lm:
            raise ValueError("Multi-latent attention needs a GPT-style model.")
        return self

    @classmethod
    def megatron_settings(cls) -> dict[str, Setting]:
        return {"multi_latent_attention": Setting("flag", False)} | super().megatron_settings()

    def to_megatron(self) -> dict[str, Any]:
        return super().to_megatron() | {"multi_latent_attention": True}

    @property
    def query_head_dim(self) -> int:
        return self.qk_head_dim + self.qk_pos_emb_head_dim

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query_head_dim, self.v_head_dim

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        parameters = [
            *self.outer_parameters("input_layernorm"),
            self._projection(sharding),
            *self._down(),
            *self._up(sharding),
        ]
        if self.trunk.add_bias_linear:
            parameters.append(Parameter("linear_proj.bias", self.trunk.hidden_size))
        for rank in self._ranks if self.qk_layernorm else ():
            parameters += self.norm_parameters("latent_layernorm", rank)
        return parameters

    def norm_readers(self) -> tuple[str, ...]:
        return (*(weight.name for weight in self._down()), *([] if self.q_lora_rank else ["linear_q_proj"]))

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        tensors = self.outer_tensors(batch, "attention", "attn_norm", "qkv_linear")
        # Each of the two layers that read the norm's output keeps a quantized copy.
        if batch.kernels.quantization and not batch.frozen:
            tensors = [tensor for tensor in tensors if tensor.name != "norm output"]
            copies = 2 * batch.hidden_elements
            tensors.append(
                SavedTensor("inputs", copies, batch.operand_dtype, ("layernorm",), offload="qkv_linear")
            )
        latent = batch.own_tokens * sum(self._ranks)
        if self.qk_layernorm:
            tensors += self.norm_tensors(batch, latent, offload="qkv_linear")
        modules = (UP,) if self.qk_layernorm and batch.kernels.transformer_engine else ()
        saved = SavedTensor("latent", latent, batch.operand_dtype, modules, offload="qkv_linear")
        ups = ("linear_q_up_proj", "linear_kv_up_proj")
        return [*tensors, replace(saved, input_of=ups), *self.core_tensors(batch)]

    def checkpoint_inputs(self, batch: MicroBatch) -> list[SavedTensor]:
        return self.norm_checkpoint(batch, "attn_norm")

    def forward(self, batch: MicroBatch) -> list[Operation]:
        projection = forward_product(self._projection(batch.sharding), batch.tokens)
        ups = self._up(batch.sharding)
        gathered = np.where(batch.sequence_parallel, 2 * batch.tokens * sum(up.inputs for up in ups), 0)
        up = [
            *(forward_product(weight, batch.tokens) for weight in ups),
            tensor_transfer("latent", gathered, calls=3),
            *self._joining(batch),
            Launches("up projections", 4),
        ]
        operations = [
            *self.residual_forward(batch),
            *(forward_product(weight, batch.own_tokens) for weight in self._down()),
            *in_module(UP, up),
            *in_module("core_attn", self.core(batch, backward=False)),
            projection,
            *pipelined(batch, projection, np.where(batch.sequence_parallel, 1, 2) * batch.gathered_bytes),
            *casts(batch, batch.hidden_elements, batch.hidden_elements, self.sizes(batch).context),
            Launches("down projections and projection", 5),
        ]
        return in_graph("attn", operations)

    def backward(self, batch: MicroBatch) -> list[Operation]:
        projection = backward_products(self._projection(batch.sharding), batch.tokens)
        ups, sharded = self._up(batch.sharding), np.where(batch.sequence_parallel, 1, 0)
        up = [product for weight in ups for product in backward_products(weight, batch.tokens)]
        operations = [
            *self.residual_backward(batch),
            *projection,
            *pipelined(batch, projection[0], batch.gathered_bytes, repeats=sharded),
            *self.core(batch, backward=True),
            *self._joining(batch),
            *up,
            tensor_transfer("latent", 4 * batch.tokens * sum(w.inputs for w in ups), calls=4, beside=up),
            *(product for weight in self._down() for product in backward_products(weight, batch.own_tokens)),
            *casts(batch, batch.hidden_elements, *(batch.tokens * weight.outputs for weight in ups)),
            Launches("linears", 12),
        ]
        return in_graph("attn", operations)

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        sizes = self.sizes(batch)
        gradients = 2 * (sizes.query + sizes.key + sizes.value + sizes.context)
        return [Peak(batch.hidden_bytes + 2 * self._score_bytes(batch) + gradients)]

    @property
    def _ranks(self) -> list[int]:
        return [rank for rank in (self.q_lora_rank, self.kv_lora_rank) if rank]

    def _projection(self, sharding: Sharding) -> Parameter:
        width = self.num_attention_heads * self.v_head_dim / sharding.tp
        return Parameter(
            "linear_proj", self.trunk.hidden_size, width, kind="matrix", split="row", quantized=True
        )

    def _down(self) -> list[Parameter]:
        """Returns the down projections, which every rank of a tensor group holds whole."""
        h = self.trunk.hidden_size
        widths = {
            "linear_q_down_proj": self.q_lora_rank,
            "linear_kv_down_proj": self.kv_lora_rank + self.qk_pos_emb_head_dim,
        }
        return [Parameter(name, n, h, kind="matrix", quantized=True) for name, n in widths.items() if n]

    def _up(self, sharding: Sharding) -> list[Parameter]:
        heads = self.num_attention_heads / sharding.tp
        query = "linear_q_up_proj" if self.q_lora_rank else "linear_q_proj"
        sizes = {
            query: (heads * self.query_head_dim, self.q_lora_rank or self.trunk.hidden_size),
            "linear_kv_up_proj": (heads * (self.qk_head_dim + self.v_head_dim), self.kv_lora_rank),
        }
        return [
            Parameter(name, *size, kind="matrix", split="column", quantized=True)
            for name, size in sizes.items()
        ]

    def _joining(self, batch: MicroBatch) -> list[Operation]:
        """Returns the operations that rotate each head's positional part and join it to the rest."""
        sizes = self.sizes(batch)
        if batch.kernels.rope_fusion:  # the queries are rotated in place
            return [Stream("joining", 4 * (sizes.key + sizes.value) + sizes.query, 2), Launches("joining", 4)]
        moved = 10 * sizes.query + 4 * (sizes.key + sizes.value)
        return [Stream("joining", moved, 12), Launches("joining", UNFUSED_ROPE_OPERATORS + 4)]


def hf_latent_attention(config: ConfigKeys, yarn: Json) -> Json:
    """Reads a Hugging Face config's latent attention. It takes YaRN's factor and scales out of `yarn`."""
    config.ignore("qk_head_dim")  # transformers saves this sum of two other keys
    config.expect("rope_interleave", True)
    config.expect("attention_bias", False)
    config.expect("partial_rotary_factor", 1)
    mla = {
        "q_lora_rank": config.get("q_lora_rank"),
        "kv_lora_rank": config["kv_lora_rank"],
        "qk_head_dim": config["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
        "v_head_dim": config["v_head_dim"],
        "rotary_scaling_factor": yarn.pop("yarn_rotary_scaling_factor", 1.0),
        "mscale": yarn.pop("yarn_mscale", 1.0),
        "mscale_all_dim": yarn.pop("yarn_mscale_all_dim", 0.0),
    }
    return {"mla": mla, "qk_layernorm": True, "num_query_groups": None, "kv_channels": config["v_head_dim"]}
