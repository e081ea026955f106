"""Checks that a config is safe to train on: it matches a plain config, and can save and load."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config, knob_names
from autotune.predictor.predict import predict_config
from autotune.records.result import Failure, Rehearsal, Result, divergence
from autotune.records.study import Check, Setup, Trial
from autotune.space.precision import ACCUMULATION, at_full_precision, lowered
from autotune.space.rules import violations
from autotune.space.script_limits import SAFE_KNOBS
from autotune.space.space import AUTO
from autotune.study import resume_check
from autotune.study.checkpoint import SKIPPED_BY_USER, load_warning
from autotune.study.trial_spec import TrialSpec, check_job
from autotune.trainers.registry import adapter_of
from autotune.units import format_count, format_gib

NUMERICS = "loss and gradient norm"
REAL_DEPTH = "gradient at the real global batch"
REHEARSALS = ("evaluation", "checkpoint save", "checkpoint load")
# Rounding stays well within these. Training on weights that are one step stale exceeds them severalfold.
LOSS_TOLERANCE = 0.01
GRAD_NORM_TOLERANCE = 0.10
# The tolerance between 16-bit and fp32 gradients on the same weights. docs/checks.md has the measurements.
ACCUMULATION_TOLERANCE = 0.005


def plain_config(setup: Setup, subject: Config) -> Config:
    """Returns the simplest config that runs the subject's kernels and is predicted to fit on the GPU."""
    job = check_job(setup.job, subject)
    simplest = Config(**{name: getattr(subject, name) for name in knob_names("kernels")})
    if job.lora or job.model.hybrid:  # Ungrouped, experts would have other adapters. A hybrid's are grouped.
        simplest = simplest.but(moe_grouped_gemm=subject.moe_grouped_gemm)
    if job.fine_tunes and job.packed:  # A loader may pack each micro batch, so its size decides the rows.
        simplest = simplest.but(micro_batch_size=subject.micro_batch_size)
    layout = simplest.but(**{name: getattr(subject, name) for name in knob_names("layout")})
    layout = layout.but(virtual_pipeline_model_parallel_size=None)
    split = layout.but(sequence_parallel=subject.sequence_parallel)
    lean = split.but(**{knob.name: knob.lean[0] for knob in KNOBS.values() if knob.lean not in ((), AUTO)})
    simpler: Sequence[Config] = (simplest, layout, split)
    if setup.model_is_unknown:  # the script's own layers may be wrong under another layout
        split = subject.but(**{name: KNOBS[name].default for name in SAFE_KNOBS})
        simpler, lean = (split,), split.but(**{name: getattr(lean, name) for name in SAFE_KNOBS})
    for config in (*simpler, lean):
        # In fp8 or fp4, a single sequence can be an illegal number of tokens.
        for own in (config, config.but(micro_batch_size=subject.micro_batch_size)):
            if _runs(setup, job, own):
                return own
    lowering = [name for name, knob in KNOBS.items() if knob.numerics == "lower precision"]
    return lean.but(**{name: getattr(subject, name) for name in lowering})


def _runs(setup: Setup, job: Job, config: Config) -> bool:
    if violations(job, setup.software, config):
        return False
    needs_gib = predict_config(job, config, setup.software).peak_memory_gib
    return needs_gib <= max(setup.budget.memory_gib, 0.9 * job.gpu.memory_gib)


def fp32_twin(setup: Setup, subject: Config) -> Config | None:
    """Returns the config with fp32 gradients to compare a 16-bit one with, if such a config fits."""
    if ACCUMULATION not in lowered(subject):
        return None
    twins = (at_full_precision(subject), plain_config(setup, subject))
    return next((c for c in twins if not c.lowers_precision and _runs(setup, setup.job, c)), None)


def pending_checks(
    setup: Setup, trials: Sequence[Trial], subject: Config, baseline: Config | None = None
) -> list[TrialSpec]:
    """Returns the check trials that `subject` still needs. A proxy is not the real job, so it gets none."""
    if setup.measure_on:
        return []
    batch = check_job(setup.job, subject).global_batch_size
    pairs = {batch: plain_config(setup, subject)}
    if twin := fp32_twin(setup, subject):
        pairs.setdefault(setup.job.global_batch_size, twin)
    wanted = []
    for size, reference in pairs.items():
        own, other = _check_trials(setup, trials, subject, size)
        spec = TrialSpec(subject, "check", subject=subject, whole_batch=size != batch)
        skipped = own and any(rehearsal.skipped == SKIPPED_BY_USER for rehearsal in own.result.rehearsals)
        if own is None or (skipped and setup.checkpoint):
            wanted.append(spec)
        if other is None and reference != subject:
            wanted.append(replace(spec, config=reference))
    if baseline and _checkpoint_error(setup, trials, subject) and not _own_check(setup, trials, baseline):
        wanted.append(TrialSpec(baseline, "check", subject=baseline))  # to see whether it does any better
    return wanted


