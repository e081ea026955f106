"""Probes a trainer with its own loop. In both Megatron-LM and Bridge, a `train` calls a `train_step`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from ..hooks import around
from ..probe import Probe
from ..training import Step, Training, Update
from .trial import ScriptTrial
from .weights import seed_weights

# These are positions in the result of `train_step`, which only ever grows at its end.
LOSSES, SKIPPED, GRAD_NORM = 0, 1, 5


class ScriptTraining(Training):
    def __init__(self, module: Any, loop: dict[str, Any], trial: ScriptTrial) -> None:
        """`loop` holds the arguments of the module's `train`."""
        super().__init__(loop["model"], loop["optimizer"], trial.device)
        self.module, self.loop = module, loop
        self.next_step: Callable[[], Any] = lambda: None
        self.result: Any = None
        self.knows_rows = trial.plan.trainer.get("knows_rows", True)

    @classmethod
    def take_over(cls, module: Any, trial: ScriptTrial) -> None:
        """Has the probe decide the length of each step, and end the process after the last."""

        def train(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            training = cls(module, inspect.signature(original).bind(*arguments, **options).arguments, trial)
            steps = training.probe(trial)

            def train_step(step: Callable[..., Any], forward_step: Any, *rest: Any, **more: Any) -> Any:
                training.next_step = lambda: step(beating(forward_step, trial.heartbeat.beat), *rest, **more)
                if next(steps, None) is None:
                    trial.finish()
                return training.result

            with patch.object(module, "train_step", functools.partial(train_step, module.train_step)):
                return original(*arguments, **options)

        around(module, "train", train)

    def probe(self, trial: ScriptTrial) -> Iterator[Step]:
        if trial.plan.trainer["seed_weights"]:
            seed_weights(self, trial.plan.seed)
        return Probe(trial.plan, self, trial.heartbeat).run()

    def shortened(self, micro_batches: int) -> Any:
        """Changes the number only within a step, since the loop asserts that it never falls."""
        return patch.object(self.module, "get_num_microbatches", lambda: micro_batches)

    def step(self, phase: str, micro_batches: int) -> Step:
        with self.shortened(micro_batches):
            step = self.timed(phase, micro_batches, self.next_step, self._read)
        if not self.knows_rows:  # The input's shape then says nothing about the micro batch.
            self.input_shapes.clear()
        return step

    def model_weights(self) -> list[torch.Tensor]:
        """Leaves out the frozen weights, which a checkpoint of adapters does not have."""
        return [weight.data for chunk in self.chunks for weight in chunk.parameters() if weight.requires_grad]

    def _read(self, result: Any) -> Update:
        self.result = result
        return Update(self.loss_of(result[LOSSES]), float(result[GRAD_NORM] or 0), not result[SKIPPED])

    def loss_of(self, losses: dict[str, Any] | None) -> float:
        """Returns the mean loss on every rank, though only the last pipeline stage computes one."""
        values = [losses.get("lm loss", next(iter(losses.values())))] if losses else []
        return self.reduce(sum(map(float, values))) / max(self.reduce(len(values)), 1)


def beating(forward_step: Callable[..., Any], beat: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(forward_step)
    def call(*arguments: Any, **options: Any) -> Any:
        beat()
        return forward_step(*arguments, **options)

    return call
