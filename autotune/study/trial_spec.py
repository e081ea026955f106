"""Describes what a study wants from one trial, and turns that into the steps that ranks run.

A `TrialSpec` gives the purpose, and any executor takes it. A `TrialRequest` is what real ranks are sent.
"""

import math
from dataclasses import dataclass

from autotune.job.job import Job
from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import KNOBS, Config
from autotune.predictor.predict import predict_config
from autotune.projection.proxy import shape_changes
from autotune.records.protocol import TrialRequest
from autotune.records.study import Role, Setup
from autotune.study.checkpoint import why_no_checkpoint
from autotune.trainers.registry import adapter_of

# The first step has no overlap and no optimizer state, and kernels are still compiled in the next two.
WARMUP_STEPS = 3
TIMED_PAIRS = 3
STEADY_PAIR_S = 2.0  # a longer pair averages out its own jitter, so one fewer is timed
CHECK_STEPS = 8
# The first step after a load uses only the weights, so damage to the optimizer's state shows only later.
STEPS_BEFORE_SAVE, RESUMED_STEPS = 4, 3
# The two step lengths differ by about this much work, so that the slope stands clear of jitter.
LEAST_CONTRAST_S = 1.0
MOST_CONTRAST = 8  # the most extra micro batches, however quick they are
# A repeat times whole steps for about this long.
REPEAT_S = 30.0


@dataclass(frozen=True)
class TrialSpec:
    config: Config
    role: Role
    give_up_above_s: float | None = None  # the trial may end early once its step is clearly slower than this
    job: Job | None = None  # a proxy's job, to run in place of the study's
    subject: Config | None = None  # the config that a check validates
    whole_batch: bool = False  # whether a check runs one step at the real global batch, not small ones
    fresh: bool = False  # whether it needs new processes
    saves: CheckpointFormat | None = None  # the format in which a resume check saves a checkpoint
    loads: int | None = None  # the number of the trial whose checkpoint a resume check loads

    @property
    def tests_resume(self) -> bool:
        return self.saves is not None or self.loads is not None


def _group_size(config: Config) -> int:
    """Interleaving runs micro batches in groups, so a shortened step is a whole number of them."""
    if not config.virtual_pipeline_model_parallel_size:
        return 1
    return config.microbatch_group_size_per_vp_stage or config.pipeline_model_parallel_size


def shortest_step(job: Job, config: Config) -> int:
    """Returns the fewest micro batches that reach the pipeline's steady state, and so its peak memory."""
    stages = config.pipeline_model_parallel_size
    if config.cuda_graph_impl == "full_iteration" or (config.cuda_graph_impl != "none" and stages > 1):
        return config.micro_batches(job)  # graphs are recorded in the order of a whole step
    steady = 2 * _group_size(config) if config.virtual_pipeline_model_parallel_size else stages + 1
    if config.defer_embedding_wgrad_compute:  # each deferred micro batch adds to the peak
        deferred = config.wgrad_deferral_limit or config.micro_batches(job)
        steady = max(steady, math.ceil((deferred + 1) / _group_size(config)) * _group_size(config))
    return min(steady, config.micro_batches(job))


def trial_job(setup: Setup, spec: TrialSpec) -> Job:
    """Returns the job that the trial runs."""
    if spec.subject is None:
        return spec.job or setup.job
    job = check_job(setup.job, spec.subject)
    if spec.tests_resume:  # both configs must divide its batch
        assert setup.saved_under
        batch = math.lcm(job.global_batch_size, check_job(setup.job, setup.saved_under).global_batch_size)
        return job.but(global_batch_size=min(batch, setup.job.global_batch_size))
    return job.but(global_batch_size=setup.job.global_batch_size) if spec.whole_batch else job


