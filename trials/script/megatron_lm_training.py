"""Rehearses an evaluation and a checkpoint through a Megatron-LM script's own functions."""

import inspect
from pathlib import Path
from unittest.mock import patch

from .loop import ScriptTraining


class MegatronLmTraining(ScriptTraining):
    """The checkpoint's folder is in the script's arguments from the start."""

    def evaluate(self, micro_batches: int) -> float:
        """Evaluates on training samples, since no validation set was built."""
        loop = self.loop
        with patch.object(self.module.get_args(), "eval_iters", 1):
            losses, *_ = self.module.evaluate(
                loop["forward_step_func"], loop["train_data_iterator"], self.chunks, None, loop["config"]
            )
        return self.loss_of(losses)

    def save(self, folder: Path) -> None:
        iteration = self.module.get_args().curr_iteration
        self.module.save_checkpoint(
            iteration, self.chunks, self.optimizer, self.loop["opt_param_scheduler"], 0
        )

    def load(self, folder: Path) -> None:
        counters = {"consumed_train_samples": 0, "skipped_train_samples": 0, "consumed_valid_samples": 0}
        vars(self.module.get_args()).update(counters)  # Megatron asserts that it loads into a new run.
        load = self.module.load_checkpoint
        # From 0.20 the optimizer is loaded only on request.
        options = {"restore_training_state"} & inspect.signature(load).parameters.keys()
        load(self.chunks, self.optimizer, self.loop["opt_param_scheduler"], **dict.fromkeys(options, True))
