"""From the flags that describe a job to the checked objects that the commands work with."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.resources import Resources
from autotune.cluster.selection import select_resources
from autotune.cluster.settings import BRIDGE_SETTINGS, performance_settings
from autotune.cluster.slurm import OPTIONS_VARIABLE
from autotune.errors import InputError
from autotune.job.gpus import load_gpu
from autotune.job.job import Job
from autotune.job.loading import check_gpu_count, load_model, make_job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.launch.program import Program
from autotune.models.model import Model
from autotune.models.presets import Preset
from autotune.options import Options
from autotune.records.result import Budget
from autotune.records.resume import Checkpoint
from autotune.records.script import Script
from autotune.space.rules import ExtraRules, check_config, release_held
from autotune.space.space import parse_fixes
from autotune.trainers.builtin import NOT_IN_TRIALS, WHY_NOT, check_trainable
from autotune.units import GIB, parse_duration, parse_size

if TYPE_CHECKING:
    from autotune.capture.script import UserScript
    from autotune.trainers.captured import Captured
    from autotune.trainers.megatron_lm.read_run import UserRun

DEFAULT_BUDGET = "90%"


@dataclass(frozen=True, kw_only=True)
class Request:
    job: Job
    resources: Resources
    software: Software
    budget: Budget
    budget_text: str  # as typed: unlike its bytes, the same on every node
    fixed: dict[str, Any]
    usual_batch: int | None = None  # the model's, where the job's global batch is that rounded for its GPUs
    users_config: Config | None = None  # as they gave it
    # Its held knobs that trials cannot follow, and why.
    ignored: Mapping[str, str] = field(default_factory=dict)
    user_arguments: tuple[str, ...] = ()
    trainer: str | None = None  # the one that those are for
    rules: ExtraRules = field(default_factory=dict)  # what the user's other arguments forbid
    checkpoint: Checkpoint | None = None  # that the answer has to resume
    warnings: tuple[str, ...] = ()
    script: Script | None = None  # that trials run, in place of the built-in trainer
    program: Program | None = None  # how to launch it
    python: str | None = None  # its interpreter, where that is not autotune's own
    env: Mapping[str, str] = field(default_factory=dict)  # the settings that trials run under

    @property
    def held(self) -> dict[str, Any]:
        """The user's values of the held knobs, which every config keeps where it can."""
        own = self.users_config.held if self.users_config else {}
        return {name: value for name, value in own.items() if name not in self.ignored} | self._local_layers

    @property
    def _local_layers(self) -> dict[str, str]:
        """A script has no other layers where Transformer Engine does not run."""
        return {"transformer_impl": "local"} if self.script and not self.software.transformer_engine else {}

    def baseline(self, **changes: Any) -> tuple[Config | None, dict[str, str]]:
        """The user's config as it can run here, and why each held value that it lost had to go."""
        if self.users_config is None:
            return None, {}
        return release_held(self.job, self.software, self._followed().but(**changes), fixed=changes)

    def _followed(self) -> Config:
        return self.as_in_trials(self.users_config or Config())

    def as_in_trials(self, config: Config) -> Config:
        """One of the user's configs, as far as trials follow it."""
        defaults = {name: KNOBS[name].default for name in self.ignored}
        return config.but(**defaults | self._local_layers)

    def on(self, software: Software) -> "Request":
        """Without the user's held values that only other software can run."""
        request = replace(self, software=software)
        if self.users_config is None:
            return request
        if self.script and not software.transformer_engine and self.users_config.transformer_impl != "local":
            why = "Transformer Engine does not run here, so they use Megatron's local layers."
            request = replace(request, ignored={**self.ignored, "transformer_impl": why})
        anywhere = release_held(self.job, Software(), self.users_config, second_round=True)[1]
        here = release_held(self.job, software, request._followed(), second_round=True)[1]
        if self.checkpoint:  # nor those that the checkpoint holds, since no other value would be searched
            needed = self.checkpoint.needs(self.job)
            anywhere |= release_held(self.job, Software(), self.users_config, every=True)[1]
            lost = release_held(self.job, software, request._followed(), every=True)[1]
            here |= {name: why for name, why in lost.items() if name in needed}
        return request.ignoring({name: why for name, why in here.items() if name not in anywhere})

    def ignoring(self, reasons: Mapping[str, str]) -> "Request":
        """Without those of the user's values, unless they are fixed."""
        own = self.users_config.changes().keys() - self.ignored.keys() if self.users_config else set()
        more = {name: why for name, why in reasons.items() if name in own and name not in self.fixed}
        return replace(self, ignored={**self.ignored, **more})

    def notes(self, **changes: Any) -> Iterator[str]:
        """The sentences to announce."""
        yield from self.resources.notes
        yield from self.warnings
        for name, why in self.ignored.items():
            yield f"Trials run without your {name}, which stays in the export. {why}"
        for name, why in self.baseline(**changes)[1].items():
            yield f"The baseline runs without your {name}. {why}"
        if self.job.precision == "fp16":
            yield "In this fp16 run, `bf16-grads` in a config's name stands for fp16 gradients."


