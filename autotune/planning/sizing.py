"""Predicts one request on other GPUs, to find its best config and the fewest GPUs on which it fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from autotune.errors import InputError
from autotune.job.correction import Correction
from autotune.job.gpus import Gpu
from autotune.job.loading import make_job
from autotune.models.presets import Preset
from autotune.search.problem import resumable
from autotune.search.request import Request
from autotune.search.simplest import predicted_winner
from autotune.space.candidates import Candidates
from autotune.space.legal import legal_configs
from autotune.space.pruning import candidates_for_any_budget, select_candidates

MOST_GPUS = 2**16
# Whatever is offloaded, the GPUs hold each weight in a byte or more, and its gradient in two.
LEAST_BYTES_PER_PARAMETER, LEAST_BYTES_PER_FROZEN_PARAMETER = 3, 1
# Within this fraction of the budget, the quick search cannot tell whether anything fits.
CLOSE_CALL = 0.03
# Doubling the GPUs stops once it saves less than this fraction of the memory.
LEAST_SAVING = 0.02


@dataclass(frozen=True)
class Sizing:
    """A request with its predicted candidates. `memory_factor` is measured memory over predicted memory."""

    request: Request
    memory_factor: float = 1.0

    def node_size(self, gpu: Gpu) -> int:
        job = self.request.job
        same_nodes = job.nodes > 1 and gpu.name == job.gpu_type
        return self.request.options.gpus_per_node or (job.gpus_per_node if same_nodes else gpu.gpus_per_node)

    def but(self, gpus: int | None = None, gpu: Gpu | None = None, seq_length: int | None = None) -> "Sizing":
        """Returns the sizing that the command would give with these flags, or raises its `InputError`."""
        request, old = self.request, self.request.job
        job = make_job(
            Preset(old.model, seq_length or old.seq_length, request.usual_batch or old.global_batch_size),
            gpus or old.gpus,
            gpu_type=gpu or old.gpu,
            gpus_per_node=self.node_size(gpu or old.gpu),
            global_batch_size=None if request.usual_batch else old.global_batch_size,
            optimizer=old.optimizer,
            precision=old.precision_name,
            lora=old.lora,
            packed=old.packed,
            documents=old.documents,
        )
        if old.correction:  # What the run needed beyond the formulas, it would need on other GPUs too.
            job = job.but(correction=Correction(extra_memory_gib=old.correction.extra_memory_gib))
        budget = request.budget.but(memory_gib=job.budget_gib(request.options.budget_text))
        return replace(self, request=replace(request, job=job, budget=budget))

    @cached_property
    def candidates(self) -> Candidates:
        """Raises `InputError` if no config is legal."""
        request = self.request
        budget = request.budget.but(memory_gib=request.budget.memory_gib / self.memory_factor)
        found = request.quick_candidates(budget)
        if abs(found.least_memory / budget.memory_gib - 1) > CLOSE_CALL:
            return found
        legal = legal_configs(request.job, request.software, request.space, request.rules)
        return select_candidates(legal, budget, max_depth=request.max_depth)

    @cached_property
    def legal(self) -> bool:
        try:
            return len(self.candidates.table) > 0
        except InputError:
            return False

    @property
    def least_gib(self) -> float:
        """The memory of the leanest config. It is infinite if no config is legal or meets the host budget."""
        return self.candidates.least_memory * self.memory_factor if self.legal else math.inf

    @property
    def fits(self) -> bool:
        return self.least_gib <= self.request.budget.memory_gib

    def winner(self, *, exact: bool) -> Candidates:
        """Returns the one config that a predicted study would choose. Something must fit.

        Unless it is `exact`, it chooses among the quick search's candidates, which takes far less time.
        """
        request, candidates = self.request, self.candidates
        if exact:
            legal = legal_configs(request.job, request.software, request.space, request.rules)
            every = candidates_for_any_budget(
                legal, request.budget, request.job.gpu.memory_gib, request.max_depth
            )
            candidates = every if every.fits.any() else candidates
        winner = predicted_winner(request, resumable(candidates, request.target).with_margin())
        assert winner
        return winner


class Sizes:
    """The sizings of one request on one GPU type, by the number of GPUs."""

    def __init__(self, base: Sizing, gpu: Gpu) -> None:
        self._base, self.gpu = base, gpu
        self.node = base.node_size(gpu)
        self._known: dict[int, Sizing] = {}

    def __getitem__(self, gpus: int) -> Sizing:
        if gpus not in self._known:
            self._known[gpus] = self._base.but(gpus, self.gpu)
        return self._known[gpus]

    def doublings(self, least: int) -> Iterator[int]:
        """Yields powers of two within a node, and then powers of two of whole nodes."""
        within = (2**n for n in range(self.node.bit_length()) if 2**n < self.node)
        nodes = (self.node * 2**n for n in range(MOST_GPUS.bit_length()))
        return (gpus for gpus in (*within, *nodes) if least <= gpus <= MOST_GPUS)

    def fewest(self) -> int | None:
        """Returns the fewest GPUs that fit. Every count is tried, since more GPUs do not always help."""
        request = self[1].request
        each = LEAST_BYTES_PER_FROZEN_PARAMETER if request.job.lora else LEAST_BYTES_PER_PARAMETER
        state_gib = each * request.job.model.parameters / 2**30
        least = math.ceil(state_gib / request.budget.memory_gib)
        enough = self._enough(least)
        counts = (n for n in range(least, enough + 1) if n <= self.node or n % self.node == 0)
        return next((gpus for gpus in counts if self[gpus].fits), None)

    def _enough(self, least: int) -> int:
        """Returns the largest count worth trying: the first doubling that fits, if there is one."""
        needs: list[float] = []
        for gpus in self.doublings(least):
            if self[gpus].fits:
                return gpus
            # Until a count is legal, the fixed knobs may simply need more GPUs.
            if needs or self[gpus].legal:
                needs.append(self[gpus].least_gib)
            if len(needs) > 2 and min(needs[-2:]) >= (1 - LEAST_SAVING) * min(needs[:-2]):
                break
        return self.node if needs else 16 * self.node
