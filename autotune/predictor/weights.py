"""The bytes of the weights and their gradients: whole, quantized, or sharded by Megatron-FSDP."""

import numpy as np

from autotune.models.costs import Array, Parameter
from autotune.predictor.lora import AdapterUpdates
from autotune.predictor.pipeline import Parts, Updates

# FSDP holds two layers whole: the one that runs, and the one that is being fetched or reduced.
GATHERED_LAYERS = 2


def weights_and_gradients(s: Updates, buffer: Array, padding: Array) -> Parts:
    table = s.table
    weights = s.sum_parameters(lambda parameter: parameter.size * _weight_bytes(s, parameter)) + 2 * padding
    gradients = s.gradient_bytes * buffer
    if isinstance(s, AdapterUpdates):
        frozen = s.frozen.sum_parameters(lambda parameter: parameter.size * _weight_bytes(s, parameter))
        return {"weights": frozen + weights, "gradients": gradients}
    if not table.shards_gradients.any():
        return {"weights": weights, "gradients": gradients}

    # FSDP gathers only the layers one at a time. The embedding and the head stay whole for a whole pass.
    ends = sum(count * sum(p.size for p in parameters) for parameters, count in s.end_parameters)
    ends = ends - np.where(s.model.share_embeddings_and_output_weights & (s.pp == 1), s.output_layer.size, 0)
    layer = s.max_layers([sum(m.size * _weight_bytes(s, m) for m in own) for own in s.layer_matrices])
    weight_shard = s.sum_parameters(lambda p: p.size * gathered_bytes(s, p) / s.shards_of(p))
    gradient_shard = s.gradient_bytes * s.sum_parameters(lambda p: p.size / s.shards_of(p))
    whole_gradients = s.gradient_bytes * GATHERED_LAYERS * s.max_layers(s.layer_matrix_sizes)
    return {
        "weights": np.where(table.shards_weights, weight_shard + 2 * ends + GATHERED_LAYERS * layer, weights),
        "gradients": np.where(table.shards_gradients, gradient_shard + whole_gradients, gradients),
    }


def gathered_bytes(s: Updates, parameter: Parameter) -> Array:
    """Returns the bytes per element in a weight gather. MXFP8 needs two copies, so it sends bf16."""
    quantization = s.kernels.quantization
    if not (quantization and parameter.quantized) or s.job.recipe == "mxfp8":
        return int(parameter.dtype)
    return np.where(s.gathers_quantized, quantization.element_bytes, int(parameter.dtype))


def _weight_bytes(s: Updates, parameter: Parameter) -> Array:
    """Returns the bytes per element, with the quantized copies that Transformer Engine caches."""
    quantization = s.kernels.quantization
    if not (quantization and parameter.quantized):
        return int(parameter.dtype)
    # The backward pass needs the transpose. Only Blackwell can read that in place, and only with one scale.
    copies = 1 if quantization.per_tensor and s.job.gpu.compute_capability >= 10 else 2
    return copies * quantization.element_bytes + np.where(s.gathers_quantized, 0, int(parameter.dtype))
