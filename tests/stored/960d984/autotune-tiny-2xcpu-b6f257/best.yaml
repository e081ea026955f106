# PROJECTED from trials on 1 of the job's 2 GPUs, not measured. Expect the memory within 0.5%, nine times in
# ten.
# The winner's proxy did not exercise: 2 data-parallel replicas (it had 1).
# These speeds were measured on CPU ranks and say nothing about GPUs.
# Speeds here are noisy: only a gap above 7% is sure. Is the machine shared?
# Not tried: any trial at full size, loss and gradient norm, evaluation, checkpoint save, checkpoint load,
# your data loader, a long run.
# Nothing is projected to be noticeably faster than the hand-tuned baseline.
# Baseline: mbs2 grad-overlap param-overlap average (5,601 tokens/s/GPU, 2.6 MiB, projected)
# Safer: mbs1 grad-overlap param-overlap average (3,686 tokens/s/GPU, 2.5 MiB, predicted)
format: 1
digest: 10229efd8437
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
    squared_relu: false
    gate_activation: silu
    glu_linear_offset: 0.0
    activation_func_clamp_value: null
    rotary_percent: 1.0
    window_size: null
    window_attn_skip_freq: null
    softmax_type: vanilla
    moe: null
    mla: null
    mtp_num_layers: 0
    norm_placement: before
    norm_weights: true
    qk_layernorm_across_heads: false
  gpus: 2
  gpu_type: cpu
  gpus_per_node: 2
  seq_length: 32
  global_batch_size: 8
  optimizer: adam
  precision: bf16
  fp8_recipe: tensorwise
  gpu:
    name: cpu
    memory_gib: 8.0
    bf16_tflops: 0.05
    fp8_tflops: null
    fp4_tflops: null
    memory_bandwidth: 4.0
    intra_node_bandwidth: 0.5
    inter_node_bandwidth: 0.5
    host_bandwidth: 4.0
    gpus_per_host_link: 2
    matmul_efficiency: 0.7
    attention_efficiency: 0.6
    quantized_efficiency: 0.6
    host_speed: 1.0
    extra_memory_gib: 0.0
    compute_capability: 1.0
    multiprocessors: 1
    gpus_per_node: 8
    nvlink_domain: null
    multicast: null
    source: a rough x86 core
config:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  micro_batch_size: 2
  virtual_pipeline_model_parallel_size: null
  sequence_parallel: false
  tp_comm_overlap: false
  use_tp_pp_dp_mapping: false
  hierarchical_context_parallel_sizes: null
  cp_comm_type: p2p
  expert_model_parallel_size: 1
  expert_tensor_parallel_size: null
  moe_grouped_gemm: false
  moe_permute_fusion: false
  moe_router_fusion: false
  moe_token_dispatcher_type: allgather
  moe_flex_dispatcher_backend: deepep
  moe_router_padding_for_quantization: false
  use_transformer_engine_op_fuser: false
  moe_expert_rank_capacity_factor: null
  moe_paged_stash: false
  overlap_moe_expert_parallel_comm: false
  delay_wgrad_compute: false
  moe_shared_expert_overlap: false
  recompute_granularity: null
  recompute_modules: null
  recompute_method: null
  recompute_num_layers: null
  cpu_offloading_num_layers: 0
  fine_grained_activation_offloading: false
  offload_modules: null
  create_attention_mask_in_dataloader: false
  use_distributed_optimizer: true
  grad_reduce_in_fp32: true
  overlap_grad_reduce: true
  overlap_param_gather: true
  bucket_size: null
  average_in_collective: true
  muon_ns_batch_size: 1
  num_distributed_optimizer_instances: 1
  use_megatron_fsdp: false
  data_parallel_sharding_strategy: optim_grads_params
  fp8_param_gather: false
  fp4_param_gather: false
  use_precision_aware_optimizer: false
  main_params_dtype: fp32
  exp_avg_dtype: fp32
  exp_avg_sq_dtype: fp32
  optimizer_cpu_offload: false
  optimizer_offload_fraction: 1.0
  overlap_cpu_optimizer_d2h_h2d: false
  pipeline_model_parallel_layout: null
  account_for_embedding_in_pipeline_split: false
  account_for_loss_in_pipeline_split: false
  num_layers_in_first_pipeline_stage: null
  num_layers_in_last_pipeline_stage: null
  microbatch_group_size_per_vp_stage: null
  overlap_p2p_comm: true
  overlap_p2p_comm_warmup_flush: false
  defer_embedding_wgrad_compute: false
  wgrad_deferral_limit: 0
  cuda_graph_impl: none
  cuda_graph_modules: null
  transformer_impl: null
  attention_backend: auto
  deterministic_mode: false
  cross_entropy_loss_fusion: false
  cross_entropy_fusion_impl: native
  gradient_accumulation_fusion: null
  apply_rope_fusion: null
  bias_dropout_fusion: null
  masked_softmax_fusion: null
  attention_softmax_in_fp32: false
  apply_query_key_layer_scaling: false
  calculate_per_token_loss: false
env: {}
result:
  evidence: projected
  backend: cpu
  device: cpu
  tokens_per_s_per_gpu: 5601.244489706463
  step_time_s: 0.02285206443589966
  peak_memory_gib: 0.002553439407082143
  peak_allocated_gib: 0.002553439407082143
  host_memory_gib: 0.675335168838501
  memory_budget_gib: 7.2
  time_s:
    matrix products: 0.0022612414049748637
    attention: 0.0014903279488696322
    memory-bound kernels: 0.0021152847253001596
    waiting for kernel launches: 0.010744676063643644
    gradient accumulation: 0.0005583467438164864
    gradient reduction: 0.0016735086087084456
    weight gather: 0.0005324615505362622
    optimizer: 0.0034762173900501686
  projection:
    measured_on: 1
    speed_band: 0.09786361350232559
    memory_band: 0.005491301204174212
    not_exercised:
    - 2 data-parallel replicas (it had 1)
  noise: 0.05505665791402971
  startup_s: 4.510475800000108
warnings:
- This config has run only as a proxy on fewer GPUs, and is unchecked.
stack:
  device: cpu
  transformer_engine: false
  gradient_accumulation_fusion: false
  deep_ep: true
  attention: fused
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
