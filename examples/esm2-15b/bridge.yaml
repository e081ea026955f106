# Megatron-Bridge settings from autotune.
#
# Job: esm2-15b on 8 x h100-80gb, sequence 1024, global batch 2048.
# Config: tp2 pp4 mbs8 sp tp-overlap precision-aware
# Predicted, not measured: 5,704 tokens/s/GPU, peak memory 66.7 GiB.
# Warning: Bridge has no ESM-2 recipe. Build one on its BERT provider, with rotary positions.
#
# Merge it into the recipe for this model, and launch on 8 GPUs:
#   from megatron.bridge.training.mixed_precision import get_mixed_precision_config
#   from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
#   config.mixed_precision = get_mixed_precision_config(config.mixed_precision or "bf16_mixed")
#   config = process_config_with_overrides(config, config_filepath="bridge.yaml")
# Besides the knobs, it sets the sequence length, global batch and precision (bf16).
# The third line turns a preset's name into an object, so that the merge keeps the preset's fields.
# The recipe's tp_comm_overlap_cfg stays. It was tuned at the recipe's own tensor size and micro batch.
# `env_vars` never replaces a variable that your job script has already set.

mixed_precision:
  _target_: megatron.bridge.training.mixed_precision.MixedPrecisionConfig
  bf16: true
  fp16: false
  fp8: null
  fp4: null
  params_dtype:
    _target_: torch.bfloat16
    _call_: false
  pipeline_dtype:
    _target_: torch.bfloat16
    _call_: false
  fp8_param_gather: false
  fp4_param_gather: false
  fp8_param: false
  fp4_param: false
  reuse_grad_buf_for_mxfp8_param_ag: false
  grad_reduce_in_fp32: true
comm_overlap:
  _target_: megatron.bridge.training.comm_overlap.CommOverlapConfig
  tp_comm_overlap: true
  overlap_grad_reduce: false
  overlap_param_gather: false
  bucket_size: 40000000
train:
  global_batch_size: 2048
  micro_batch_size: 8
dataset:
  seq_length: 1024
model:
  seq_length: 1024
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 4
  context_parallel_size: 1
  virtual_pipeline_model_parallel_size: null
  sequence_parallel: true
  tp_comm_overlap: true
  recompute_granularity: null
  recompute_modules: null
  recompute_method: null
  recompute_num_layers: null
  cpu_offloading_num_layers: 0
  cpu_offloading: false
  cpu_offloading_activations: true
  cpu_offloading_weights: false
  fine_grained_activation_offloading: false
  offload_modules: []
  pipeline_model_parallel_layout: null
  account_for_embedding_in_pipeline_split: false
  account_for_loss_in_pipeline_split: false
  num_layers_in_first_pipeline_stage: null
  num_layers_in_last_pipeline_stage: null
  cuda_graph_impl: none
  cuda_graph_modules: []
  cuda_graph_scope: null
  cross_entropy_loss_fusion: false
  cross_entropy_fusion_impl: native
  gradient_accumulation_fusion: true
ddp:
  use_distributed_optimizer: true
  grad_reduce_in_fp32: true
  overlap_grad_reduce: false
  overlap_param_gather: false
  bucket_size: null
  average_in_collective: false
  use_megatron_fsdp: false
optimizer:
  use_distributed_optimizer: true
  overlap_param_gather: false
  use_precision_aware_optimizer: true
  optimizer_cpu_offload: false
  optimizer_offload_fraction: 1.0
  overlap_cpu_optimizer_d2h_h2d: false
  main_grads_dtype:
    _target_: torch.float32
    _call_: false
dist:
  use_megatron_fsdp: false
env_vars:
  CUDA_DEVICE_MAX_CONNECTIONS: '1'
