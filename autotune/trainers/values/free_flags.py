"""Megatron-LM's flags that change neither memory nor speed, by the families that their names fall into."""

import re

_FAMILIES = (
    # Data and its tokenizer
    r"((train|valid|test|mock)-)?data(-[\w-]+)?|dataloader-[\w-]+|split|num-workers|num-dataset-[\w-]+",
    r"tokenizer-[\w-]+|tiktoken-[\w-]+|(vocab|merge)-file|trust-remote-code|no-mmap-bin-files|mmap-warmup",
    r"eod-mask-loss|reset-position-ids|mask-prob|short-seq-prob",
    # The schedule and the optimizer's numbers
    r"(min-|decoupled-)?lr(-[\w-]+)?|train-(iters|samples|tokens)|exit-[\w-]+|adam-(beta\d|eps)|clip-grad",
    r"((start|end)-)?weight-decay[\w-]*|[\w-]*init-method[\w-]*|seed|[\w-]*loss-scale[\w-]*|hysteresis",
    r"[\w-]+-opt-param-scheduler|(use-)?rope-scaling[\w-]*|rotary-scaling-factor|moe-router-[\w-]+",
    # Checkpoints, evaluation and logs
    r"(no-)?(save|load)(-[\w-]+)?|[\w-]*ckpt[\w-]*|pretrained-checkpoint|finetune|async-save|eval-[\w-]+",
    r"(no-)?log(ging)?-[\w-]+|timing-log-[\w-]+|tensorboard-[\w-]+|wandb-[\w-]+|(no-)?one-logger[\w-]*",
    r"profile(-[\w-]+)?|(no-)?manual-gc[\w-]*|distributed-(backend|timeout-minutes)|use-mcore-models",
    r"init-model-with-meta-device|reuse-grad-buf-for-mxfp8-param-ag|no-check-for-nan-in-loss-and-grad",
)
_FREE = re.compile(f"--({'|'.join(_FAMILIES)})")


def is_free(name: str) -> bool:
    return bool(_FREE.fullmatch(name)) and not name.startswith("--data-parallel-sharding")
