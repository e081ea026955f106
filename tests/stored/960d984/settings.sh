LAYERS=4
HIDDEN=64
export CUDA_DEVICE_MAX_CONNECTIONS=1
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
export DATA_TOKEN=made-up-in-a-sourced-file
