"""Measures a trainer on one rank. It warms up, times steps, measures memory, profiles and rehearses."""

import contextlib
import socket
from collections.abc import Generator, Iterator
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from . import profiling
from .files import TRACE_FILE, report_path, write_json
from .memory import Peak, peak_host_bytes
from .plan import RankPlan
from .progress import Heartbeat
from .readback import read_back
from .step_time import fit_step_time
from .training import Step, Training


class Probe:
    def __init__(self, plan: RankPlan, training: Training, heartbeat: Heartbeat) -> None:
        self.plan, self.training, self.heartbeat = plan, training, heartbeat
        self.steps: list[Step] = []
        self.peak = Peak(training.device)
        self.steps_watched = 0
        self.lengths = [*plan.warmup_steps, *plan.timed_steps] or [plan.micro_batches]

    def run(self) -> Iterator[Step]:
        """Pauses after each step, since a user's script has its own loop. It ends by writing the report."""
        plan = self.plan
        read_back(plan, self.training)
        for micro_batches in plan.warmup_steps:
            yield self._step("warmup", micro_batches)
        ended_early = yield from self._time()
        if plan.measure_memory:
            # The optimizer's state exists only after an update, so one step cannot show the peak.
            for micro_batches in (min(self.lengths), max(self.lengths))[self.steps_watched :]:
                yield self._step("memory", micro_batches)
        in_force = read_back(plan, self.training)
        report: dict[str, Any] = {
            "rank": dist.get_rank(),
            "host": socket.gethostname(),
            "pipeline_stage": parallel_state.get_pipeline_model_parallel_rank(),
            "ended_early": ended_early,
            "peak_allocated_bytes": self.peak.allocated_bytes if self.steps_watched else None,
            "peak_device_bytes": self.peak.device_bytes if self.steps_watched else None,
            "peak_offloaded_bytes": self.peak.offloaded_bytes,
            # This is read before the profiler runs, since a production run holds no trace.
            "peak_host_bytes": peak_host_bytes(),
            "routed_tokens": self.training.routing.tokens(),
            "effective_config": in_force,
            "unread_knobs": [name for name in plan.knobs if name not in in_force],
        }
        goes_on = not ended_early and plan.device != "meta"
        if plan.profile and goes_on:
            report |= self._profile()
            yield self.steps[-1]
        report["steps"] = [step._asdict() for step in self.steps]
        if plan.rehearse and goes_on:
            from .rehearsal import rehearse

            report["rehearsals"] = rehearse(plan, self.training, min(self.lengths), self.heartbeat, report)
            report["peak_host_bytes"] = peak_host_bytes()
        write_json(report_path(self.heartbeat.folder, self.heartbeat.rank), report)
        self.heartbeat.enter("done")

    def _step(self, phase: str, micro_batches: int) -> Step:
        self.heartbeat.enter(phase)
        # Watching memory slows only CPU steps. It is free on a GPU, and meta steps are not timed.
        free = self.plan.device == "cuda" or (self.plan.device == "meta" and self.plan.measure_memory)
        watched = phase == "memory" or (free and phase != "profile")
        with self.peak.watch() if watched else contextlib.nullcontext():
            step = self.training.step(phase, micro_batches)
        if not self.steps:
            read_back(self.plan, self.training)  # Only a step shows the size of a micro batch.
        self.steps.append(step)
        if watched:
            self.steps_watched += 1
        self.heartbeat.steps_done += 1
        if self.heartbeat.rank == 0 and self.plan.device != "meta":
            print(
                f"Step {len(self.steps)} ({phase}, {micro_batches} micro batches): {step.seconds:.3f} s, "
                f"loss {step.loss:.4f}, gradient norm {step.grad_norm:.3f}",
                flush=True,
            )
        if len(self.steps) == self.plan.save_after:
            self.heartbeat.enter("rehearse")  # The script saves next, which may take longer than a step.
        return step

    def _time(self) -> Generator[Step, None, bool]:
        """Runs the timed steps, and says whether it gave up. Every rank has the same times, so all agree."""
        planned, limit = self.plan.timed_steps, self.plan.give_up_above_s
        timed: list[tuple[int, float]] = []
        for micro_batches in planned:
            yield self._step("timed", micro_batches)
            timed.append((micro_batches, self.steps[-1].seconds))
            if limit is not None and {count for count, _ in timed} == set(planned):
                step_time, _, _ = fit_step_time(timed, self.plan.micro_batches)
                if step_time > limit and len(timed) < len(planned):
                    return True
        return False

    def _profile(self) -> dict[str, Any]:
        on_gpu = self.plan.device == "cuda"
        trace = self.heartbeat.folder / TRACE_FILE if dist.get_rank() == 0 else None
        pipelined = parallel_state.get_pipeline_model_parallel_world_size() > 1
        return profiling.profile_step(
            lambda: self._step("profile", min(self.lengths)), on_gpu, pipelined, trace
        )
