# Megatron-LM settings from autotune.
#
# Job: llama3-8b on 8 x h100-80gb, sequence 8192, global batch 512.
# Config: tp2 mbs1 sp tp-overlap grad-overlap param-overlap average
# Predicted, not measured: 10,149 tokens/s/GPU, peak memory 60.9 GiB.
#
# Source this file in Bash and add your own data, tokenizer and schedule. Most of Megatron's switches cannot
# be turned off by a later flag, so use these in place of your old ones, not after them.
#   torchrun "${TORCHRUN_ARGS[@]}" pretrain_gpt.py "${MEGATRON_ARGS[@]}" ...

export CUDA_DEVICE_MAX_CONNECTIONS=1
TORCHRUN_ARGS=(--nnodes 1 --nproc-per-node 8)
MEGATRON_ARGS=(
  # Model
  --num-layers 32
  --hidden-size 4096
  --ffn-hidden-size 14336
  --num-attention-heads 32
  --kv-channels 128
  --vocab-size 128256
  --rotary-base 500000
  --hidden-dropout 0.0
  --attention-dropout 0.0
  --group-query-attention
  --num-query-groups 8
  --normalization RMSNorm
  --position-embedding-type rope
  --max-position-embeddings 8192
  --swiglu
  --disable-bias-linear
  --untie-embeddings-and-output-weights
  # Job
  --seq-length 8192
  --global-batch-size 512
  --bf16
  --no-create-attention-mask-in-dataloader
  # Tuned
  --tensor-model-parallel-size 2
  --pipeline-model-parallel-size 1
  --context-parallel-size 1
  --micro-batch-size 1
  --sequence-parallel
  --tp-comm-overlap
  --use-distributed-optimizer
  --accumulate-allreduce-grads-in-fp32
  --overlap-grad-reduce
  --overlap-param-gather
  --ddp-average-in-collective
)

# What no flag says, for `autotune --from`:
# autotune: {"name": "llama3-8b", "family": "llama", "num_tokentypes": 0, "max_position_embeddings": null, "gpu_type": "h100-80gb"}
