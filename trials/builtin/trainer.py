"""The training step. Trials measure it and `autotune train` runs it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from numpy.typing import NDArray

from ..errors import SetupError
from ..esm2.esm2_batch import packing_of, run_bert
from ..esm2.esm2_data import NO_LABEL, Source, Tokens, token_dropout_scales
from ..plan import RankPlan
from ..standins.experts import mend_local_layers
from ..training import Step, Training, Update
from . import checkpoint
from .configs import megatron_configs
from .data import synthetic
from .model import build_chunks, wrap_in_ddp
from .parallel import initialize_parallelism, own_positions
from .warm_up import warm_up_kernels


class Trainer(Training):
    def __init__(
        self,
        plan: RankPlan,
        device: torch.device,
        source: Source | None = None,
        on_micro_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.model = model = SimpleNamespace(**plan.trainer["model"])
        self.config = config = SimpleNamespace(**plan.knobs)
        self.seq_length, self.on_micro_batch = plan.seq_length, on_micro_batch
        lengths = plan.trainer.get("packed_lengths")
        self.source = source or synthetic(
            model, plan.seq_length, plan.seed, lengths, config.context_parallel_size
        )
        # Synthetic tokens have no mask of ESM-2's, and are only there to be measured.
        self.packed, self.token_dropout = bool(lengths), bool(source and model.token_dropout)
        self.steps_done, self.real_tokens = 0, 0.0  # the latest step's tokens that were not padding
        if config.cuda_graph_impl != "none" or config.moe_paged_stash:
            raise SetupError("The built-in trainer runs no CUDA graphs or paged stash. Export this config.")

        configs, kernels = megatron_configs(plan.trainer), SimpleNamespace(**plan.trainer["kernels"])
        # Meta tensors cannot tell FSDP which weights it has still to make.
        configs.transformer.init_model_with_meta_device &= device.type != "meta"
        torch.use_deterministic_algorithms(config.deterministic_mode)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if configs.transformer.num_moe_experts or configs.transformer.multi_latent_attention:
            mend_local_layers()
        if config.pipeline_model_parallel_size > 1 and device.type != "meta":
            warm_up_kernels(configs.transformer, plan.seq_length, config.micro_batch_size, device)
        initialize_parallelism(plan, config, model.hidden_size)
        self.positions = own_positions(plan.seq_length)
        self.position_ids = torch.tensor(self.positions, device=device).repeat(config.micro_batch_size, 1)
        lora = plan.trainer.get("lora")
        chunks = build_chunks(model, plan.seq_length, kernels, configs.transformer, device, plan.seed, lora)
        chunks = wrap_in_ddp(chunks, configs)
        optimizer = get_megatron_optimizer(
            configs.optimizer, chunks, use_gloo_process_groups=device.type != "meta"
        )
        super().__init__(chunks, optimizer, device)
        self._connect_schedule(configs.transformer)
        torch.cuda.empty_cache()  # of the whole matrices that the weights were cut from

    def _connect_schedule(self, transformer: Any) -> None:
        def of_chunks(method: str) -> Any:
            methods = [getattr(chunk, method) for chunk in self.chunks]
            return methods if len(methods) > 1 else methods[0]

        transformer.grad_scale_func = self.optimizer.scale_loss
        transformer.finalize_model_grads_func = finalize_model_grads
        if self.config.overlap_grad_reduce:
            transformer.no_sync_func = of_chunks("no_sync")
            transformer.grad_sync_func = of_chunks("start_grad_sync")
        if self.config.overlap_param_gather and len(self.chunks) > 1:
            transformer.param_sync_func = of_chunks("start_param_sync")

    def step(self, phase: str, micro_batches: int) -> Step:
        batches, labelled = self._load(micro_batches)
        self.steps_done += 1

        def run() -> tuple[list[Any], Any]:
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            return self._run_schedule(batches, labelled, forward_only=False), self.optimizer.step()

        def read(result: tuple[list[Any], Any]) -> Update:
            losses, (succeeded, grad_norm, _) = result
            return Update(self._mean_loss(losses, labelled), float(grad_norm), bool(succeeded))

        return self.timed(phase, micro_batches, run, read)

    def evaluate(self, micro_batches: int) -> float:
        """Returns the loss on the next step's samples, with no update."""
        batches, labelled = self._load(micro_batches)
        for chunk in self.chunks:
            chunk.eval()
        try:
            with torch.no_grad():
                return self._mean_loss(self._run_schedule(batches, labelled, forward_only=True), labelled)
        finally:
            for chunk in self.chunks:
                chunk.train()

    def save(self, folder: Path) -> None:
        checkpoint.save(self, folder)

    def load(self, folder: Path) -> None:
        checkpoint.load(self, folder)

    def _load(self, micro_batches: int) -> tuple[list[Tokens], float]:
        """Returns this rank's micro batches, and the number of labelled tokens in the whole step."""
        size, replicas = self.config.micro_batch_size, parallel_state.get_data_parallel_world_size()
        places = np.arange(micro_batches * replicas * size).reshape(micro_batches, replicas, size)
        batches = [
            np.stack([self.source(self.steps_done, place) for place in batch], 1)
            for batch in places[:, parallel_state.get_data_parallel_rank()].tolist()
        ]
        group = parallel_state.get_data_parallel_group()
        self.real_tokens = self.reduce(sum(np.count_nonzero(batch[2]) for batch in batches), group=group)
        labelled = sum(np.count_nonzero(batch[1] != NO_LABEL) for batch in batches)
        return batches, self.reduce(labelled, group=group)

    def _run_schedule(self, batches: list[Tokens], labelled: float, forward_only: bool) -> list[Any]:
        # Megatron averages over micro batches and replicas. Undoing that gives every labelled token of the
        # step the same weight, however the samples are grouped.
        replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        scale = len(batches) * replicas / labelled

        def forward(
            iterator: Iterator[Tokens], chunk: Any, return_schedule_plan: bool = False
        ) -> tuple[Any, Any]:
            self.on_micro_batch()
            rows = next(iterator)
            packing = packing_of(rows[2], self.device) if self.packed else None

            def on_device(values: NDArray[Any]) -> torch.Tensor:
                own = torch.from_numpy(packing.own(values) if packing else values.take(self.positions, 1))
                own = own.pin_memory() if self.device.type == "cuda" else own
                return own.to(self.device, non_blocking=True, copy=True)

            inputs, labels, visible = map(on_device, rows)

            def loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
                total = (token_losses.float() * (labels != NO_LABEL)).sum()
                if self.config.calculate_per_token_loss:  # Megatron does that weighing itself
                    return total, (labels != NO_LABEL).sum(dtype=torch.int), {"total": total.detach()}
                return total * scale, labels.new_ones((), dtype=torch.int), {"total": total.detach()}

            if self.model.masked_lm:
                scales = on_device(token_dropout_scales(rows[0], rows[2])) if self.token_dropout else None
                types = torch.zeros_like(inputs) if self.model.num_tokentypes else None
                options = {"tokentype_ids": types, "lm_labels": labels}
                return run_bert(chunk, inputs, visible, packing=packing, scales=scales, **options), loss
            # The schedule that overlaps experts' exchanges runs the layers itself.
            run = chunk.build_schedule_plan if return_schedule_plan else chunk
            if packing:
                return run(
                    inputs, packing.position_ids, None, labels=labels, packed_seq_params=packing.params
                ), loss
            return run(inputs, self.position_ids, self._causal_mask(), labels=labels), loss

        joined = self.config.micro_batch_size if self.packed else 1  # A packed micro batch is one long row.
        iterators = [iter(batches) for _ in self.chunks]
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iterators if len(iterators) > 1 else iterators[0],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=self.seq_length * joined,
            micro_batch_size=self.config.micro_batch_size // joined,
            forward_only=forward_only,
        )

    def _causal_mask(self) -> torch.Tensor | None:
        """Returns the mask that Megatron-LM's data loader passes: one per sample, true at hidden keys."""
        if not self.config.create_attention_mask_in_dataloader:
            return None
        keys = torch.arange(self.seq_length, device=self.device)
        return (keys > self.position_ids[:, :, None]).unsqueeze(1)

    def _mean_loss(self, losses: list[Any], labelled: float) -> float:
        """Returns the step's loss per labelled token, over all ranks.

        Only the last pipeline stage has losses, and every rank of its tensor group has the same ones.
        """
        total = sum(loss["total"].double() for loss in losses)
        return self.reduce(total) / self.config.tensor_model_parallel_size / labelled
