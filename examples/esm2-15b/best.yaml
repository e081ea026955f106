# PREDICTED, not measured: no trial ran. Run the study on the GPUs before you train on this.
# Expect 5,233 to 6,200 tokens/s/GPU, and 64.7 GiB to 68.7 GiB. About 80% of published runs fell this close
# to their prediction.
# The winner was not started on Megatron. AUTOTUNE_START_CHECK is 0.
# The winner keeps the safety margin of 5% under the budget, which is wider than the usual error in
# predicted memory. Any faster config inside that margin was passed over.
# These speeds count padding. With proteins of 367 residues (the mean in the release notes of Swiss-Prot
# 41), only 36% of the tokens are real, and --packed is predicted to train 2.8 times as many real tokens a
# second. Give your own lengths with --data FILE.
# Not tried: repeats at the real global batch, loss and gradient norm, evaluation, checkpoint save,
# checkpoint load, your data loader, a long run.
# Predicted to be 8.4% faster than the default baseline.
# Baseline: tp4 mbs8 sp tp-overlap grad-overlap param-overlap average-in-collective (5,262 tokens/s/GPU,
# 64.3 GiB, predicted)
# Safer (more headroom): pp4 mbs2 vpp4 grad-overlap param-overlap bucket:160000000 average-in-collective
# precision-aware (5,444 tokens/s/GPU, 63.3 GiB, predicted)
format: 1
digest: 0b0c145232ca
job:
  model:
    name: esm2-15b
    family: esm2
    num_layers: 48
    hidden_size: 5120
    vocab_size: 33
    make_vocab_size_divisible_by: 128
    num_tokentypes: 0
    share_embeddings_and_output_weights: true
    mtp_num_layers: 0
    mtp_use_repeated_layer: false
    hybrid_layer_pattern: null
    mtp_hybrid_override_pattern: null
    position_embedding_type: rope
    max_position_embeddings: null
    rotary_base: 10000
    rotary_percent: 1.0
    add_bias_linear: true
    hidden_dropout: 0.0
    gated_linear_unit: false
    squared_relu: false
    gate_activation: silu
    glu_linear_offset: 0.0
    activation_func_clamp_value: null
    normalization: LayerNorm
    layernorm_epsilon: 1.0e-05
    norm_placement: before
    norm_weights: true
    num_attention_heads: 40
    num_query_groups: 40
    kv_channels: 128
    add_qkv_bias: false
    qk_layernorm: false
    qk_layernorm_across_heads: false
    attention_dropout: 0.0
    softmax_type: vanilla
    window_size: null
    window_attn_skip_freq: null
    gated_attention: null
    chunked_attention: null
    mla: null
    dsa: null
    gdn: null
    mamba: null
    ffn_hidden_size: 20480
    moe: null
    latent_moe: null
    details:
      token_dropout: true
  gpus: 8
  gpu_type: h100-80gb
  gpus_per_node: 8
  seq_length: 1024
  global_batch_size: 2048
  optimizer: adam
  precision: bf16
  fp8_recipe: tensorwise
  lora: null
  packed: false
  documents: null
  correction: null
  gpu:
    name: h100-80gb
    memory_gib: 79.11
    bf16_tflops: 989.0
    fp8_tflops: null
    fp4_tflops: null
    memory_bandwidth: 3350.0
    intra_node_bandwidth: 450.0
    direct_peers: null
    inter_node_bandwidth: 50.0
    host_bandwidth: 64.0
    gpus_per_host_link: 2
    matmul_efficiency: 0.7
    attention_efficiency: 0.615
    quantized_efficiency: 0.62
    borrowed_from: null
    host_speed: 1.0
    extra_memory_gib: 0.0
    compute_capability: 9.0
    multiprocessors: 132
    gpus_per_node: 8
    nvlink_domain: null
    multicast: null
    vendor: nvidia
    source: NVIDIA H100 SXM and DGX H100 specifications
config:
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 4
  context_parallel_size: 1
  micro_batch_size: 8
  virtual_pipeline_model_parallel_size: null
  sequence_parallel: true
  tp_comm_overlap: true
  use_tp_pp_dp_mapping: false
  hierarchical_context_parallel_sizes: null
  cp_comm_type: p2p
  expert_model_parallel_size: 1
  expert_tensor_parallel_size: null
  moe_grouped_gemm: false
  moe_permute_fusion: false
  moe_router_fusion: false
  use_fused_weighted_squared_relu: false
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
  overlap_grad_reduce: false
  overlap_param_gather: false
  bucket_size: null
  average_in_collective: false
  muon_ns_batch_size: 1
  num_distributed_optimizer_instances: 1
  use_megatron_fsdp: false
  data_parallel_sharding_strategy: optim_grads_params
  fp8_param_gather: false
  fp4_param_gather: false
  use_precision_aware_optimizer: true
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
env:
  CUDA_DEVICE_MAX_CONNECTIONS: '1'
result:
  evidence: predicted
  backend: predict
  tokens_per_s_per_gpu: 5704.425212004367
  step_time_s: 45.954498526572905
  peak_memory_gib: 66.7465463256836
  peak_allocated_gib: 58.968658447265625
  host_memory_gib: 32.0
  memory_budget_gib: 71.199
  time_s:
    matrix products: 36.80023282669457
    attention: 1.9321952344457598
    memory-bound kernels: 3.423960875677183
    tensor-parallel traffic: 1.3945759866597762
    waiting for kernel launches: 0.007037187135981782
    pipeline traffic: 1.0071685752098765
    pipeline bubble: 0.5203745622812241
    waiting for the slowest stage: 0.47962411347604217
    gradient accumulation: 0.3455905571257485
    gradient reduction: 8.466254545454546e-05
    optimizer: 0.04365394532129771
  stage_allocated_gib:
  - 58.968658447265625
  - 51.450836181640625
  - 43.942779541015625
  - 36.95591926574707
warnings: []
start: The winner was not started on Megatron. AUTOTUNE_START_CHECK is 0.
stack:
  device: cuda
  transformer_engine: true
  gradient_accumulation_fusion: true
  deep_ep: true
  hybrid_ep: true
  bf16_moments_kernel: false
  old_megatron: null
  new_moe_defaults: false
