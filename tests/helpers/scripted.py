"""Studies whose trials are answered by a script, to put the study's own logic in situations on demand."""

from contextlib import closing

from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.predictor.predict import predict_config
from autotune.records.result import Budget, Failure, Rehearsal, Result
from autotune.records.study import Setup, Study
from autotune.search.problem import SearchProblem
from autotune.search.sampler import GuidedSampler
from autotune.space.candidates import Candidates
from autotune.space.legal import legal_configs
from autotune.space.space import Space
from autotune.storage.journal import Journal
from autotune.study.checks import REHEARSALS
from autotune.study.confirm import confirm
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


def problem(space=SPACE, budget_gib=72.0, baseline=None, job=JOB, host_gib=None):
    budget = Budget(memory_gib=budget_gib, host_memory_gib=host_gib)
    table = legal_configs(job, Software(), space).table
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
        setup,
        Candidates.predict(table, budget),
        lambda config: table.find(config) is not None,
        baseline,
        True,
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


class ScriptedExecutor:
    def __init__(self, answer, slots=1):
        self.answer, self.slots, self.specs = answer, slots, []

    def measure(self, number, spec):
        self.specs.append(spec)
        return self.answer(spec), None

    def cancel(self):
        pass


def run(answer, of=None, *, trials=16, slots=1, sampler=None, confirming=True, path=None) -> Study:
    of = of or problem()
    with closing(Scheduler(Journal(path, of.setup), ScriptedExecutor(answer, slots))) as scheduler:
        reason = search(scheduler, sampler or GuidedSampler(of.candidates), of.baseline, trials=trials)
        if confirming:
            confirm(scheduler, of)
    return conclude(of, scheduler.trials, reason, final=not scheduler.stopped_because)
