"""Probes ms-swift's trainer, and rehearses an evaluation and a checkpoint through its own functions."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ...hooks import around
from ...training import Step, Update
from ..loop import ScriptTraining, beating
from ..trial import ScriptTrial

# ms-swift pads a micro batch to a multiple of at most this many tokens for each tensor rank.
_PADDING = 128


class SwiftTraining(ScriptTraining):
    def __init__(self, module: Any, trainer: Any, batches: Any, trial: ScriptTrial) -> None:
        super().__init__(module, {"model": trainer.wrapped_models, "optimizer": trainer.optimizer}, trial)
        self.trainer, self.batches, args = trainer, batches, trainer.args
        is_padded = args.seq_length % (_PADDING * args.tensor_model_parallel_size)
        self.knows_rows = not (is_padded or args.is_multimodal or args.context_parallel_size > 1)
        trainer.forward_step = beating(trainer.forward_step, trial.heartbeat.beat)

    @classmethod
    def take_over(cls, module: Any, trial: ScriptTrial) -> None:
        started: list[tuple[SwiftTraining, Iterator[Step]]] = []

        def train_step(original: Callable[..., Any], trainer: Any, batches: Any) -> Any:
            if not started:
                training = cls(module, trainer, batches, trial)
                started.append((training, training.probe(trial)))
            training, steps = started[0]
            training.next_step = lambda: original(trainer, batches)
            if next(steps, None) is None:
                trial.finish()
            return training.result

        around(module.BaseMegatronTrainer, "train_step", train_step)

    def shortened(self, micro_batches: int) -> Any:
        return patch.object(self.trainer.args, "num_microbatches", micro_batches)

    def _read(self, result: Any) -> Update:
        self.result = metrics, grad_norm, succeeded = result
        return Update(self._mean([each["loss"] for each in metrics]), float(grad_norm or 0), bool(succeeded))

    def _mean(self, losses: list[Any]) -> float:
        """Each loss is a sum and a count of tokens. Only the last pipeline stage has any."""
        total, tokens = (self.reduce(sum(float(loss[part]) for loss in losses)) for part in (0, 1))
        return total / max(tokens, 1)

    def evaluate(self, micro_batches: int) -> float:
        """Evaluates on training samples, since the run may have no validation set."""
        trainer = self.trainer
        with patch.object(trainer.args, "eval_iters", 1), patch.object(trainer, "on_log"):
            metrics = trainer.evaluate(self.batches)
        return self._mean([metrics["loss"]] if "loss" in metrics else [])

    def save(self, folder: Path) -> None:
        self.trainer.save_checkpoint()

    def load(self, folder: Path) -> None:
        trainer, args = self.trainer, self.trainer.args
        argument = "mcore_adapter" if args.tuner_type == "lora" else "mcore_model"
        with patch.multiple(args, finetune=False, **{argument: trainer.state.last_model_checkpoint}):
            trainer._load_checkpoint()
