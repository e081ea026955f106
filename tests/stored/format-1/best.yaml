# Speeds here are noisy: only a gap above 8% is sure. Is the machine shared?
# The winner accumulates and reduces gradients in bf16, which lowers their precision. A short study cannot
# show what that does to a long run.
# These speeds were measured on CPU ranks and say nothing about GPUs.
# Not tried: your data loader, a long run.
# Keep what you have: nothing is measurably faster than the hand-tuned baseline.
# Baseline: mbs4 bf16-grads (7,609 tokens/s/GPU, 4.7 MiB, measured)
# Safer: mbs1 bf16-grads (3,712 tokens/s/GPU, 2.7 MiB, predicted)
# With fp32 gradients: mbs4 (7,743 tokens/s/GPU, 5.1 MiB, measured)
format: 1
job:
  model:
    name: tiny
    family: esm2
    num_layers: 4
    hidden_size: 64
    num_attention_heads: 4
    vocab_size: 33
    ffn_hidden_size: 256
    num_query_groups: 4
    kv_channels: 16
    gated_linear_unit: false
    normalization: LayerNorm
    layernorm_epsilon: 1.0e-12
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
  gpus: 2
  gpu_type: cpu
  gpus_per_node: 2
  seq_length: 64
  global_batch_size: 32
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
  tokens_per_s_per_gpu: 7608.690668565872
  step_time_s: 0.13458294529313664
  peak_memory_gib: 0.004614200443029404
  peak_allocated_gib: 0.004614200443029404
  host_memory_gib: 0.6914787292480469
  memory_budget_gib: 7.2
  noise: 0.016646641199606963
  updates_applied: 11
  losses:
  - 3.5671020111480316
  - 3.3686351260623417
  - 3.3198272003524605
  - 3.291694398138933
  - 3.2675681819984628
  - 3.238665996453701
  - 3.2575719542422537
  - 3.181970178880274
  - 3.1806632310916214
  - 3.222899915202789
  - 3.188130104378478
  grad_norms:
  - 8.174037902400674
  - 2.39778411613776
  - 2.3837113483017833
  - 2.3161425384116034
  - 1.9116893770730805
  - 1.9488401484849711
  - 1.4789488546982388
  - 1.7973780715611578
  - 1.6678156547952556
  - 1.299444250377981
  - 1.5222471624189127
  rank_peak_memory_gib:
  - 0.004614200443029404
  - 0.0046129971742630005
  profile_s:
    optimizer: 0.002550832519531248
    compute: 0.06378200048828145
    communication: 0.0026650874023437495
    copies: 0.00048517529296875035
    idle: 0.026495200195312506
warnings: []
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