def check_results(
    setup: Setup, trials: Sequence[Trial], subject: Config, baseline: Config | None = None
) -> tuple[list[Check], Failure | None]:
    """Returns every check of `subject`, tried or not, and the failure that disqualifies it, if any."""
    checks, failure = _training_checks(setup, trials, subject)
    if failure:
        return checks, failure
    error = _checkpoint_error(setup, trials, subject)
    if error and baseline and _restores(_own_check(setup, trials, baseline)):
        message = f"The baseline saves and loads a checkpoint, but this config does not. {error}"
        return checks, Failure(cause="cannot_resume", message=message)
    if resumed := resume_check.result(setup, trials, subject):
        checks.append(resumed)
        if resumed.status == "failed":
            return checks, Failure(cause="cannot_resume", message=resumed.detail)
    return checks, None


def _own_check(setup: Setup, trials: Sequence[Trial], subject: Config) -> Trial | None:
    """Returns the trial in which the subject rehearsed an evaluation and a checkpoint."""
    return _check_trials(setup, trials, subject, check_job(setup.job, subject).global_batch_size)[0]


def _checkpoint_error(setup: Setup, trials: Sequence[Trial], subject: Config) -> str | None:
    """Returns the error that the subject hit when it saved or loaded a checkpoint, if any."""
    own = _own_check(setup, trials, subject)
    for rehearsal in own.result.rehearsals if own else ():
        if rehearsal.error and rehearsal.name != "evaluation" and not _spares_production(setup, rehearsal):
            return f"In the {rehearsal.name}: {rehearsal.error}"
    return None


def _restores(trial: Trial | None) -> bool:
    rehearsals = trial.result.rehearsals if trial else ()
    return any(r.name == "checkpoint load" and not (r.error or r.skipped) for r in rehearsals)


def _training_checks(
    setup: Setup, trials: Sequence[Trial], subject: Config
) -> tuple[list[Check], Failure | None]:
    own, plain = _check_trials(setup, trials, subject, check_job(setup.job, subject).global_batch_size)
    if own is None:
        reason = "It did not run." if setup.runs_trials else "Nothing ran: the figures are predicted."
        return [_check(subject, name, "not tried", reason) for name in (NUMERICS, *REHEARSALS)], None
    if failure := own.result.failure:
        return [_check(subject, "check run", "failed", failure.message)], failure
    numerics = _compare(setup, own, plain)
    checks = [numerics, *_rehearsals(setup, own)]
    if numerics.status == "failed":
        return checks, Failure(cause="bad_numerics", message=numerics.detail)
    if ACCUMULATION in lowered(subject):
        checks.append(real_depth := _compare_at_real_depth(setup, trials, subject))
        if real_depth.status == "failed" and ACCUMULATION not in setup.lowered_by_user:
            return checks, Failure(cause="bad_numerics", message=real_depth.detail)
    for rehearsal in own.result.rehearsals:
        if _disqualifies(setup, subject, rehearsal):
            return checks, Failure(
                cause="out_of_memory", message=f"In the {rehearsal.name}: {rehearsal.error}"
            )
    return checks, None


def _ran_out(rehearsal: Rehearsal) -> bool:
    """Says whether the rehearsal ran out of GPU memory.

    Only the GPU's allocator counts. "CUDA error: out of memory" here is a failure to pin host memory.
    """
    return "CUDA out of memory" in (rehearsal.error or "")


def _spares_production(setup: Setup, rehearsal: Rehearsal) -> bool:
    """Says whether a load ran out of memory where the user's trainer would need less than a trial."""
    loads_in_less = not adapter_of(setup.target).doubles_moments_on_load
    return loads_in_less and rehearsal.name == "checkpoint load" and _ran_out(rehearsal)


def _disqualifies(setup: Setup, subject: Config, rehearsal: Rehearsal) -> bool:
    # If the load was predicted to run out of memory, no other config would do better.
    foreseen = rehearsal.name == "checkpoint load" and load_warning(setup, subject)
    return _ran_out(rehearsal) and not foreseen and not _spares_production(setup, rehearsal)


