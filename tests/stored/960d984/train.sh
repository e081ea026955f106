#!/bin/bash
set -euo pipefail
cd "$(dirname "$0")"
source settings.sh
RANKS=${RANKS:-2}

ARGS=(
    --num-layers $LAYERS --hidden-size $HIDDEN --num-attention-heads 4
    --seq-length 64 --max-position-embeddings 64 --bf16
    --tokenizer-type NullTokenizer --vocab-size 255 --num-workers 0
    --global-batch-size $((4 * RANKS)) --train-iters 4 --lr 1e-4 --lr-warmup-iters 2
    --transformer-impl local --no-gradient-accumulation-fusion
    --no-persist-layer-norm --no-masked-softmax-fusion
    --save checkpoints --load checkpoints --save-interval 2 --eval-interval 100 --eval-iters 1
    --micro-batch-size 1
    --recompute-granularity full
    --recompute-method uniform
    --recompute-num-layers 1
)
torchrun --nproc-per-node "$RANKS" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
    "${SCRIPT:-pretrain_tiny.py}" "${ARGS[@]}" "$@" 2>&1 | tee train.log
touch finished
