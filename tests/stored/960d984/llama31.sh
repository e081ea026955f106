torchrun --nproc-per-node 8 pretrain_gpt.py \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear \
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 \
    --position-embedding-type rope --rotary-base 500000 --use-rope-scaling --rope-scaling-factor 8 \
    --seq-length 8192 --max-position-embeddings 131072 --tokenizer-type NullTokenizer --vocab-size 128255 \
    --micro-batch-size 1 --global-batch-size 128 --bf16 --lr 3e-4 --train-iters 100000 \
    --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer \
    --load checkpoints --save checkpoints --save-interval 1000 --ckpt-format torch_dist
