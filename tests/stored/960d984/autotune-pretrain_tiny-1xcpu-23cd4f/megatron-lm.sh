# Megatron-LM settings from autotune.
#
# Job: pretrain_tiny on 1 x cpu, sequence 64, global batch 4.
# Config: mbs2 recompute:uniform:1 mask no-dist-opt bf16-grads impl:local accumulation-fusion:false
# softmax-fusion:false
# Measured on cpu (CPU ranks, not GPUs): 3,435 tokens/s/GPU, peak memory 4.5 MiB.
# Warning: This config has not been checked for: loss and gradient norm, evaluation, checkpoint save,
# checkpoint load.
# Warning: This config was tuned on CPU ranks, which says nothing about its speed on GPUs.
# Warning: Gradients are accumulated and reduced in bf16, a lower precision than fp32.
#
# Source this file in Bash. Most of Megatron's switches cannot be turned off by a later flag, so use these
# in place of your old ones, not after them.
#   torchrun "${TORCHRUN_ARGS[@]}" pretrain_tiny.py "${MEGATRON_ARGS[@]}"

export CUDA_DEVICE_MAX_CONNECTIONS=1
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
TORCHRUN_ARGS=(--nnodes 1 --nproc-per-node 1)
MEGATRON_ARGS=(
  # Yours, unchanged
  --num-layers 4
  --hidden-size 64
  --num-attention-heads 4
  --seq-length 64
  --max-position-embeddings 64
  --bf16
  --tokenizer-type NullTokenizer
  --vocab-size 255
  --num-workers 0
  --global-batch-size 4
  --train-iters 4
  --lr 1e-4
  --lr-warmup-iters 2
  --transformer-impl local
  --no-gradient-accumulation-fusion
  --no-persist-layer-norm
  --no-masked-softmax-fusion
  --save checkpoints
  --load checkpoints
  --save-interval 2
  --eval-interval 100
  --eval-iters 1
  # Tuned
  --micro-batch-size 2
  --recompute-granularity full
  --recompute-method uniform
  --recompute-num-layers 1
  --grad-reduce-in-bf16
)

# What no flag says, for `autotune --from`:
# autotune: {"name": "pretrain_tiny", "family": "gpt", "num_tokentypes": 0, "max_position_embeddings": 64, "gpu_type": "cpu"}
