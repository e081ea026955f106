"""Defines what the probe needs from a trainer, and times the trainer's step."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import VocabParallelEmbedding

from .profiling import OPTIMIZER_LABEL, STEP_LABEL
from .routing import Routing

T = TypeVar("T")


class Update(NamedTuple):
    loss: float
    grad_norm: float
    succeeded: bool


class Step(NamedTuple):
    phase: str
    micro_batches: int
    seconds: float
    loss: float
    grad_norm: float
    applied: bool


class Training(ABC):
    """A model and its optimizer on one rank."""

    def __init__(self, chunks: list[Any], optimizer: Any, device: torch.device) -> None:
        self.chunks, self.optimizer, self.device = chunks, optimizer, device
        self.input_shapes: set[tuple[int, ...]] = set()  # These are the shapes that the embedding has seen.
        embeddings = [module for module in chunks[0].modules() if isinstance(module, VocabParallelEmbedding)]
        shapes = self.input_shapes  # A hook that held `self` would keep the model alive.
        for embedding in embeddings[:1]:
            embedding.register_forward_pre_hook(lambda _, inputs: shapes.update(t.shape for t in inputs[:1]))
        self.routing = Routing(chunks)
        optimizer.step = torch.profiler.record_function(OPTIMIZER_LABEL)(optimizer.step)

    @abstractmethod
    def step(self, phase: str, micro_batches: int) -> Step:
        """Runs one training step, through `timed`."""

    @abstractmethod
    def evaluate(self, micro_batches: int) -> float:
        """Returns a loss without updating the weights. The loss is the same on every rank."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    def timed(
        self, phase: str, micro_batches: int, run: Callable[[], T], read: Callable[[T], Update]
    ) -> Step:
        """The clock covers what production does in a step, and none of our book-keeping."""
        before = sample(self.master_weights())
        dist.barrier()
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.profiler.record_function(STEP_LABEL):
            result = run()
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        unchanged = self._unchanged_since(before)
        loss, grad_norm, succeeded = read(result)
        seconds = self.reduce(seconds, dist.ReduceOp.MAX)
        return Step(phase, micro_batches, seconds, loss, grad_norm, applied=succeeded and not unchanged)

    def _unchanged_since(self, before: torch.Tensor) -> bool:
        """Says whether the update was skipped. All ranks must call it together."""
        weights = self.master_weights()
        changed = not bool((before == sample(weights)).all())
        changed_anywhere = self.reduce(changed, dist.ReduceOp.MAX) > 0
        # The precision-aware optimizer shows only 16 bits of each weight, and at a large model's learning
        # rate a step changes very few of those. One rank's sample then proves nothing.
        if any(weight.dtype != torch.float32 for weight in weights):
            changed = changed or changed_anywhere
        return len(before) > 0 and not changed  # A rank can own nothing but a buffer's padding.

    def master_weights(self) -> list[torch.Tensor]:
        """Returns the weights that this rank's optimizer updates."""
        return [weight.detach() for group in self.optimizer.param_groups for weight in group["params"]]

    def model_weights(self) -> list[torch.Tensor]:
        return [weight.data for chunk in self.chunks for weight in chunk.parameters()]

    def reduce(self, value: Any, operation: Any = dist.ReduceOp.SUM, group: Any = None) -> float:
        """Combines a number from every rank, by default as their sum."""
        tensor = torch.tensor([float(value)], dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation, group)
        return tensor.item()


def sample(weights: list[torch.Tensor]) -> torch.Tensor:
    """Takes a few values from each weight: enough to see a change, and too few to raise the peak."""
    shards = (getattr(weight, "_local_tensor", weight) for weight in weights)  # FSDP's weights are DTensors.
    samples = [shard.reshape(-1)[:: shard.numel() // 16 + 1] for shard in shards]
    if len({part.device for part in samples}) > 1:  # An offloaded optimizer keeps some on the host.
        samples = [part.cpu() for part in samples]
    return torch.cat(samples) if samples else torch.empty(0)
