"""Measured evidence: launches each trial on real ranks, and sums up their reports in one result."""

import math
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from statistics import fmean, stdev

from autotune.launch.runner import TrialRunner
from autotune.records.protocol import LOG_FILE, Progress, RankReport, TrialRequest
from autotune.records.result import Failure, Rehearsal, Result
from autotune.records.study import Trial
from autotune.search.problem import SearchProblem
from autotune.study.executor import Executor
from autotune.study.trial_spec import TrialSpec, can_stay, longest_step_s, request_for
from autotune.trials.files import KEPT_CHECKPOINT_FOLDER
from autotune.trials.step_time import fit_step_time
from autotune.units import GIB


class MeasuredExecutor(Executor):
    def __init__(self, problem: SearchProblem, on_progress: Callable[[int, Progress], None]) -> None:
        super().__init__(problem.setup)
        options, resources = problem.request.options, problem.request.resources
        self.slots, self._allocation = resources.slots, resources.allocation
        self._folder, self._on_progress, self._reuses = problem.folder, on_progress, options.reuse_processes
        shares_nodes = len({slot.nodes for slot in resources.places}) < resources.slots
        # Transformer Engine's overlap uses one socket name for the whole node, so such trials take turns.
        self._overlap_turn = threading.Lock() if shares_nodes else nullcontext()
        self._runner = TrialRunner(
            resources,
            self.setup.job.but(gpus=self.setup.trial_gpus),
            problem.folder,
            script=problem.request.program,
            startup_timeout_s=options.seconds("startup_timeout"),
            step_timeout_s=options.seconds("step_timeout"),
        )

    def run(self, number: int, spec: TrialSpec) -> Trial:
        return super().run(number, spec).but(folder=self.setup.trial_folder(number))

    def evaluate(self, number: int, spec: TrialSpec) -> Result:
        request, name = request_for(self.setup, spec), self.setup.trial_folder(number)
        request = request.but(
            env=self.setup.env,
            script=self.setup.script,
            user_arguments=self.setup.user_arguments,
            same_weights=spec.subject is not None,
            fresh=spec.fresh,
            stay=self._reuses and can_stay(request, self.setup),
        )
        if spec.loads is None:
            self._remove_kept_checkpoints()
        else:
            saved = self._folder / self.setup.trial_folder(spec.loads) / KEPT_CHECKPOINT_FOLDER
            request = request.but(load_from=str(saved.absolute()))
        with self._overlap_turn if spec.config.tp_comm_overlap else nullcontext():
            outcome = self._runner.run(
                request,
                self._folder / name,
                longest_step_s(request),
                lambda at: self._on_progress(number, at),
            )
        if outcome.failure:
            return _blank(request).but(failure=outcome.failure)
        result = summarise(request, outcome.reports).but(reused_processes=outcome.reused)
        if not (request.rehearse or request.checkpoint_format):
            steps_s = sum(step.seconds for step in outcome.reports[0].steps)
            result = result.but(startup_s=max(0.0, outcome.wall_s - steps_s))
        if result.failure:
            result = result.but(failure=result.failure.but(log=f"{name}/{LOG_FILE}"))
        return result

    def close(self) -> None:
        self._runner.close()
        self._remove_kept_checkpoints()
        if self._allocation:
            self._allocation.remove_container()

    def _remove_kept_checkpoints(self) -> None:
        """Deletes the resume check's checkpoints, which are large. A killed driver may have left one too."""
        for folder in self._folder.glob(f"trials/*/{KEPT_CHECKPOINT_FOLDER}"):
            shutil.rmtree(folder, ignore_errors=True)

    def cancel(self) -> None:
        self._runner.cancel()


