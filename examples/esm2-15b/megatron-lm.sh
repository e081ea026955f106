# Megatron-LM settings from autotune.
#
# Job: esm2-15b on 8 x h100-80gb, sequence 1024, global batch 2048.
# Config: tp2 pp4 mbs8 sp tp-overlap precision-aware
# Predicted, not measured: 5,704 tokens/s/GPU, peak memory 66.7 GiB.
#
# Run this file with your data and schedule. It launches pretrain_esm2.py, which must be beside it.
#   bash megatron-lm.sh --data-path proteins.fasta --train-iters 100000 --lr 1e-4 \
#     --lr-warmup-iters 2000 --eval-interval 1000 --save ckpt --load ckpt --save-interval 1000
# Sourcing it only sets the two arrays, for a launcher of your own.
# Pass --token-dropout there too, as the last lines do.

export CUDA_DEVICE_MAX_CONNECTIONS=1
TORCHRUN_ARGS=(--nnodes 1 --nproc-per-node 8)
MEGATRON_ARGS=(
  # Model
  --num-layers 48
  --hidden-size 5120
  --ffn-hidden-size 20480
  --num-attention-heads 40
  --normalization LayerNorm
  --position-embedding-type rope
  --vocab-size 33
  --max-position-embeddings 1024
  --hidden-dropout 0.0
  --kv-channels 128
  --attention-dropout 0.0
  --bert-no-binary-head
  # Job
  --seq-length 1024
  --global-batch-size 2048
  --bf16
  # Tuned
  --tensor-model-parallel-size 2
  --pipeline-model-parallel-size 4
  --context-parallel-size 1
  --micro-batch-size 8
  --sequence-parallel
  --tp-comm-overlap
  --use-distributed-optimizer
  --accumulate-allreduce-grads-in-fp32
  --use-precision-aware-optimizer
)

# What no flag says, for `autotune --from`:
# autotune: {"name": "esm2-15b", "family": "esm2", "num_tokentypes": 0, "max_position_embeddings": null, "gpu_type": "h100-80gb", "token_dropout": true}

if [[ ${BASH_SOURCE[0]:-} == "$0" ]]; then
  torchrun "${TORCHRUN_ARGS[@]}" "$(dirname "$0")/pretrain_esm2.py" "${MEGATRON_ARGS[@]}" --token-dropout "$@"
fi
