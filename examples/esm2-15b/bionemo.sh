# BioNeMo settings from autotune.
#
# Job: esm2-15b on 8 x h100-80gb, sequence 1024, global batch 2048.
# Config: pp4 mbs2 grad-overlap param-overlap average-in-collective
# Predicted, not measured: 5,301 tokens/s/GPU, peak memory 63.8 GiB.
#
# For BioNeMo Framework v2.7.1, the last release with train_esm2. Source this file in Bash, then add your
# own data and schedule:
#   train_esm2 "${TRAIN_ESM2_ARGS[@]}" ...

TRAIN_ESM2_ARGS=(
  # Job
  --num-nodes 1
  --num-gpus 8
  --precision bf16-mixed
  --num-layers 48
  --hidden-size 5120
  --num-attention-heads 40
  --ffn-hidden-size 20480
  --min-seq-length 1024
  --max-seq-length 1024
  # Tuned
  --tensor-model-parallel-size 1
  --pipeline-model-parallel-size 4
  --micro-batch-size 2
  --grad-reduce-in-fp32
  # Keeps the global batch at 2048
  --accumulate-grad-batches 512
)
