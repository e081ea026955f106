"""Rehearses an evaluation and a checkpoint through Megatron-Bridge's own functions."""

from pathlib import Path
from unittest.mock import patch

from .loop import ScriptTraining


class BridgeTraining(ScriptTraining):
    """The checkpoint's folder is in the script's config from the start."""

    def evaluate(self, micro_batches: int) -> float:
        """Evaluates on training samples, since no validation set was built."""
        from megatron.bridge.training.eval import evaluate

        loop, state = self.loop, self.loop["global_state"]
        with patch.object(getattr(state.cfg, "validation", state.cfg.train), "eval_iters", 1):
            losses, *_ = evaluate(
                state,
                loop["forward_step_func"],
                loop["train_data_iterator"],
                self.chunks,
                None,
                state.cfg.model,
            )
        return self.loss_of(losses)

    def save(self, folder: Path) -> None:
        from megatron.bridge.training.checkpointing import save_checkpoint

        save_checkpoint(self.loop["global_state"], self.chunks, self.optimizer, self.loop["scheduler"], 0)

    def load(self, folder: Path) -> None:
        from megatron.bridge.training.checkpointing import load_checkpoint

        self.loop["global_state"].cfg.checkpoint.finetune = False  # as Bridge sets it when LoRA resumes
        load_checkpoint(self.loop["global_state"], self.chunks, self.optimizer, self.loop["scheduler"])
