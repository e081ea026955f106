"""The `stack` of `best.yaml`: the software, and a summary of the kernels that the config runs on it."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.kernels import kernels_of
from autotune.knobs.table import ConfigTable


class Stack(Software):
    """Its own fields repeat the config's held knobs, for programs that read them here."""

    attention: Literal["fused", "flash", "unfused", "math"] = "fused"
    apex: bool = False  # local layers, with fused norms, activations and Adam
    cross_entropy_fusion: Literal["native", "te"] | None = None
    attention_mask: bool = False
    deterministic: bool = False
    fp8: bool = False
    cp_comm_type: str = "p2p"
    wgrad_deferral_limit: int = 0
    num_distributed_optimizer_instances: int = 1
    microbatch_group_size_per_vp_stage: int | None = None
    end_stage_layers: tuple[int, int] | None = None

    @classmethod
    def of(cls, job: Job, software: Software, config: Config) -> "Stack":
        kernels, table = kernels_of(config, job, software), ConfigTable.of(job, software, [config])
        own, counted = table.own_end_layers[:, 0], table.counted_ends[:, 0]
        first, last = np.where(own > 0, own, table.even_layers - counted).tolist()
        deferred = (
            config.wgrad_deferral_limit or config.micro_batches(job)
            if config.defer_embedding_wgrad_compute
            else 0
        )
        return cls(
            device=software.device,
            transformer_engine=kernels.transformer_engine,
            gradient_accumulation_fusion=kernels.accumulation_fusion,
            deep_ep=software.deep_ep,
            bf16_moments_kernel=software.bf16_moments_kernel,
            attention=kernels.attention,
            apex=kernels.fused and not kernels.transformer_engine,
            cross_entropy_fusion=kernels.loss_fusion,
            attention_mask=config.create_attention_mask_in_dataloader,
            deterministic=kernels.deterministic,
            fp8=kernels.quantization is not None,
            cp_comm_type=config.cp_comm_type,
            wgrad_deferral_limit=deferred,
            num_distributed_optimizer_instances=config.num_distributed_optimizer_instances,
            microbatch_group_size_per_vp_stage=config.microbatch_group_size_per_vp_stage,
            end_stage_layers=(first, last) if own.any() or counted.any() else None,
        )

    @property
    def fused_kernels(self) -> bool:
        return self.transformer_engine or self.apex

    @property
    def software(self) -> Software:
        return Software(
            device=self.device,
            transformer_engine=self.fused_kernels,
            gradient_accumulation_fusion=self.gradient_accumulation_fusion,
            deep_ep=self.deep_ep,
            bf16_moments_kernel=self.bf16_moments_kernel,
        )


def _without_summary(value: Any) -> Any:
    return Stack.model_validate(value).software if isinstance(value, dict) else value


# Format 1 stored a whole `Stack` wherever only the software counts.
StoredSoftware = Annotated[Software, BeforeValidator(_without_summary)]
