# NeMo 1 settings from autotune.
#
# Job: esm2-15b on 8 x h100-80gb, sequence 1024, global batch 2048.
# Config: tp2 pp4 mbs8 sp tp-overlap recompute:block:1
# Predicted, not measured: 5,555 tokens/s/GPU, peak memory 67.8 GiB.
# Warning: NeMo 1 has no ESM-2, and its BERT model fails under mcore_distributed_optim. Your model class
# must set up Megatron's DDP as MegatronGPTModel does.
#
# Merge it over the config for this model, first thing in the training script's main():
#   OmegaConf.set_struct(cfg, False)
#   cfg = OmegaConf.merge(cfg, OmegaConf.load("nemo1.yaml"))
# Before launching:
#   export CUDA_DEVICE_MAX_CONNECTIONS=1

trainer:
  num_nodes: 1
  devices: 8
  precision: bf16
model:
  global_batch_size: 2048
  encoder_seq_length: 1024
  data:
    seq_length: 1024
  mcore_gpt: true
  megatron_amp_O2: true
  gradient_accumulation_fusion: true
  overlap_p2p_comm: false
  batch_p2p_comm: true
  account_for_embedding_in_pipeline_split: false
  account_for_loss_in_pipeline_split: false
  optim:
    name: mcore_distributed_optim
    grad_sync_dtype: fp32
    overlap_grad_sync: false
    overlap_param_sync: false
    ddp_bucket_size: null
    average_in_collective: false
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 4
  context_parallel_size: 1
  micro_batch_size: 8
  virtual_pipeline_model_parallel_size: null
  sequence_parallel: true
  tp_comm_overlap: true
  ub_tp_comm_overlap: true
  activations_checkpoint_granularity: full
  recompute_modules: null
  activations_checkpoint_method: block
  activations_checkpoint_num_layers: 1
  cpu_offloading_num_layers: 0
  cpu_offloading: false
  cpu_offloading_activations: true
  cpu_offloading_weights: false
  cross_entropy_loss_fusion: false
  cross_entropy_fusion_impl: native
