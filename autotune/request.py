"""Resolves the flags that describe a job into a checked `Request`."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.resources import Resources
from autotune.cluster.selection import select_resources
from autotune.cluster.settings import performance_settings
from autotune.errors import InputError
from autotune.job.data_file import read_documents
from autotune.job.documents import Documents
from autotune.job.job import Job
from autotune.job.loading import check_gpu_count, load_model, make_job
from autotune.job.lora import Lora, linear_modules, make_lora
from autotune.knobs.config import Config
from autotune.logs.comparison import Comparison
from autotune.models.model import Model
from autotune.models.presets import Preset
from autotune.options import DEFAULT_BUDGET, Options
from autotune.predictor.predict import predict_config
from autotune.records.logged import LoggedRun
from autotune.records.result import Budget
from autotune.run_source import read_source
from autotune.search.request import Request
from autotune.space.rules import check_config
from autotune.space.space import parse_fixes
from autotune.trainers.builtin.adapter import UNSUPPORTED_KNOBS, check_trainable, trial_rules
from autotune.trainers.export import read_baseline
from autotune.trainers.registry import adapter_of
from autotune.trainers.user_run import UserRun
from autotune.units import GIB, parse_size

if TYPE_CHECKING:
    from autotune.capture.script import UserScript


def resolve(options: Options, default_gpus: int | None = None) -> Request:
    """A flag overrides what the `--from` file or the launch command says."""
    fixed = parse_fixes(options.fix or ())
    source = read_source(options)
    script, run = source.script, source.run
    usual = _usual(options, run)
    completed = options if run is None else _completed(options, run)
    if completed.gpus is None:
        completed = replace(completed, gpus=default_gpus)
    job, resources = _place(completed, usual, run, script)
    if source.why_no_trials and resources.backend != "predict":
        raise source.why_no_trials
    documents, data_notes = _documents(options, job, run)
    packed = options.packed or bool(run and run.packed)
    job = Job.parse(dict(job, lora=_lora(options, job.model, run), packed=packed, documents=documents))
    users_config = run.config if run else None
    if options.baseline:
        users_config = _read_baseline(Path(options.baseline).expanduser(), job, users_config)
    checkpoint = None if options.new_run else source.checkpoint
    request = Request(
        options=options,
        job=job,
        resources=resources,
        software=resources.software,
        budget=_budget(job, resources, options),
        fixed=fixed,
        usual_batch=None if completed.global_batch_size else usual.global_batch_size,
        users_config=users_config,
        trainer=run.trainer if run else None,
        user_arguments=run.arguments if run else (),
        extra_rules=(run.rules,) if run else (),
        checkpoint=checkpoint and checkpoint.but(lora=_lora(Options(), job.model, run)),
        warnings=(*(run.warnings if run else _model_warnings(job.model)), *data_notes, *_lora_warnings(job)),
    )
    request = _for_script(request, script) if script else _for_builtin_trainer(request)
    request = request.drop_unsupported_knobs(resources.software)
    return _with_log(request, run, source.logged) if run and source.logged else request


def _with_log(request: Request, run: UserRun, logged: LoggedRun) -> Request:
    """A log is evidence only about the job that wrote it."""
    job = request.job
    theirs = (run.own_gpus or job.gpus, run.seq_length, run.global_batch_size, run.precision, run.optimizer)
    ours = (job.gpus, job.seq_length, job.global_batch_size, job.precision_name, job.optimizer)
    if theirs != ours or job.lora != run.lora or job.packed != run.packed:
        died = " That run ran out of memory." if logged.out_of_memory else ""
        return request.with_warning(
            f"Your flags change the job, so the log's own figures are not used.{died}"
        )
    return replace(
        request, log=Comparison(logged, job, run.config, predict_config(job, run.config, request.software))
    )


def _for_script(request: Request, script: "UserScript") -> Request:
    """Returns the request with the user's script as the code that trials run."""
    runs_trials = request.resources.backend != "predict"
    if script.lacks and runs_trials:
        raise InputError("\n  ".join(["Trials cannot run yet.", *script.lacks]))
    # A prediction is for other machines than this one, so only the variables that the script sets count.
    inherited = dict(os.environ) if runs_trials else {}
    return replace(
        request,
        script=script.record,
        program=replace(script.program, python=script.interpreter.python),
        trainer=script.record.trainer,
        env=performance_settings({**inherited, **script.program.env}),
    )


def _for_builtin_trainer(request: Request) -> Request:
    """Returns the request with the built-in trainer's limits, if any trial is going to run."""
    if request.resources.backend == "predict":
        return request
    check_trainable(request.job, request.software)
    defaults = adapter_of(request.target).default_env if request.software.device == "cuda" else {}
    return replace(
        request.ignoring(UNSUPPORTED_KNOBS),
        extra_rules=(*request.extra_rules, trial_rules()),
        env=performance_settings({**defaults, **os.environ}),
    )


def _model_warnings(model: Model) -> tuple[str, ...]:
    if not model.unexpressed:
        return ()
    return (
        f"Predictions and trials leave out {model.name}'s {model.unexpressed}. "
        "Only an export that overrides your own recipe, such as Bridge's, can keep that.",
    )