def request_for(setup: Setup, spec: TrialSpec) -> TrialRequest:
    job, config = trial_job(setup, spec), spec.config
    whole = config.micro_batches(job)
    # Fine-grained offload learns its micro batches in the first step, and never offloads any further one.
    short = whole if config.fine_grained_activation_offloading else shortest_step(job, config)
    step_s = predict_config(job, config, setup.software).step_time_s
    request = TrialRequest(
        job=job,
        config=config,
        software=setup.software,
        shape=shape_changes(setup.job.model, job.model) if spec.job else {},
        seed=setup.seed,
        warmup_steps=(short,) * WARMUP_STEPS,
        timed_steps=(whole,) * (2 * TIMED_PAIRS - 1),
        give_up_above_s=spec.give_up_above_s,
    )
    if spec.whole_batch:  # the first step rounds worst, since its micro batches' gradients agree most
        return request.but(seed=0, warmup_steps=(), timed_steps=(whole,), profile=False, measure_memory=False)
    if spec.tests_resume:
        assert setup.resume and setup.resume.checkpoint
        return request.but(
            seed=0,
            warmup_steps=(whole,) * STEPS_BEFORE_SAVE if spec.saves else (),
            timed_steps=(whole,) * RESUMED_STEPS,
            profile=False,
            measure_memory=False,
            save_after=STEPS_BEFORE_SAVE if spec.saves else None,
            checkpoint_format=setup.resume.checkpoint.format,
        )
    if spec.subject:
        under_test = config == spec.subject
        return request.but(
            seed=0,  # a check and its plain run may come from commands with different seeds
            warmup_steps=(whole,) * WARMUP_STEPS,
            timed_steps=(whole,) * (CHECK_STEPS - WARMUP_STEPS),
            profile=False,
            measure_memory=under_test,
            rehearse=under_test,
            why_no_checkpoint=why_no_checkpoint(setup, config),
        )
    if spec.role == "repeat":
        steps = min(max(round(REPEAT_S / step_s), 1), 2 * TIMED_PAIRS - 1)
        return request.but(timed_steps=(whole,) * steps, profile=False, measure_memory=spec.fresh)
    group = _group_size(config)
    extra = max(4, short, min(LEAST_CONTRAST_S / (step_s / whole), MOST_CONTRAST))
    long = short + math.ceil(extra / group) * group
    pairs = TIMED_PAIRS - 1 if step_s * (short + long) / whole > STEADY_PAIR_S else TIMED_PAIRS
    return request if whole <= short + long else request.but(timed_steps=(short, long) * pairs)


def can_stay(request: TrialRequest, setup: Setup) -> bool:
    """Says whether the trial leaves its processes fit for another.

    A rehearsal may end with a rank stuck in a collective, and Megatron remembers a checkpoint that it has
    loaded. Some trainers shut their process group down when they leave their loop.
    """
    reusable = setup.script is None or adapter_of(setup.script.trainer).can_reuse_processes
    return reusable and not (request.rehearse or request.checkpoint_format or _leaves_state(request.config))


def runs_apart(setup: Setup, config: Config, other: Config) -> bool:
    """Says whether a trial of `other` needs new processes after one of `config`."""
    other_variables = setup.software.device == "cuda" and config.env(setup.job) != other.env(setup.job)
    return other_variables or _leaves_state(config)


def _leaves_state(config: Config) -> bool:
    return any(value in KNOBS[name].outlives_trial for name, value in config.changes().items())


def check_job(job: Job, subject: Config) -> Job:
    """Returns the job with a small global batch that both `subject` and any plain config divide.

    Dropout is off, since its random masks change with the layout.
    """
    batch = subject.data_parallel_size(job) * subject.micro_batch_size * shortest_step(job, subject)
    if job.global_batch_size % job.gpus == 0:
        batch = math.lcm(batch, job.gpus)
    model = job.model.but(hidden_dropout=0.0, attention_dropout=0.0)
    return job.but(model=model, global_batch_size=min(batch, job.global_batch_size))


def longest_step_s(request: TrialRequest) -> float:
    """Returns the predicted seconds of the longest step that the request times."""
    return predicted_step_s(request, max(request.timed_steps))


def predicted_step_s(request: TrialRequest, micro_batches: int) -> float:
    job, config = request.job, request.config
    batch = micro_batches * config.micro_batch_size * config.data_parallel_size(job)
    return predict_config(job.but(global_batch_size=batch), config, request.software).step_time_s