def resolve(options: Options, default_gpus: int | None = None) -> Request:
    """Flags win over what the `--from` file says."""
    fixed = parse_fixes(options.fix or ())
    script, captured = _capture(options)
    run = script.run if script else _read_run(options)
    checkpoint = None if options.new_run or run is None else _checkpoint(options, run, captured)
    usual = _usual(options, run)
    completed = options if run is None else _completed(options, run)
    if completed.gpus is None:
        completed = replace(completed, gpus=default_gpus)
    job, resources = _place(completed, usual, run, script)
    if script and script.lacks and resources.backend != "predict":
        raise InputError("\n  ".join(["Trials cannot run yet.", *script.lacks]))
    users_config = run.config if run else None
    if options.baseline:
        users_config = _read_baseline(Path(options.baseline).expanduser(), job, users_config)
    request = Request(
        job=job,
        resources=resources,
        software=resources.software,
        budget=_budget(job, resources, options),
        budget_text="".join((options.memory_budget or DEFAULT_BUDGET).lower().split()),
        fixed=fixed,
        usual_batch=None if completed.global_batch_size else usual.global_batch_size,
        users_config=users_config,
        trainer=run.trainer if run else None,
        user_arguments=run.arguments if run else (),
        rules=run.rules if run else {},
        checkpoint=checkpoint,
        warnings=run.warnings if run else _model_warnings(job.model),
    )
    # A prediction is for other machines than this one, so only what a script sets itself counts.
    inherited: Mapping[str, str] = {} if resources.backend == "predict" else os.environ
    if script:
        warning = script.record.weak_prior_warning
        request = replace(
            request,
            script=script.record,
            program=script.program,
            python=script.interpreter.python,
            warnings=(*request.warnings, *filter(None, [warning])),
        )
    elif resources.backend != "predict":
        request = request.ignoring(dict.fromkeys(NOT_IN_TRIALS, WHY_NOT))
    if resources.backend == "cuda" and not script and (options.target or request.trainer) == "bridge":
        inherited = {**BRIDGE_SETTINGS, **inherited}
    env = performance_settings({**inherited, **(script.program.env if script else {})})
    return replace(request, env=env).on(resources.software)


def _model_warnings(model: Model) -> tuple[str, ...]:
    if not model.unexpressed:
        return ()
    return (
        f"Predictions and trials leave out {model.name}'s {model.unexpressed}. "
        "Only an export that overrides your own recipe, such as Bridge's, can keep that.",
    )


def _capture(options: Options) -> "tuple[UserScript, Captured] | tuple[None, None]":
    if not options.command:
        return None, None
    from autotune.capture.run import capture
    from autotune.capture.script import user_script

    if options.model is not None or options.from_file:
        raise InputError("Your command holds the model already. Leave out --model and --from.")
    if options.gpus is not None:
        check_gpu_count(options.gpus, "--gpus")
    command = shlex.split(options.command) if isinstance(options.command, str) else list(options.command)
    named = choose_interpreter(options.python) if options.python else None
    timeout_s = parse_duration(options.startup_timeout) if options.startup_timeout else None
    captured = capture(
        command,
        python=named and (named.python or sys.executable),
        gpus=options.gpus,
        timeout_s=timeout_s,
        run_setup=options.run_setup,
    )
    script = user_script(command, captured, options.gpus, options.vocab_size)
    if named:
        script = script._replace(interpreter=script.interpreter._replace(python=named.python))
    return script._replace(record=script.record.but(seq_length=script.run.seq_length)), captured


