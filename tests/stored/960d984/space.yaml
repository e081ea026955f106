format: 1
knobs:
  micro_batch_size: [1, 2]
  grad_reduce_in_fp32: auto
others: baseline
