"""Studies whose trials are answered by a script, to put the study's own logic in situations on demand."""

from contextlib import closing
from pathlib import Path

from autotune.cluster.resources import Resources
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.options import Options
from autotune.predictor.predict import predict_config
from autotune.records.result import Budget, Failure, Rehearsal, Result
from autotune.records.study import Setup, Study
from autotune.search.problem import SearchProblem
from autotune.search.request import Request
from autotune.search.sampler import GuidedSampler
from autotune.space.candidates import Candidates
from autotune.space.legal import legal_configs
from autotune.space.space import Space
from autotune.storage.journal import Journal
from autotune.storage.params import searched_knobs
from autotune.study.checks import REHEARSALS
from autotune.study.confirm import confirm
from autotune.study.executor import Executor
from autotune.study.projected import ProjectedExecutor
from autotune.study.recommendation import conclude
from autotune.study.scheduler import Scheduler
from autotune.study.search_loop import search

JOB = make_job("esm2-15b", 8, global_batch_size=256)
SPACE = Space(
    "small",
    {
        "tensor_model_parallel_size": (2, 4, 8),
        "pipeline_model_parallel_size": (1, 2, 4),
        "micro_batch_size": (1, 2, 4, 8),
        "sequence_parallel": (True,),
        "recompute_granularity": (None, "full"),
        "recompute_method": ("uniform",),
        "recompute_num_layers": (1,),
        "grad_reduce_in_fp32": "auto",
        "overlap_grad_reduce": (True,),
    },
)


def problem(space=SPACE, budget_gib=72.0, baseline=None, job=JOB, host_gib=None, **options):
    budget = Budget(memory_gib=budget_gib, host_memory_gib=host_gib)
    table = legal_configs(job, Software(), space).table
    request = Request(
        options=Options(memory_budget=f"{budget_gib}GiB", **options),
        job=job,
        resources=Resources(backend="cuda", gpu=job.gpu),
        software=Software(),
        budget=budget,
        users_config=baseline,
    )
    setup = Setup(
        job=job,
        backend="cuda",
        software=Software(),
        budget=budget,
        baseline_is_users=bool(baseline),
        search_id=str(budget_gib),
        candidates=len(table),
    )
    return SearchProblem(
        request=request,
        setup=setup,
        candidates=Candidates.predict(table, budget),
        in_space=lambda config: table.find(config) is not None,
        folder=options.get("out", Path()),
    )


def as_predicted(spec, speed=1.0, memory=1.0):
    """A healthy measurement: the prediction times these factors. Past the card's size, out of memory."""
    result = predict_config(JOB, spec.config, Software()).result().but(evidence="measured", backend="cuda")
    if result.memory * memory > JOB.gpu.memory_gib:
        return failed("out_of_memory")
    return result.but(
        device=JOB.gpu_type,
        tokens_per_s_per_gpu=result.speed * speed,
        peak_memory_gib=result.memory * memory,
        losses=(3.5, 3.0, 2.5),
        grad_norms=(4.0, 3.0, 2.0),
        rehearsals=tuple(Rehearsal(name=name, peak_memory_gib=30.0) for name in REHEARSALS),
    )


def failed(cause, message="scripted"):
    return Result(evidence="measured", backend="cuda", failure=Failure(cause=cause, message=message))


class ScriptedExecutor(Executor):
    def __init__(self, setup, answer, slots=1):
        super().__init__(setup)
        self.answer, self.slots = answer, slots

    def evaluate(self, number, spec):
        return self.answer(spec)


def run(answer, of=None, *, trials=16, slots=1, sampler=None, confirming=True, path=None) -> Study:
    of = of or problem()
    executor = ScriptedExecutor(of.setup, answer, slots)
    journal = Journal(path, of.setup, searched_knobs(of.candidates.table, of.baseline()))
    with closing(
        Scheduler(journal, ProjectedExecutor(executor) if of.setup.projects else executor)
    ) as scheduler:
        reason = search(scheduler, sampler or GuidedSampler(of.candidates), of.baseline, trials=trials)
        if confirming:
            confirm(scheduler, of)
    return conclude(of, scheduler.trials, reason, final=not scheduler.stopped_because)