def _checkpoint(options: Options, run: "UserRun", captured: "Captured | None") -> Checkpoint | None:
    from autotune.trainers.read_checkpoint import checkpoint_of_file, checkpoint_of_script

    if captured is None:
        return checkpoint_of_file(Path(str(options.from_file)).expanduser(), run)
    return checkpoint_of_script(captured, run, "container" in os.environ.get(OPTIONS_VARIABLE, ""))


def _read_run(options: Options) -> "UserRun | None":
    if not options.from_file:
        return None
    from autotune.trainers.megatron_lm.read_run import read_user_run

    if options.model is not None:
        raise InputError(
            "--from holds the model already. Leave out --model, or pass a config with --baseline."
        )
    return read_user_run(options.from_file, options.gpus, options.vocab_size)


def _read_baseline(path: Path, job: Job, of_run: Config | None) -> Config:
    """The run's held knobs stay, unless the file sets them."""
    from autotune.trainers.export import read_baseline

    config = read_baseline(path, job)
    return config.but(**of_run.held | config.held) if of_run else config


def _completed(options: Options, run: "UserRun") -> Options:
    known = {
        name: getattr(run, name)
        for name in ("gpus", "gpus_per_node", "global_batch_size", "optimizer", "precision")
    }
    return replace(
        options, **{name: value for name, value in known.items() if getattr(options, name) is None}
    )


def _usual(options: Options, run: "UserRun | None") -> Preset:
    if run:
        return Preset(run.model, run.seq_length, run.global_batch_size)
    if options.model is None:
        raise InputError(
            "Name a model with --model, like --model esm2-15b, "
            "or give your own launch command after `--`, or your run's arguments with --from."
        )
    return load_model(str(options.model))


def _place(
    options: Options, usual: Preset, run: "UserRun | None", script: "UserScript | None"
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
    gpus = measure_on(options, options.gpus) or options.gpus
    resources = select_resources(backend, gpus, options.gpu_type, options.gpus_per_node, interpreter)
    per_node = options.gpus_per_node or resources.gpus_per_node
    if gpus < options.gpus and not options.gpus_per_node and per_node == gpus:
        # The trials show no whole node.
        per_node = options.gpus if resources.backend == "cpu" else None
    if run and run.gpu_type and options.gpu_type is None and resources.backend == "predict":
        resources = replace(resources, gpu=load_gpu(run.gpu_type))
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
    if resources.backend != "predict" and not script:
        check_trainable(job, resources.software)
    return job, resources


def measure_on(options: Options, gpus: int) -> int | None:
    """The GPUs that trials run on, where those are fewer than the job's."""
    if options.measure_on is not None and not 1 <= options.measure_on <= gpus:
        raise InputError(
            f"--measure-on must be from 1 to the job's {gpus:,} GPUs, not {options.measure_on:,}."
        )
    return None if options.measure_on == gpus else options.measure_on


def _budget(job: Job, resources: Resources, options: Options) -> Budget:
    host, limit = options.host_memory_budget, resources.host_memory_gib and resources.host_memory_gib * GIB
    if limit and measure_on(options, job.gpus):  # the job shares its nodes with no other trial
        limit *= resources.slots / len({slot.nodes for slot in resources.places})
    host_gib = parse_size(host or DEFAULT_BUDGET, whole=limit) / GIB if host or limit else None
    return Budget(
        memory_gib=job.budget_gib(options.memory_budget or DEFAULT_BUDGET), host_memory_gib=host_gib
    )


def config_to_predict(request: Request) -> Config:
    """The user's config, or the defaults, with the fixed knobs. Raises `InputError` unless it is legal."""
    config = request.baseline(**request.fixed)[0] or Config(**request.fixed)
    check_config(request.job, request.software, config)
    return config