def _lora(options: Options, model: Model, run: UserRun | None) -> Lora | None:
    if not (run and run.lora):
        return make_lora(model, options.lora_rank, options.lora_targets)
    rank = run.lora.rank if options.lora_rank is None else options.lora_rank
    lora = make_lora(model, rank, options.lora_targets or run.lora.targets)
    return lora and run.lora.but(rank=lora.rank, targets=lora.targets)


def _lora_warnings(job: Job) -> tuple[str, ...]:
    present = linear_modules(job.model) if job.lora else []
    absent = [name for name in (job.lora.targets if job.lora else ()) if name not in present]
    if not absent:
        return ()
    return (f"{job.model.name} has no {' or '.join(absent)} to adapt. It has {', '.join(present)}.",)


def _documents(options: Options, job: Job, run: UserRun | None) -> tuple[Documents | None, tuple[str, ...]]:
    """Returns the documents' lengths, and what the user should know about them."""
    mean = options.mean_length
    if options.data is not None:
        if mean is not None:
            raise InputError("--data and --mean-length both give the documents' lengths. Keep one.")
        documents, note = read_documents(Path(options.data).expanduser(), proteins=job.model.family == "esm2")
        return documents, (note,)
    if mean is None and run and run.data_file and run.data_file.is_file():
        with suppress(InputError):  # The script's loader may read a format that autotune does not.
            documents, note = read_documents(run.data_file, proteins=job.model.family == "esm2")
            return documents, (note,)
    if mean is None:
        return run.documents if run else None, ()
    if not 1 <= mean <= job.seq_length:
        raise InputError(
            f"--mean-length must be from 1 to the sequence length of {job.seq_length:,}, not {mean:,}. "
            "Longer documents are cut to the sequence length, so give their mean after that."
        )
    return (Documents(lengths=(round(mean),)) if round(mean) < job.seq_length else None), ()


def _read_baseline(path: Path, job: Job, of_run: Config | None) -> Config:
    """Reads a --baseline file. The run's held knobs keep their values, unless the file sets them."""
    config = read_baseline(path, job)
    return config.but(**of_run.held | config.held) if of_run else config


def _completed(options: Options, run: UserRun) -> Options:
    known = {
        name: getattr(run, name)
        for name in ("gpus", "gpus_per_node", "global_batch_size", "optimizer", "precision")
    }
    return replace(
        options, **{name: value for name, value in known.items() if getattr(options, name) is None}
    )


def _usual(options: Options, run: UserRun | None) -> Preset:
    if run:
        return Preset(run.model, run.seq_length, run.global_batch_size)
    if options.model is None:
        raise InputError(
            "Name a model with --model, like --model esm2-15b, "
            "or give your own launch command after `--`, or your run's arguments with --from."
        )
    return load_model(str(options.model))


def _place(
    options: Options, usual: Preset, run: UserRun | None, script: "UserScript | None"
) -> tuple[Job, Resources]:
    if options.gpus is None:
        raise InputError("Say how many GPUs the run uses, like --gpus 8.")
    check_gpu_count(options.gpus, "--gpus")
    if options.gpus_per_node is not None:
        check_gpu_count(options.gpus_per_node, "--gpus-per-node")

    backend = options.backend.lower()
    interpreter = script and script.interpreter
    if interpreter is None and backend != "predict":
        interpreter = choose_interpreter(options.python)
    gpus = options.fewer_gpus(options.gpus) or options.gpus
    resources = select_resources(backend, gpus, options.gpu_type, options.gpus_per_node, interpreter)
    per_node = options.gpus_per_node or resources.gpus_per_node
    if gpus < options.gpus and not options.gpus_per_node and per_node == gpus:
        # The trials may use only part of a node, so they do not reveal its size.
        per_node = options.gpus if resources.backend == "cpu" else None
    if run and run.gpu and options.gpu_type is None and resources.backend == "predict":
        resources = replace(resources, gpu=run.gpu, assumed_software=run.software or resources.software)
    if options.vocab_size is not None:
        model = Model.parse(usual.model.model_dump() | {"vocab_size": options.vocab_size})
        usual = usual._replace(model=model)
    job = make_job(
        usual,
        options.gpus,
        gpu_type=resources.gpu,
        gpus_per_node=per_node,
        seq_length=options.seq_length,
        global_batch_size=options.global_batch_size,
        optimizer=options.optimizer or "adam",
        precision=options.precision or "bf16",
    )
    resources.check_job(job, builtin_trainer=script is None)
    return job, resources


def _budget(job: Job, resources: Resources, options: Options) -> Budget:
    host, limit = options.host_memory_budget, resources.host_memory_gib and resources.host_memory_gib * GIB
    if limit and options.fewer_gpus(job.gpus):  # unlike a proxy, the full job will not share its nodes
        limit *= resources.slots / len({slot.nodes for slot in resources.places})
    host_gib = parse_size(host or DEFAULT_BUDGET, whole=limit) / GIB if host or limit else None
    return Budget(
        memory_gib=job.budget_gib(options.memory_budget or DEFAULT_BUDGET), host_memory_gib=host_gib
    )


def config_to_predict(request: Request) -> Config:
    """Returns the user's config or the defaults, with --fix applied. Raises `InputError` if it is illegal."""
    config = request.runnable_config(**request.fixed)[0] or Config(**request.fixed)
    check_config(request.job, request.software, config)
    return config
