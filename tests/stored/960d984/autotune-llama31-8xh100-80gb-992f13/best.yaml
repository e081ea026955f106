# PREDICTED, not measured: no trial ran. Run the study on the GPUs before you train on this.
# Expect 8,734 to 10,424 tokens/s/GPU, and 58.4 GiB to 62.0 GiB: each band holds about 80% of published
# runs.
# `tp2 mbs1 sp mask bf16-grads` is 0.5% faster, which is too little to pay for its lower precision.
# Predicted memory can be 5% too low, so the winner stays that far under the budget.
# Not tried: repeats at the real global batch, loss and gradient norm, evaluation, checkpoint save,
# checkpoint load, your data loader, a long run.
# Keep what you have: nothing is predicted to be noticeably faster than your baseline.
# Baseline: tp2 mbs1 sp mask (9,694 tokens/s/GPU, 60.2 GiB, predicted)
format: 1
digest: 703a9f97cd3b
job:
  model:
    name: llama31
    family: llama
    num_layers: 32
    hidden_size: 4096
    num_attention_heads: 32
    vocab_size: 128255
    ffn_hidden_size: 14336
    num_query_groups: 8
    kv_channels: 128
    gated_linear_unit: true
    normalization: RMSNorm
    layernorm_epsilon: 1.0e-05
    position_embedding_type: rope
    max_position_embeddings: 131072
    rotary_base: 500000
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
  gpus: 8
  gpu_type: h100-80gb
  gpus_per_node: 8
  seq_length: 8192
  global_batch_size: 128
  optimizer: adam
  precision: bf16
  fp8_recipe: tensorwise
  gpu:
    name: h100-80gb
    memory_gib: 79.11
    bf16_tflops: 989.0
    fp8_tflops: null
    fp4_tflops: null
    memory_bandwidth: 3350.0
    intra_node_bandwidth: 450.0
    inter_node_bandwidth: 50.0
    host_bandwidth: 64.0
    gpus_per_host_link: 2
    matmul_efficiency: 0.695
    attention_efficiency: 0.6
    quantized_efficiency: 0.62
    host_speed: 1.0
    extra_memory_gib: 0.0
    compute_capability: 9.0
    multiprocessors: 132
    gpus_per_node: 8
    nvlink_domain: null
    multicast: null
    source: NVIDIA H100 SXM and DGX H100 specifications
config:
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  micro_batch_size: 1
  virtual_pipeline_model_parallel_size: null
  sequence_parallel: true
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
  create_attention_mask_in_dataloader: true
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
env:
  CUDA_DEVICE_MAX_CONNECTIONS: '1'
result:
  evidence: predicted
  backend: predict
  tokens_per_s_per_gpu: 9694.426439908046
  step_time_s: 13.520346026911858
  peak_memory_gib: 60.22606288909912
  peak_allocated_gib: 54.582340240478516
  host_memory_gib: 32.0
  memory_budget_gib: 71.199
  time_s:
    matrix products: 9.306593167759711
    attention: 1.8997591258881292
    memory-bound kernels: 1.1967825041654379
    tensor-parallel traffic: 0.9234293135272478
    waiting for kernel launches: 0.0028117295908804962
    gradient accumulation: 0.08636902349361626
    gradient reduction: 0.05283083024363631
    weight gather: 0.020684096123076923
    optimizer: 0.031086236120122283
  stage_allocated_gib:
  - 54.582340240478516
warnings: []
stack:
  device: cuda
  transformer_engine: true
  gradient_accumulation_fusion: true
  deep_ep: true
  attention: fused
  apex: false
  cross_entropy_fusion: null
  attention_mask: true
  deterministic: false
  fp8: false
  cp_comm_type: p2p
  wgrad_deferral_limit: 0
  num_distributed_optimizer_instances: 1
  microbatch_group_size_per_vp_stage: null
  end_stage_layers: null
user_arguments:
- --num-layers
- '32'
- --hidden-size
- '4096'
- --ffn-hidden-size
- '14336'
- --num-attention-heads
- '32'
- --group-query-attention
- --num-query-groups
- '8'
- --swiglu
- --normalization
- RMSNorm
- --disable-bias-linear
- --untie-embeddings-and-output-weights
- --hidden-dropout
- '0'
- --attention-dropout
- '0'
- --position-embedding-type
- rope
- --rotary-base
- '500000'
- --use-rope-scaling
- --rope-scaling-factor
- '8'
- --seq-length
- '8192'
- --max-position-embeddings
- '131072'
- --tokenizer-type
- NullTokenizer
- --vocab-size
- '128255'
- --micro-batch-size
- '1'
- --global-batch-size
- '128'
- --bf16
- --lr
- '3e-4'
- --train-iters
- '100000'
- --tensor-model-parallel-size
- '2'
- --sequence-parallel
- --use-distributed-optimizer
- --load
- checkpoints
- --save
- checkpoints
- --save-interval
- '1000'
- --ckpt-format
- torch_dist
