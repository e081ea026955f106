format: 1
description: Every knob, except that gradients keep their full precision.
knobs:
  tensor_model_parallel_size: auto
  pipeline_model_parallel_size: auto
  virtual_pipeline_model_parallel_size: auto
  context_parallel_size: auto
  micro_batch_size: auto
  sequence_parallel: auto
  tp_comm_overlap: auto
  recompute_granularity: auto
  recompute_modules: auto
  recompute_method: auto
  recompute_num_layers: auto
  cpu_offloading_num_layers: auto
  use_distributed_optimizer: auto
  grad_reduce_in_fp32: true
  overlap_grad_reduce: auto
  overlap_param_gather: auto
  bucket_size: auto
  average_in_collective: auto
  muon_ns_batch_size: auto
