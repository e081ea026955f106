"""Runs the cases, and checks that each knob has its intended effect and leaves the training unchanged."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from autotune.cluster.resources import Resources
from autotune.errors import InputError
from autotune.knobs.config import Config
from autotune.launch.runner import TrialRunner
from autotune.predictor.predict import predict_config
from autotune.records.protocol import LOG_FILE, TrialRequest
from autotune.records.result import Result, divergence
from autotune.records.study import Trial
from autotune.selftest.cases import Case, tiny_job
from autotune.selftest.effects import Run
from autotune.space.rules import violations
from autotune.study.checks import GRAD_NORM_TOLERANCE, LOSS_TOLERANCE
from autotune.study.measured import summarise
from autotune.study.trial_spec import longest_step_s
from autotune.trainers.builtin.adapter import check_trainable, trial_rules

Status = Literal["passed", "FAILED", "skipped"]
LOG_LINES = 200  # enough to reach past torchrun's summary to a rank's traceback


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    trials: tuple[Run, ...] = ()  # off, then on

    @property
    def log(self) -> str:
        """The end of the last trial's log."""
        path = self.trials[-1].folder / LOG_FILE
        return "\n".join(path.read_text().splitlines()[-LOG_LINES:]) if path.exists() else ""


class SelfTest:
    def __init__(self, resources: Resources, gpus: int, folder: Path) -> None:
        self.resources, self.software, self.folder = resources, resources.software, folder
        self.job = partial(tiny_job, resources=resources, gpus=gpus)
        self._runner = TrialRunner(resources, self.job("esm"), folder)
        self._measured: dict[tuple[str, Config], Run] = {}
        self.trials: list[Trial] = []

    def close(self) -> None:
        self._runner.close()

    def findings(self, cases: Sequence[Case]) -> Iterator[Finding]:
        """Yields a finding for each case. If a plain trial fails it stops, since all others would too."""
        rehearsed = self._measure("esm", Config(), rehearse=True)
        if failure := rehearsed.result.failure:
            yield Finding("a plain trial", "FAILED", failure.message, (rehearsed,))
            return
        for rehearsal in rehearsed.result.rehearsals:
            status: Status = "FAILED" if rehearsal.error else "skipped" if rehearsal.skipped else "passed"
            yield Finding(rehearsal.name, status, rehearsal.error or rehearsal.skipped or "", (rehearsed,))
        # Configs that need the same environment can share their processes.
        for case in sorted(cases, key=lambda case: sorted(case.on.env(self.job("llama")).items())):
            yield self._judge(case)

    def _judge(self, case: Case) -> Finding:
        if reason := self.why_not(case):
            return Finding(case.name, "skipped", reason)
        off, on = trials = self._measure(case.job, case.off), self._measure(case.job, case.on)
        for count, trial in enumerate(trials, start=1):
            if failure := trial.result.failure:
                return Finding(case.name, "FAILED", f"{failure.cause}: {failure.message}", trials[:count])
        loss, norm = divergence(on.result, off.result)
        if loss > LOSS_TOLERANCE or norm > GRAD_NORM_TOLERANCE:
            detail = f"It changes the training: the loss by {loss:.1%}, and the gradient norm by {norm:.1%}."
            return Finding(case.name, "FAILED", detail, trials)
        if case.effect is None:
            return Finding(case.name, "passed", "runs; its gain in speed is not judged", trials)
        try:
            shown, detail = case.effect.judge(off, on)
        except (OSError, ValueError):
            return Finding(case.name, "FAILED", "The profiler gave no trace to judge it by.", trials)
        return Finding(
            case.name, "passed" if shown else "FAILED", detail if shown else f"expected {detail}", trials
        )

    def why_not(self, case: Case) -> str | None:
        try:
            job = self.job(case.job)
            self.resources.check_job(job)
            check_trainable(job, self.software)
        except InputError as error:
            return str(error).partition(". ")[0].rstrip(".") + "."  # the advice that follows is for a study
        reasons = (violations(job, self.software, config, trial_rules()) for config in (case.off, case.on))
        return next((found[0] for found in reasons if found), None)

    def _measure(self, job_name: str, config: Config, rehearse: bool = False) -> Run:
        if (job_name, config) in self._measured:
            return self._measured[job_name, config]
        job, folder = self.job(job_name), self.folder / f"{len(self._measured):04}"
        step = (config.micro_batches(job),)  # whole batches, so that off and on see the same samples
        request = TrialRequest(
            job=job,
            config=config,
            software=self.software,
            warmup_steps=step * (3 if self.resources.backend == "cuda" else 1),
            timed_steps=step * (3 if self.resources.backend == "cuda" else 1),
            rehearse=rehearse,
            fresh=False,
            stay=True,
        )
        outcome = self._runner.run(request, folder, longest_step_s(request))
        if outcome.failure:
            result = Result(evidence="measured", backend=self.software.device, failure=outcome.failure)
        else:
            result = summarise(request, outcome.reports)
        predicted = predict_config(job, config, self.software).result()
        self.trials.append(
            Trial(
                number=len(self.trials),
                role="search",
                config=config,
                job=job,
                result=result,
                predicted=predicted,
            )
        )
        self._measured[job_name, config] = Run(outcome.reports, folder, result, predicted)
        return self._measured[job_name, config]
