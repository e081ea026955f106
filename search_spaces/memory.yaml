format: 1
description: Recompute, offload, overlap, gradient precision and averaging, on the baseline's layout.
knobs:
  tensor_model_parallel_size: baseline
  pipeline_model_parallel_size: baseline
  virtual_pipeline_model_parallel_size: baseline
  context_parallel_size: baseline
  micro_batch_size: baseline
  sequence_parallel: baseline
  tp_comm_overlap: baseline
  use_distributed_optimizer: baseline
  bucket_size: baseline
  muon_ns_batch_size: baseline
  recompute_granularity: auto
  recompute_modules: auto
  recompute_method: auto
  recompute_num_layers: auto
  cpu_offloading_num_layers: auto
  grad_reduce_in_fp32: auto
  overlap_grad_reduce: auto
  overlap_param_gather: auto
  average_in_collective: auto
