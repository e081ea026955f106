# NeMo 2 settings from autotune.
#
# Job: esm2-15b on 8 x h100-80gb, sequence 1024, global batch 2048.
# Config: tp2 pp4 mbs8 sp tp-overlap precision-aware
# Predicted, not measured: 5,704 tokens/s/GPU, peak memory 66.7 GiB.
# Warning: NeMo 2 has no ESM-2 recipe. These settings fit one that you build on its MegatronStrategy.
#
# Apply it to the bf16 recipe for this model, and give ENV to the executor:
#   from nemo2_overrides import ENV, apply
#   executor.env_vars.update(ENV)
#   run.run(apply(recipe), executor=executor)

import nemo_run as run
from megatron.core.distributed import DistributedDataParallelConfig
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

ENV = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def apply(recipe):
    """Changes the recipe in place, and returns it."""
    if not isinstance(recipe.trainer.strategy.ddp, run.Config):
        recipe.trainer.strategy.ddp = run.Config(DistributedDataParallelConfig, check_for_nan_in_grad=True)
    recipe.trainer.num_nodes = 1
    recipe.trainer.devices = 8
    recipe.data.global_batch_size = 2048
    recipe.data.seq_length = 1024
    recipe.model.config.seq_length = 1024
    recipe.model.config.gradient_accumulation_fusion = True
    recipe.trainer.strategy.tensor_model_parallel_size = 2
    recipe.trainer.strategy.pipeline_model_parallel_size = 4
    recipe.trainer.strategy.context_parallel_size = 1
    recipe.data.micro_batch_size = 8
    recipe.trainer.strategy.virtual_pipeline_model_parallel_size = None
    recipe.trainer.strategy.sequence_parallel = True
    recipe.model.config.tp_comm_overlap = True
    recipe.model.config.recompute_granularity = None
    recipe.model.config.recompute_modules = None
    recipe.model.config.recompute_method = None
    recipe.model.config.recompute_num_layers = None
    recipe.model.config.cpu_offloading_num_layers = 0
    recipe.model.config.cpu_offloading = False
    recipe.model.config.cpu_offloading_activations = True
    recipe.model.config.cpu_offloading_weights = False
    recipe.trainer.strategy.ddp.use_distributed_optimizer = True
    recipe.optim.config.use_distributed_optimizer = True
    recipe.trainer.strategy.ddp.grad_reduce_in_fp32 = True
    recipe.trainer.plugins.grad_reduce_in_fp32 = True
    recipe.trainer.strategy.ddp.overlap_grad_reduce = False
    recipe.trainer.strategy.ddp.overlap_param_gather = False
    recipe.optim.config.overlap_param_gather = False
    recipe.trainer.strategy.ddp.bucket_size = None
    recipe.trainer.strategy.ddp.average_in_collective = False
    recipe.optim.config.use_precision_aware_optimizer = True
    recipe.optim.config.optimizer_cpu_offload = False
    recipe.optim.config.optimizer_offload_fraction = 1.0
    recipe.optim.config.overlap_cpu_optimizer_d2h_h2d = False
    recipe.trainer.strategy.pipeline_model_parallel_layout = None
    recipe.trainer.strategy.account_for_embedding_in_pipeline_split = False
    recipe.trainer.strategy.account_for_loss_in_pipeline_split = False
    recipe.trainer.strategy.num_layers_in_first_pipeline_stage = None
    recipe.trainer.strategy.num_layers_in_last_pipeline_stage = None
    recipe.model.config.cross_entropy_loss_fusion = False
    recipe.model.config.cross_entropy_fusion_impl = "native"

    # This callback overwrites the overlap settings above, so it replaces the recipe's own.
    comm_overlap = run.Config(MegatronCommOverlapCallback)
    comm_overlap.tp_comm_overlap = True
    comm_overlap.overlap_grad_reduce = False
    comm_overlap.overlap_param_gather = False
    comm_overlap.bucket_size = 40000000
    callbacks = recipe.trainer.callbacks or []
    others = [c for c in callbacks if getattr(c, "__fn_or_cls__", type(c)) is not MegatronCommOverlapCallback]
    recipe.trainer.callbacks = [*others, comm_overlap]
    return recipe
