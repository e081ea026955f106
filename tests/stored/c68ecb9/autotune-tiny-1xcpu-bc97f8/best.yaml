# These speeds were measured on CPU ranks and say nothing about GPUs.
# Speeds here are noisy: only a gap above 36% is sure. Is the machine shared?
# The winner accumulates and reduces gradients in bf16, which lowers their precision. A short study cannot
# show what that does to a long run.
# Not tried: repeats at the real global batch, loss and gradient norm, evaluation, checkpoint save,
# checkpoint load, your data loader, a long run.
# Keep what you have: nothing is measurably faster than the hand-tuned baseline.
# Baseline: mbs4 bf16-grads (1,835 tokens/s/GPU, 4.0 MiB, measured)
# Safer: mbs1 recompute:uniform:1 bf16-grads (776 tokens/s/GPU, 3.5 MiB, measured)
# With fp32 gradients: mbs4 (1,837 tokens/s/GPU, 4.3 MiB, predicted)
format: 1
job:
  model:
    name: tiny
    family: llama
    num_layers: 2
    hidden_size: 64
    num_attention_heads: 4
    vocab_size: 256
    ffn_hidden_size: 256
    num_query_groups: 4
    kv_channels: 16
    gated_linear_unit: true
    normalization: RMSNorm
    layernorm_epsilon: 1.0e-06
    position_embedding_type: rope
    max_position_embeddings: 64
    rotary_base: 10000
    share_embeddings_and_output_weights: false
    add_bias_linear: false
    add_qkv_bias: false
    qk_layernorm: false
    num_tokentypes: 0
    hidden_dropout: 0.0
    attention_dropout: 0.0
    make_vocab_size_divisible_by: 128
  gpus: 1
  gpu_type: cpu
  gpus_per_node: 1
  seq_length: 32
  global_batch_size: 4
  optimizer: adam
  gpu:
    name: cpu
    memory_gib: 8.0
    bf16_tflops: 0.05
    memory_bandwidth: 4.0
    intra_node_bandwidth: 0.5
    inter_node_bandwidth: 0.5
    host_bandwidth: 4.0
    gpus_per_host_link: 2
    matmul_efficiency: 0.7
    attention_efficiency: 0.6
    compute_capability: 1.0
    multiprocessors: 1
    gpus_per_node: 8
    nvlink_domain: null
    source: a rough x86 core
config:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  micro_batch_size: 4
  virtual_pipeline_model_parallel_size: null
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
  evidence: measured
  backend: cpu
  device: cpu
  tokens_per_s_per_gpu: 1835.359268853751
  step_time_s: 0.06974111399995309
  peak_memory_gib: 0.0038615847006440163
  peak_allocated_gib: 0.0038615847006440163
  host_memory_gib: 0.6621665954589844
  memory_budget_gib: 7.2
  noise: 0.10331107983394207
  updates_applied: 11
  losses:
  - 5.533486843109131
  - 5.483570098876953
  - 5.360125541687012
  - 5.398987770080566
  - 5.387472152709961
  - 5.262249946594238
  - 5.212815284729004
  - 5.159171104431152
  - 5.227631568908691
  - 5.252918243408203
  - 5.0761919021606445
  grad_norms:
  - 2.3208062773610756
  - 2.2332673428403433
  - 1.8811363895620763
  - 2.1751847331202616
  - 1.883302426998892
  - 2.334825231803791
  - 2.050201857328257
  - 2.1290392912844536
  - 2.2337016978535646
  - 1.7489706145403108
  - 2.805489513094115
  rank_peak_memory_gib:
  - 0.0038615847006440163
  profile_s:
    optimizer: 0.008164180664062496
    compute: 0.021880400390624957
    communication: 0.010019169921875003
    copies: 0.0013364277343749997
    idle: 0.04994227734375002
warnings:
- 'This config has not been checked for: loss and gradient norm, evaluation, checkpoint save, checkpoint load.'
stack:
  device: cpu
  transformer_engine: false
  attention: fused
  gradient_accumulation_fusion: false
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