def _check_trials(
    setup: Setup, trials: Sequence[Trial], subject: Config, batch: int
) -> tuple[Trial | None, Trial | None]:
    """Returns the subject's own check at this global batch, and the run that it is compared with."""
    checks = {
        trial.config == subject: trial
        for trial in trials
        if trial.subject == subject
        and trial.conclusive
        and trial.saves is trial.loads is None
        and (trial.job or check_job(setup.job, subject)).global_batch_size == batch
    }
    return checks.get(True), checks.get(False)


def _check(subject: Config, name: str, status: str, detail: str) -> Check:
    return Check.model_validate({"config": subject, "name": name, "status": status, "detail": detail})


def _compare(setup: Setup, own: Trial, plain: Trial | None) -> Check:
    if plain is None and plain_config(setup, own.config) == own.config:
        return _check(
            own.config, NUMERICS, "passed", "This is the plain config, and it applied every update."
        )
    if plain is None or plain.result.failure:
        why = plain.result.failure.message if plain and plain.result.failure else "It did not run."
        return _check(own.config, NUMERICS, "not tried", f"There is no plain run to compare with. {why}")
    steps = min(len(own.result.losses), len(plain.result.losses))
    depth = own.config.micro_batches(check_job(setup.job, own.config))
    loss, norm = divergence(own.result, plain.result)
    agrees = _tolerable(loss, norm)
    if agrees and not _lag_would_show(plain.result):
        detail = "It matches the plain run, but the loss changed too slowly to reveal stale weights."
        return _check(own.config, NUMERICS, "not tried", detail)
    detail = (
        f"Over {steps} steps of {_micro_batches(depth)}, on the same weights and data, the loss is "
        f"{'within' if agrees else 'up to'} {loss:.2%} and the gradient norm {norm:.1%} "
        f"{'of' if agrees else 'away from'} `{plain.config}`."
    )
    return _check(own.config, NUMERICS, "passed" if agrees else "failed", detail)


def _micro_batches(count: int) -> str:
    return format_count(count, "micro batch", "micro batches")


def _compare_at_real_depth(setup: Setup, trials: Sequence[Trial], subject: Config) -> Check:
    """Checks a step at the real global batch, where small gradients round away in a 16-bit sum."""
    own, twin = _check_trials(setup, trials, subject, setup.job.global_batch_size)
    if own is None or twin is None or twin.config.lowers_precision:
        why = "It did not run." if fp32_twin(setup, subject) else "Nothing with fp32 gradients fits."
        return _check(subject, REAL_DEPTH, "not tried", why)
    if failure := own.result.failure or twin.result.failure:
        return _check(subject, REAL_DEPTH, "not tried", failure.message)
    gap = own.result.grad_norms[0] / max(twin.result.grad_norms[0], 1e-12) - 1
    detail = (
        f"With {_micro_batches(subject.micro_batches(setup.job))} added up in {setup.job.dtype}, the first "
        f"gradient's norm is {gap:+.2%} from that of `{twin.config}`."
    )
    return _check(subject, REAL_DEPTH, "passed" if abs(gap) <= ACCUMULATION_TOLERANCE else "failed", detail)


def _tolerable(loss_gap: float, norm_gap: float) -> bool:
    return loss_gap <= LOSS_TOLERANCE and norm_gap <= GRAD_NORM_TOLERANCE


def _lag_would_show(plain: Result) -> bool:
    """Says whether the plain run would fail the comparison with itself, shifted by one step."""
    ahead = plain.but(losses=plain.losses[1:], grad_norms=plain.grad_norms[1:])
    return not _tolerable(*divergence(ahead, plain))


def _rehearsals(setup: Setup, own: Trial) -> Iterator[Check]:
    done = {rehearsal.name: rehearsal for rehearsal in own.result.rehearsals}
    for name in REHEARSALS:
        rehearsal = done.get(name)  # type: ignore[call-overload]
        if rehearsal is None:
            yield _check(own.config, name, "not tried", f"See {own.folder}/trial.log for the reason.")
        elif rehearsal.skipped:
            yield _check(own.config, name, "not tried", rehearsal.skipped)
        elif rehearsal.error:
            yield _check(own.config, name, "failed", rehearsal.error)
        elif (peak := rehearsal.peak_memory_gib or 0) > setup.budget.memory_gib:
            detail = f"It ran, but its peak of {format_gib(peak)} is over the budget."
            yield _check(own.config, name, "failed", detail)
        else:
            yield _check(own.config, name, "passed", f"Peak {format_gib(peak)}.")
