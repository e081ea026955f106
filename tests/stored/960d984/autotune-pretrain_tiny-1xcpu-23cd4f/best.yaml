# These speeds were measured on CPU ranks and say nothing about GPUs.
# Speeds here are noisy: only a gap above 8% is sure. Is the machine shared?
# The winner lowers precision. Gradients are accumulated and reduced in bf16, a lower precision than fp32. A
# short study cannot show the effect on a long run.
# Not tried: repeats at the real global batch, loss and gradient norm, evaluation, checkpoint save,
# checkpoint load, a long run.
# 118.1% faster than your baseline, from one short trial of each.
# Baseline: mbs1 recompute:uniform:1 mask no-dist-opt impl:local accumulation-fusion:false
# softmax-fusion:false (1,575 tokens/s/GPU, 4.3 MiB, measured)
# Safer: mbs1 recompute:uniform:1 mask no-dist-opt impl:local accumulation-fusion:false softmax-fusion:false
# (1,575 tokens/s/GPU, 4.3 MiB, measured)
# At full precision: mbs1 recompute:uniform:1 mask no-dist-opt impl:local accumulation-fusion:false
# softmax-fusion:false (1,575 tokens/s/GPU, 4.3 MiB, measured)
format: 1
digest: ae9f915ece0e
job:
  model:
    name: pretrain_tiny
    family: gpt
    num_layers: 4
    hidden_size: 64
    num_attention_heads: 4
    vocab_size: 255
    ffn_hidden_size: 256
    num_query_groups: 4
    kv_channels: 16
    gated_linear_unit: false
    normalization: LayerNorm
    layernorm_epsilon: 1.0e-05
    position_embedding_type: learned_absolute
    max_position_embeddings: 64
    rotary_base: 10000
    share_embeddings_and_output_weights: true
    add_bias_linear: true
    add_qkv_bias: false
    qk_layernorm: false
    num_tokentypes: 0
    hidden_dropout: 0.1
    attention_dropout: 0.1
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
  gpus: 1
  gpu_type: cpu
  gpus_per_node: 1
  seq_length: 64
  global_batch_size: 4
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
  recompute_granularity: full
  recompute_modules: null
  recompute_method: uniform
  recompute_num_layers: 1
  cpu_offloading_num_layers: 0
  fine_grained_activation_offloading: false
  offload_modules: null
  create_attention_mask_in_dataloader: true
  use_distributed_optimizer: false
  grad_reduce_in_fp32: false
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
  transformer_impl: local
  attention_backend: auto
  deterministic_mode: false
  cross_entropy_loss_fusion: false
  cross_entropy_fusion_impl: native
  gradient_accumulation_fusion: false
  apply_rope_fusion: null
  bias_dropout_fusion: null
  masked_softmax_fusion: false
  attention_softmax_in_fp32: false
  apply_query_key_layer_scaling: false
  calculate_per_token_loss: false
env:
  CUDA_DEVICE_MAX_CONNECTIONS: '1'
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
result:
  evidence: measured
  backend: cpu
  device: cpu
  tokens_per_s_per_gpu: 3435.488938918961
  step_time_s: 0.07451632200002223
  peak_memory_gib: 0.004375887103378773
  peak_allocated_gib: 0.004375887103378773
  host_memory_gib: 0.7017898559570312
  memory_budget_gib: 7.2
  stage_allocated_gib:
  - 0.004375887103378773
  noise: 0.029466966008118753
  startup_s: 1.674890696000034
  updates_applied: 11
  losses:
  - 5.196688175201416
  - 5.144646167755127
  - 5.06663703918457
  - 5.0472517013549805
  - 4.924157619476318
  - 4.9331464767456055
  - 4.900788307189941
  - 4.904723167419434
  - 4.835528373718262
  - 4.770551681518555
  - 4.754964828491211
  grad_norms:
  - 3.2952144145965576
  - 2.465649366378784
  - 2.25706148147583
  - 2.3214800357818604
  - 2.1208672523498535
  - 1.9793506860733032
  - 1.623400092124939
  - 2.2245032787323
  - 1.9872714281082153
  - 1.8663352727890015
  - 2.0028581619262695
  rank_peak_memory_gib:
  - 0.004375887103378773
  profile_s:
    optimizer: 0.004762086914062492
    compute: 0.06042259960937493
    communication: 0.0013339707031249997
    copies: 0.0006737294921875006
    idle: 0.048901375976562585
  profiled_micro_batches: 2
warnings:
- 'This config has not been checked for: loss and gradient norm, evaluation, checkpoint save, checkpoint load.'
stack:
  device: cpu
  transformer_engine: false
  gradient_accumulation_fusion: false
  deep_ep: true
  attention: unfused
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
- '4'
- --hidden-size
- '64'
- --num-attention-heads
- '4'
- --seq-length
- '64'
- --max-position-embeddings
- '64'
- --bf16
- --tokenizer-type
- NullTokenizer
- --vocab-size
- '255'
- --num-workers
- '0'
- --global-batch-size
- '4'
- --train-iters
- '4'
- --lr
- '1e-4'
- --lr-warmup-iters
- '2'
- --transformer-impl
- local
- --no-gradient-accumulation-fusion
- --no-persist-layer-norm
- --no-masked-softmax-fusion
- --save
- checkpoints
- --load
- checkpoints
- --save-interval
- '2'
- --eval-interval
- '100'
- --eval-iters
- '1'
- --micro-batch-size
- '1'
- --recompute-granularity
- full
- --recompute-method
- uniform
- --recompute-num-layers
- '1'
script:
  command:
  - env
  - RANKS=1
  - bash
  - train.sh
  cwd: /home/user/project
  trainer: megatron-lm
  path: /home/user/project/pretrain_tiny.py
  digest: 902d29fc
  unmodelled: []
