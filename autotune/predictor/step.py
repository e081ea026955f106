"""Prices a step's two sides, the passes and the optimizer update, and then joins them.

The sides share only the kernels and the layout, so a space has far fewer cases of each than it has configs.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Floats, Rows
from autotune.knobs.table import ConfigTable
from autotune.models.costs import Array, largest
from autotune.predictor.activation_memory import ActivationMemory
from autotune.predictor.block_costs import block_costs
from autotune.predictor.data_parallel import data_parallel
from autotune.predictor.kernel_time import CONSTANTS, Constants, KernelTimer, exposed
from autotune.predictor.lora import updates_of
from autotune.predictor.optimizer import optimizer
from autotune.predictor.overhead_memory import allocator_reserve, host_bytes, outside_allocator
from autotune.predictor.pass_time import pass_time
from autotune.predictor.pipeline import Parts, Passes, Stages, total
from autotune.predictor.prediction import Predictions
from autotune.units import GIB

FROM_LOG = "the log's unexplained excess"


class PassCosts(NamedTuple):
    """Each field has a column for each config, and either one row or a row for each stage."""

    seconds: Floats  # the time of all the passes of a step
    micro_batches: Floats
    host_bytes: Floats
    peak_bytes: Floats
    workspace_bytes: Floats
    outside_bytes: Floats  # the memory outside PyTorch's count of allocated bytes
    # A lead is the time by which a stage ends its backward passes before the first stage does, and a window
    # is the time in which it can hide a reduction. The last two are the same for forward passes and the
    # gather.
    backward_lead: Floats
    backward_window: Floats
    forward_lead: Floats
    forward_window: Floats


class UpdateCosts(NamedTuple):
    """The fields are shaped like those of `PassCosts`. Lowering any one never makes a config worse."""

    seconds: Floats
    accumulation_s: Floats  # per micro batch
    state_bytes: Floats
    temporary_bytes: Floats  # what the optimizer step adds
    blocking_reduction_s: Floats
    reduction_s: Floats  # including the part that can be hidden
    blocking_gather_s: Floats
    gather_s: Floats
    sharding_s: Floats  # FSDP's traffic for each micro batch
    host_bytes: Floats


Costs = TypeVar("Costs", PassCosts, UpdateCosts)


def take(costs: Costs, columns: Rows) -> Costs:
    return type(costs)(*(figure.take(columns, axis=1) for figure in costs))


def _shaped(stages: Stages, *figures: Array) -> list[Floats]:
    return [np.atleast_2d(figure + np.zeros(len(stages.table))) for figure in figures]


class PassSide:
    def __init__(self, table: ConfigTable, stages: Sequence[int], constants: Constants) -> None:
        p = Passes(table, stages)
        timer = KernelTimer(p.job, p.kernels, constants)
        blocks = block_costs(table, p.kernels, timer)
        memory = ActivationMemory(p, blocks)
        time = pass_time(p, blocks, memory.batch.hidden_bytes, timer)
        self.time, self.moments = time.parts, memory.moments()
        self.stage_time = {label: p.micro_batches * part for label, part in time.by_stage.items()}
        peak = largest(*(total(moment) for moments in self.moments.values() for moment in moments))
        self.workspaces, self.outside = memory.workspaces(), outside_allocator(p, memory)
        # Only the last micro batch can hide a reduction, and only the first a gather. Interleaving
        # runs a whole group of micro batches through each chunk, which widens that window.
        lead, window = p.number / p.vpp, (1 + (p.vpp - 1) * p.pp) / p.vpp
        self.costs = PassCosts(
            *_shaped(p, total(self.time), p.micro_batches, host_bytes(p, memory)),
            *_shaped(p, peak, self.workspaces, total(self.outside)),
            *_shaped(
                p, lead * time.backward, window * time.backward, lead * time.forward, window * time.forward
            ),
        )


class UpdateSide:
    def __init__(self, table: ConfigTable, stages: Sequence[int], constants: Constants) -> None:
        s = updates_of(table, stages)
        timer = KernelTimer(s.job, s.kernels, constants)
        buffer, self.state, self.temporaries, seconds, host = optimizer(s, timer)
        accumulate, reduce, gather, sharding = data_parallel(s, timer, buffer)
        self.costs = UpdateCosts(
            *_shaped(
                s, seconds.max(axis=0), accumulate.max(axis=0), total(self.state), total(self.temporaries)
            ),
            *_shaped(s, reduce.blocking, sum(reduce), gather.blocking, sum(gather)),
            *_shaped(s, sharding.max(axis=0), host.max(axis=0)),
        )


class WholeStep:
    """The time and memory of configs whose two sides have been priced."""

    def __init__(
        self,
        job: Job,
        software: Software,
        passes: PassCosts,
        update: UpdateCosts,
        constants: Constants = CONSTANTS,
    ) -> None:
        on_cpu = software.device == "cpu"
        self.kept = update.state_bytes + passes.workspace_bytes
        passing = np.maximum(passes.peak_bytes, update.temporary_bytes)
        self.reserve = allocator_reserve(software, self.kept, passing)
        self.device = self.kept + passing + self.reserve + passes.outside_bytes
        if job.correction:
            self.device = self.device + job.correction.extra_memory_gib * GIB
        allocated = (self.kept + passing).max(axis=0)
        host = (
            passes.host_bytes[0] + update.host_bytes[0] + (allocated if on_cpu else 0)
        ) * job.gpus_per_node

        def wait(blocking: Floats, whole: Floats, lead: Floats, window: Floats) -> Floats:
            return (blocking - lead + exposed(whole - blocking, window, on_cpu, constants.overlap_cost)).max(
                axis=0
            )

        self.time: Parts = {
            "gradient accumulation": passes.micro_batches[0] * update.accumulation_s[0],
            "gradient reduction": wait(
                update.blocking_reduction_s, update.reduction_s, passes.backward_lead, passes.backward_window
            ),
            "weight gather": wait(
                update.blocking_gather_s, update.gather_s, passes.forward_lead, passes.forward_window
            ),
            "FSDP traffic": exposed(
                passes.micro_batches[0] * update.sharding_s[0],
                passes.seconds[0],
                on_cpu,
                constants.overlap_cost,
            ),
            "optimizer": update.seconds[0],
        }
        seconds = passes.seconds[0] + total(self.time)
        if job.correction:
            self.time[FROM_LOG] = np.full_like(seconds, job.correction.extra_step_s)
            seconds = (seconds + job.correction.extra_step_s) * job.correction.time_factor
        self.figures = Predictions(seconds, self.device.max(axis=0) / GIB, allocated / GIB, host / GIB)
