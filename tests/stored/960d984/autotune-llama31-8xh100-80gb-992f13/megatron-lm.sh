# Megatron-LM settings from autotune.
#
# Job: llama31 on 8 x h100-80gb, sequence 8192, global batch 128.
# Config: tp2 mbs1 sp mask
# Predicted, not measured: 9,694 tokens/s/GPU, peak memory 60.2 GiB.
#
# Source this file in Bash. Most of Megatron's switches cannot be turned off by a later flag, so use these
# in place of your old ones, not after them.
#   torchrun "${TORCHRUN_ARGS[@]}" pretrain_gpt.py "${MEGATRON_ARGS[@]}"

export CUDA_DEVICE_MAX_CONNECTIONS=1
TORCHRUN_ARGS=(--nnodes 1 --nproc-per-node 8)
MEGATRON_ARGS=(
  # Yours, unchanged
  --num-layers 32
  --hidden-size 4096
  --ffn-hidden-size 14336
  --num-attention-heads 32
  --group-query-attention
  --num-query-groups 8
  --swiglu
  --normalization RMSNorm
  --disable-bias-linear
  --untie-embeddings-and-output-weights
  --hidden-dropout 0
  --attention-dropout 0
  --position-embedding-type rope
  --rotary-base 500000
  --use-rope-scaling
  --rope-scaling-factor 8
  --seq-length 8192
  --max-position-embeddings 131072
  --tokenizer-type NullTokenizer
  --vocab-size 128255
  --global-batch-size 128
  --bf16
  --lr 3e-4
  --train-iters 100000
  --load checkpoints
  --save checkpoints
  --save-interval 1000
  --ckpt-format torch_dist
  # Tuned
  --tensor-model-parallel-size 2
  --micro-batch-size 1
  --sequence-parallel
  --use-distributed-optimizer
)

# What no flag says, for `autotune --from`:
# autotune: {"name": "llama31", "family": "llama", "num_tokentypes": 0, "max_position_embeddings": 131072, "gpu_type": "h100-80gb"}
