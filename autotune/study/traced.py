"""Traced evidence: memory from the real training code on meta tensors. One process stands for one rank."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.node_info import Standin
from autotune.cluster.packages import Interpreter, survey_packages
from autotune.errors import AutotuneError, InputError
from autotune.job.software import STANDIN_KERNELS, Software, plain_torch
from autotune.knobs.config import Config
from autotune.launch.diagnose import Evidence, diagnose
from autotune.launch.program import Program, trial_program
from autotune.launch.trial_dir import read_record
from autotune.predictor.predict import predict_config
from autotune.records.protocol import LOG_FILE, RankError, RankReport, TrialRequest
from autotune.records.result import Result
from autotune.request import config_to_predict
from autotune.search.problem import basic_setup
from autotune.search.request import Request
from autotune.study.executor import Executor
from autotune.study.meta_rank import first_rank, run_rank, with_standins
from autotune.study.trial_spec import TrialSpec, shortest_step
from autotune.trainers.rank_plan import write_request
from autotune.trials.files import error_path, report_path
from autotune.units import GIB

TIMEOUT_S = 1800
PROCESSES = 2  # each takes about 0.6 GiB


class TracedResult(Result):
    """A trace gives memory only. The allocator, CUDA and NCCL are not in it, so their part is predicted."""

    traced_stages: dict[int, float]  # the allocated GiB of each stage that was traced
    offloaded_gib: float  # in host memory, per GPU
    formulas_error: float  # how far the predicted allocated memory is from the traced, as a share of that
    notes: tuple[str, ...]


class TracedExecutor(Executor):
    def __init__(self, request: Request) -> None:
        super().__init__(basic_setup(request))
        self._request, script = request, request.program
        self._python = (script and script.python) or choose_interpreter(request.options.python).python
        self._standin = Standin(**survey_packages(Interpreter(self._python)).get("te_standin", {}))

    def evaluate(self, number: int, spec: TrialSpec) -> TracedResult:
        """Traces the first pipeline stage, the last, and the one that is predicted to need the most.

        If the model cannot be predicted and those stages fit, it traces all the others too.
        """
        request, predicted = self._request, predict_config(self.setup.job, spec.config, self.setup.software)
        job, software = request.job, Software() if self._standin.version else plain_torch("cuda")
        config, notes = _traceable(request, spec.config, software, self._standin)
        depth = config.pipeline_model_parallel_size
        as_traced = predict_config(job, config, software)
        steady = shortest_step(job, config)
        first = depth if config.virtual_pipeline_model_parallel_size else 1
        trial = TrialRequest(
            job=job,
            config=config,
            software=software,
            python=self._python,
            script=request.script,
            user_arguments=request.user_arguments,
            meta=True,
            warmup_steps=(),
            # The first step creates the optimizer's state, and the second has the peak. Fine-grained
            # offload acts on only as many micro batches as the first has.
            timed_steps=(steady if config.fine_grained_activation_offloading else first, steady),
        )

        def trace(stages: set[int]) -> list[RankReport]:
            trials = [trial.but(meta_rank=first_rank(job, config, stage)) for stage in sorted(stages)]
            with ThreadPoolExecutor(PROCESSES) as pool:
                return list(pool.map(lambda one: _run(one, request.program), trials))

        def allocated(report: RankReport) -> float:
            return (report.peak_allocated_bytes or 0) / GIB

        reports = trace(likeliest := {0, depth - 1, as_traced.peak_stage})
        if request.cannot_predict and max(map(allocated, reports)) <= request.budget.memory_gib:
            reports += trace(set(range(depth)) - likeliest)
        peak_gib = max(map(allocated, reports))
        # The allocator's reserve grows with the tensors. What CUDA and NCCL take does not.
        reserve_gib = predicted.memory_gib.get("allocator reserve", 0.0)
        outside_gib = predicted.peak_memory_gib - predicted.peak_allocated_gib - reserve_gib
        # No trace has cuBLAS's workspaces, which are a large part of a small model's memory.
        gap_gib = abs(peak_gib - as_traced.peak_allocated_gib) - as_traced.memory_gib.get("workspaces", 0.0)
        return TracedResult(
            evidence="traced",
            backend="predict",
            peak_allocated_gib=peak_gib,
            peak_memory_gib=peak_gib * (1 + reserve_gib / predicted.peak_allocated_gib) + outside_gib,
            traced_stages=dict(sorted((report.pipeline_stage, allocated(report)) for report in reports)),
            formulas_error=max(gap_gib, 0) / peak_gib,
            offloaded_gib=max(report.peak_offloaded_bytes for report in reports) / GIB,
            notes=tuple(notes),
        )


def _traceable(
    request: Request, config: Config, software: Software, standin: Standin
) -> tuple[Config, list[str]]:
    """Returns the nearest config that runs on meta tensors, with notes on how it differs."""
    if not software.transformer_engine:
        remedy = standin.why_not or ""
        try:
            local = config_to_predict(replace(request, users_config=config).drop_unsupported_knobs(software))
        except InputError as error:
            raise InputError(f"{error} {remedy}") from None
        if config.transformer_impl == "local":
            return local, []
        scores = ", which store the attention scores" if request.script else ""
        return local, [
            f"The trace ran Megatron's local layers{scores}, and not Transformer Engine's. {remedy}"
        ]
    notes = [STANDIN_KERNELS]
    nearest = with_standins(request.job, software, config)
    if lacking := config.changes(nearest):
        notes.append(f"The trace ran without your {', '.join(lacking)}, for lack of a stand-in.")
    if config.tp_comm_overlap or config.moe_token_dispatcher_type == "flex":
        notes.append(
            "The buffers of tp_comm_overlap and DeepEP lie outside PyTorch, so their size is predicted."
        )
    if nearest.cuda_graph_impl != "none":
        notes.append("The trace ran without CUDA graphs, so it leaves out the memory that they keep.")
    return nearest.but(cuda_graph_impl="none", cuda_graph_modules=None), notes


def _run(trial: TrialRequest, script: Program | None) -> RankReport:
    rank = trial.meta_rank
    with tempfile.TemporaryDirectory(prefix="autotune-") as name:
        write_request(folder := Path(name), trial)
        program = trial_program(trial, folder, script)
        try:
            run_rank(program, trial, folder, TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise AutotuneError(f"The trace did not finish in {TIMEOUT_S} s.") from None
        printed = (folder / LOG_FILE).read_text(errors="replace")
        if report := read_record(RankReport, report_path(folder, rank)):
            return report
        error = read_record(RankError, error_path(folder, rank))
    failure = diagnose(Evidence(log=printed, errors={rank: error})).failure if error else None
    if failure and failure.cause == "environment":
        raise AutotuneError(f"The trace cannot run here: {program.redactor.printed(failure.message)}")
    said = program.redactor.printed(error.traceback if error else printed).strip().splitlines()[-4:]
    raise AutotuneError(
        "The code does not run on meta tensors, which have no values. A study still measures it.\n"
        + "\n".join(f"  {line[:300]}" for line in said)
    )
