"""The two ends of a model: the embedding, and the head with its loss."""

from typing import NamedTuple

import numpy as np

from autotune.models.block import Block, MicroBatch, weight_gradient_bytes
from autotune.models.blocks.residual import backward_products, forward_product, tensor_transfer
from autotune.models.costs import (
    Array,
    Launches,
    Matmul,
    Operation,
    Parameter,
    Peak,
    SavedTensor,
    Sharding,
    Stream,
)
from autotune.models.trunk import Trunk


class _LossCost(NamedTuple):
    """The bytes that a loss needs for each logit."""

    held: int
    kept: int  # saved for the backward pass
    forward: int  # read and written in the forward pass
    backward: int


# The plain loss holds a logit and its fp32 softmax, and makes seven passes, most of them in fp32. The
# compiled one copies the softmax but merges passes, and Transformer Engine's works in place.
_LOSS = {None: _LossCost(6, 4, 38, 14), "native": _LossCost(10, 4, 22, 6), "te": _LossCost(2, 2, 6, 4)}


def word_embeddings(trunk: Trunk, tp: Array, name: str) -> Parameter:
    return Parameter(name, trunk.padded_vocab_size(tp) / tp, trunk.hidden_size, kind="table", split="column")


class Embedding(Block):
    def parameters(self, sharding: Sharding) -> list[Parameter]:
        trunk, h = self.trunk, self.trunk.hidden_size
        parameters = [self.words(sharding.tp)]
        if trunk.learned_positions:
            parameters.append(
                Parameter("position_embeddings", trunk.max_position_embeddings, h, kind="table")
            )
        if trunk.num_tokentypes:
            parameters.append(Parameter("tokentype_embeddings", trunk.num_tokentypes, h, kind="table"))
        return parameters

    def words(self, tp: Array) -> Parameter:
        return word_embeddings(self.trunk, tp, "word_embeddings")

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        return self.dropout_masks(batch)

    def forward(self, batch: MicroBatch) -> list[Operation]:
        return [
            Stream("look-up", 4 * batch.gathered_bytes),
            tensor_transfer("embeddings", batch.gathered_bytes, repeats=2),
            Launches("embedding", 10),
        ]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        if batch.frozen:
            return []
        # The gradient is dense: it is zeroed, then added to the buffer.
        return [Stream("gradient", 12 * self.words(batch.tp).size), Launches("embedding", 5)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [] if batch.frozen else [Peak(2 * self.words(batch.tp).size + batch.gathered_bytes)]


class Head(Block):
    """The final norm, the dense layer and norm that BERT adds, the output layer and the loss."""

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        """The list includes the output layer, even where that is tied to the embedding."""
        h, output = self.trunk.hidden_size, self.output_layer(sharding.tp)
        parameters = self.norm_parameters("final_layernorm", h)
        if self.trunk.masked_lm:
            parameters += [Parameter("dense", h, h, kind="matrix"), Parameter("dense.bias", h)]
            parameters += [
                *self.norm_parameters("layer_norm", h),
                Parameter("output_layer.bias", output.outputs),
            ]
        return [*parameters, output]

    def output_layer(self, tp: Array) -> Parameter:
        return word_embeddings(self.trunk, tp, "output_layer")

    def logits(self, batch: MicroBatch) -> Array:
        return batch.tokens * self.output_layer(batch.tp).outputs

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        elements = batch.hidden_elements
        output = SavedTensor("norm output", elements, input_of=("output_layer",))
        norm = [*self.norm_tensors(batch, elements), output]
        return [*norm, SavedTensor("dense output", elements), *norm] if self.trunk.masked_lm else norm

    def forward(self, batch: MicroBatch) -> list[Operation]:
        return [
            *(Matmul(w.name, batch.tokens, w.outputs, w.inputs) for w in self._weights(batch)),
            Stream("loss", _LOSS[batch.kernels.loss_fusion].forward * self.logits(batch), 20),
            tensor_transfer("loss", 0, calls=3),
            Launches("head", 25),
        ]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        weights = self._weights(batch)
        return [
            *(Matmul(f"{w.name} input gradient", batch.tokens, w.inputs, w.outputs) for w in weights),
            *(
                Matmul(f"{w.name} gradient", w.outputs, w.inputs, batch.tokens, for_weights=True)
                for w in weights
            ),
            Stream("loss", _LOSS[batch.kernels.loss_fusion].backward * self.logits(batch), 10),
            tensor_transfer("input gradient", batch.gathered_bytes, repeats=2),
            Launches("head", 12.5),
        ]

    def waiting_logit_bytes(self, batch: MicroBatch) -> Array:
        """Returns what the loss saves of one set of logits while multi-token prediction computes others."""
        return _LOSS[batch.kernels.loss_fusion].kept * self.logits(batch)

    def forward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [Peak(logits=_LOSS[batch.kernels.loss_fusion].held * self.logits(batch))]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        gradients = batch.gathered_bytes + np.where(batch.sequence_parallel, batch.hidden_bytes, 0)
        gradients = gradients + weight_gradient_bytes(batch, self.output_layer(batch.tp))
        return [Peak(gradients, logits=2 * self.logits(batch)), Peak(self.norm_backward_bytes(batch))]

    def _weights(self, batch: MicroBatch) -> list[Parameter]:
        return [*self.matrices(batch.sharding), self.output_layer(batch.tp)]


class NextTokenInput(Block):
    """The part of multi-token prediction that embeds the next token and joins it to the hidden state."""

    def parameters(self, sharding: Sharding) -> list[Parameter]:
        h, norms = self.trunk.hidden_size, ("enorm", "hnorm", "final_layernorm")
        projection = Parameter(
            "eh_proj", h / sharding.tp, 2 * h, kind="matrix", split="column", quantized=True
        )
        return [*(part for name in norms for part in self.norm_parameters(name, h)), projection]

    def saved_tensors(self, batch: MicroBatch) -> list[SavedTensor]:
        elements = batch.hidden_elements
        joined = SavedTensor("joined", 2 * elements, batch.operand_dtype)
        return [*self.norm_tensors(batch, 3 * elements), joined, SavedTensor("norm output", elements)]

    def forward(self, batch: MicroBatch) -> list[Operation]:
        (projection,) = self.matrices(batch.sharding)
        return [forward_product(projection, batch.tokens), *self._moving(batch)]

    def backward(self, batch: MicroBatch) -> list[Operation]:
        (projection,) = self.matrices(batch.sharding)
        return [*backward_products(projection, batch.tokens), *self._moving(batch)]

    def backward_peaks(self, batch: MicroBatch) -> list[Peak]:
        return [Peak(2 * batch.gathered_bytes)]

    def _moving(self, batch: MicroBatch) -> list[Operation]:
        return [
            Stream("norms and joining", 10 * batch.hidden_bytes, 6),
            tensor_transfer("projection", 3 * batch.gathered_bytes, calls=2),
            Launches("prediction", 15),
        ]
