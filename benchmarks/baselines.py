"""The two estimates that people use without a simulator."""

UTILISATION = 0.45


def _layer_sizes(model):
    """Returns the elements of a layer's matrices and the queries' width, as if the layer were a dense one."""
    query_size = model.num_attention_heads * model.kv_channels
    kv_size = model.num_query_groups * model.kv_channels
    mlp = (3 if model.gated_linear_unit else 2) * model.ffn_hidden_size
    return model.hidden_size * (2 * query_size + 2 * kv_size + mlp), query_size


def flat_step_time(job):
    """Model FLOPs at a fixed share of the GPUs' peak."""
    model = job.model
    layer, query_size = _layer_sizes(model)
    attention = 2 * job.seq_length * query_size * (1 if model.masked_lm else 0.5)
    per_token = 6 * (model.num_layers * (layer + attention) + model.vocab_size * model.hidden_size)
    tokens = job.global_batch_size * job.seq_length
    return per_token * tokens / (job.gpus * job.gpu.bf16_tflops * 1e12 * UTILISATION)


def megatron_bytes(job, config):
    """The formula of theoretical_memory_usage.py in megatron-core 0.20.1. It knows only the first stage."""
    model, h = job.model, job.model.hidden_size
    tp, pp = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    vpp, vocabulary = config.virtual_pipeline_model_parallel_size, model.padded_vocab_size(tp)
    matrices, _ = _layer_sizes(model)
    embeddings = 2 if pp == 1 and not model.share_embeddings_and_output_weights else 1
    parameters = model.num_layers / pp * (matrices / tp + 4 * h) + embeddings * vocabulary * h / tp
    state = parameters * (6 + 12 / config.data_parallel_size(job) if config.use_distributed_optimizer else 18)

    schedule = 1 + (pp - 1) / (pp * vpp) if vpp else min(1, config.micro_batches(job) / pp)
    if config.sequence_parallel and config.recompute_granularity == "selective":
        layer, output, factor = 18 * h + 4 * model.ffn_hidden_size, 4 * (h + vocabulary), 1 / tp
    else:
        layer, output, factor = h * (10 + 24 / tp), 2 * (h + vocabulary / tp), 1.05
    per_token = (model.num_layers * layer + (8 + h) * pp) * schedule + output * (pp == 1)
    return state + per_token * job.seq_length * config.micro_batch_size * factor
