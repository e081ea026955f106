"""Tunes from Python, then builds Megatron-Core's configs for a training loop of your own.

It only predicts, so it runs anywhere. Leave out `backend` to measure on the GPUs at hand.
"""

import os

import autotune

best = autotune.tune("esm2-650m", gpus=8, memory_budget="40GiB", backend="predict", out="esm2-650m-study")
result = best.result
print(f"{best.config}: {result.tokens_per_s_per_gpu:,.0f} tokens/s/GPU ({result.evidence})")

# Later, on each rank of the training job:
best = autotune.load_best("esm2-650m-study/best.yaml")
os.environ.update(best.env)  # before CUDA starts
transformer, ddp, optimizer = autotune.megatron_configs(best)
print(f"TransformerConfig: {transformer.num_layers} layers, recompute {transformer.recompute_granularity}")
print(f"DistributedDataParallelConfig: grad_reduce_in_fp32={ddp.grad_reduce_in_fp32}")
print(f"OptimizerConfig: use_distributed_optimizer={optimizer.use_distributed_optimizer}")