def summarise(request: TrialRequest, reports: Sequence[RankReport]) -> Result:
    if failure := _bad_numerics(reports):
        return _blank(request).but(failure=failure)
    steps = reports[0].steps
    timed = step_times(reports)
    whole = request.config.micro_batches(request.job)
    step_s, per_step_s, per_micro_batch_s = fit_step_time(timed, whole)
    extrapolated = max(timed)[0] < whole
    peaks = [report.peak_device_bytes / GIB for report in reports if report.peak_device_bytes]
    hosts: Counter[str] = Counter()
    for report in reports:
        hosts[report.host] += report.peak_host_bytes
    stages: dict[int, float] = {}
    for report in reports:
        if report.peak_allocated_bytes:
            stage = report.pipeline_stage
            stages[stage] = max(stages.get(stage, 0), report.peak_allocated_bytes / GIB)
    parts = {"micro batches": step_s - per_step_s, "once a step": per_step_s}
    profiles = [report.profile_s for report in reports if report.profile_s] or [{}]
    return _blank(request).but(
        tokens_per_s_per_gpu=request.job.tokens_per_s_per_gpu(step_s),
        step_time_s=step_s,
        noise=_noise(timed, whole),
        extrapolated=extrapolated,
        ended_early=reports[0].ended_early,
        per_step_s=per_step_s if extrapolated else None,
        per_micro_batch_s=per_micro_batch_s if extrapolated else None,
        peak_memory_gib=max(peaks, default=None),
        peak_allocated_gib=max(stages.values(), default=None),
        time_s=parts if extrapolated else {},
        stage_allocated_gib=tuple(stages[stage] for stage in sorted(stages)),
        rank_peak_memory_gib=tuple(peaks),
        routing_imbalance=_routing_imbalance(reports),
        host_memory_gib=max(hosts.values()) / GIB,
        updates_applied=len(steps),
        losses=tuple(step.loss for step in steps),
        grad_norms=tuple(step.grad_norm for step in steps),
        profile_s={part: fmean(profile.get(part, 0.0) for profile in profiles) for part in profiles[0]},
        profiled_micro_batches=next((s.micro_batches for s in steps if s.phase == "profile"), None),
        rehearsals=tuple(_worst(same) for same in zip(*(r.rehearsals for r in reports), strict=False)),
    )


def step_times(reports: Sequence[RankReport]) -> list[tuple[int, float]]:
    """Returns each timed step's number of micro batches, and its seconds on the slowest rank."""
    return [
        (step.micro_batches, max(report.steps[index].seconds for report in reports))
        for index, step in enumerate(reports[0].steps)
        if step.phase == "timed"
    ]


def _blank(request: TrialRequest) -> Result:
    return Result(evidence="measured", backend=request.software.device, device=request.job.gpu_type)


def _bad_numerics(reports: Sequence[RankReport]) -> Failure | None:
    """A run that discards its updates is fast and small, so it must never be compared with honest ones."""
    for report in reports:
        for number, step in enumerate(report.steps, start=1):
            if not (math.isfinite(step.loss) and math.isfinite(step.grad_norm)):
                message = f"Step {number} gave a loss of {step.loss} and a gradient norm of {step.grad_norm}."
            elif not step.applied:
                applied = sum(step.applied for step in report.steps)
                message = f"Updates were skipped: {applied} of {len(report.steps)} changed the weights."
            else:
                continue
            return Failure(cause="bad_numerics", message=message, rank=report.rank, phase=step.phase)
    return None


def _noise(timed: list[tuple[int, float]], whole: int) -> float | None:
    """Returns the relative standard error of the step time, from the scatter between rounds of steps."""
    size = len({count for count, _ in timed})
    rounds = [fit_step_time(timed[at : at + size], whole)[0] for at in range(0, len(timed) - size + 1, size)]
    return stdev(rounds) / fmean(rounds) / math.sqrt(len(rounds)) if len(rounds) > 1 else None


def _worst(by_rank: Sequence[Rehearsal]) -> Rehearsal:
    return max(by_rank, key=lambda rehearsal: (rehearsal.error is not None, rehearsal.peak_memory_gib or 0))


def _routing_imbalance(reports: Sequence[RankReport]) -> float | None:
    routed = [report.routed_tokens for report in reports if report.routed_tokens]
    if not routed:
        return None
    return max(most for _, most in routed) / fmean(mean for mean, _ in routed)
