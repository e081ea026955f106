"""A Megatron-Bridge fine-tuning script. Its arguments: lora|sft, none|offline|in_batch, and any overrides."""

import sys

from megatron.bridge import AutoBridge
from megatron.bridge.data.builders import GPTSFTDatasetConfig
from megatron.bridge.data.packing import PackedSequenceSpecs
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as bridge
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

method, packing, *overrides = sys.argv[1:]
model = AutoBridge.from_hf_pretrained("model").get_model_config()
model.seq_length = 128
model.recompute_granularity, model.recompute_method, model.recompute_num_layers = "full", "uniform", 1
LOADER = {"do_validation": False, "do_test": False, "num_workers": 0}
LOADER |= {
    "none": {},
    "in_batch": {"enable_in_batch_packing": True, "dataloader_type": "single"},
    "offline": {
        "enable_offline_packing": True,
        "offline_packing_specs": PackedSequenceSpecs(packed_sequence_size=128, num_tokenizer_workers=1),
    },
}[packing]

config = bridge.ConfigContainer(
    model=model,
    peft=LoRA(dim=8, target_modules=["linear_qkv", "linear_fc2"]) if method == "lora" else None,
    mixed_precision="bf16_mixed",
    train=bridge.TrainingConfig(
        train_iters=2, global_batch_size=4, micro_batch_size=2 if packing == "in_batch" else 1
    ),
    validation=bridge.ValidationConfig(eval_iters=0, eval_interval=100),
    optimizer=bridge.OptimizerConfig(lr=1e-3, min_lr=0, use_distributed_optimizer=True),
    scheduler=bridge.SchedulerConfig(start_weight_decay=0, end_weight_decay=0),
    dataset=GPTSFTDatasetConfig(dataset_root="data", seq_length=128, **LOADER),
    tokenizer=bridge.TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model="model"),
    logger=bridge.LoggerConfig(log_interval=1),
    checkpoint=bridge.CheckpointConfig(pretrained_checkpoint="model"),
)
if overrides:
    config = process_config_with_overrides(config, config_filepath=overrides[0])
finetune(config, forward_step)
