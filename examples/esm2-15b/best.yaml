# PREDICTED, not measured: no trial ran. Run the study on the GPUs before you train on this.
# The winner accumulates and reduces gradients in bf16, which lowers their precision. A short study cannot
# show what that does to a long run.
# Not tried: repeats at the real global batch, loss and gradient norm, evaluation, checkpoint save,
# checkpoint load, your data loader, a long run.
# Predicted to be 9.5% faster than the hand-tuned baseline.
# Baseline: tp2 mbs4 sp bf16-grads grad-overlap param-overlap average (5,248 tokens/s/GPU, 70.1 GiB,
# predicted)
# Safer: pp8 mbs4 bf16-grads (5,695 tokens/s/GPU, 65.2 GiB, predicted)
# With fp32 gradients: pp8 mbs4 (5,644 tokens/s/GPU, 68.9 GiB, predicted)
format: 1
job:
  model:
    name: esm2-15b
    family: esm2
    num_layers: 48
    hidden_size: 5120
    num_attention_heads: 40
    vocab_size: 33
    ffn_hidden_size: 20480
    num_query_groups: 40
    kv_channels: 128
    gated_linear_unit: false
    normalization: LayerNorm
    layernorm_epsilon: 1.0e-05
    position_embedding_type: rope
    max_position_embeddings: null
    rotary_base: 10000
    share_embeddings_and_output_weights: true
    add_bias_linear: true
    add_qkv_bias: false
    qk_layernorm: false
    num_tokentypes: 0
    hidden_dropout: 0.0
    attention_dropout: 0.0
    make_vocab_size_divisible_by: 128
  gpus: 8
  gpu_type: h100-80gb
  gpus_per_node: 8
  seq_length: 1024
  global_batch_size: 2048
  optimizer: adam
  gpu:
    name: h100-80gb
    memory_gib: 79.11
    bf16_tflops: 989.0
    memory_bandwidth: 3350.0
    intra_node_bandwidth: 450.0
    inter_node_bandwidth: 50.0
    host_bandwidth: 64.0
    gpus_per_host_link: 2
    matmul_efficiency: 0.69
    attention_efficiency: 0.59
    compute_capability: 9.0
    multiprocessors: 132
    gpus_per_node: 8
    nvlink_domain: null
    source: NVIDIA H100 SXM and DGX H100 specifications
config:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 8
  context_parallel_size: 1
  micro_batch_size: 4
  virtual_pipeline_model_parallel_size: 6
  sequence_parallel: false
  tp_comm_overlap: false
  recompute_granularity: null
  recompute_modules: null
  recompute_method: null
  recompute_num_layers: null
  cpu_offloading_num_layers: 0
  use_distributed_optimizer: true
  grad_reduce_in_fp32: false
  overlap_grad_reduce: false
  overlap_param_gather: false
  bucket_size: null
  average_in_collective: false
  muon_ns_batch_size: 1
env: {}
result:
  evidence: predicted
  backend: predict
  tokens_per_s_per_gpu: 5745.662604566084
  step_time_s: 45.62467691570923
  peak_memory_gib: 70.17912933349609
  peak_allocated_gib: 63.544830322265625
  host_memory_gib: 32.0
  memory_budget_gib: 71.199
warnings: []
stack:
  device: cuda
  transformer_engine: true
  attention: fused
  gradient_accumulation_fusion: true
  apex: false
  cross_entropy_fusion: null
  attention_mask: false
  deterministic: false
  fp8: false
  cp_comm_type: p2p
  wgrad_deferral_limit: 0
  num_distributed_optimizer_instances: 1
  microbatch_group_size_per_vp_stage: null
  end_stage_layers: null
