"""Starts one config on Megatron's own code: a step at real widths and parallel sizes, on meta tensors.

The code is the user's script if there is one. Otherwise the default trainer's parser and loop get the
config's export, and the built-in trainer takes the jobs and the releases that those cannot run.
"""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from autotune.cluster.packages import Interpreter, survey_packages
from autotune.errors import AutotuneError
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import spell_value
from autotune.launch.program import Program, trial_program
from autotune.launch.start_server import StartServers
from autotune.launch.trial_dir import read_record
from autotune.records.protocol import RankError, RankReport, TrialRequest
from autotune.records.start import Start
from autotune.redaction import Redactor
from autotune.space.rules import violations
from autotune.study.meta_rank import first_rank, run_rank, with_standins
from autotune.study.shallow import shallow, stages_to_start
from autotune.study.trial_spec import shortest_step
from autotune.trainers.builtin.adapter import UNSUPPORTED_KNOBS, check_trainable
from autotune.trainers.rank_plan import rank_plan, write_request
from autotune.trainers.registry import DEFAULT
from autotune.trainers.values.knobs import concerns
from autotune.trials.files import PLAN_FILE, error_path, report_path

SCRIPT_TIMEOUT_S = 600
STOCK_SCRIPT_SINCE = (0, 20)
# These settings turn a model with norms of its own into the nearest that Megatron's stock layers build.
_STOCK_LAYERS = {
    "norm_placement": "before",
    "norm_weights": True,
    "qk_layernorm_across_heads": False,
    "chunked_attention": None,
}


class _CannotStartError(AutotuneError):
    """This machine cannot judge the config."""


class Starter:
    """Starts configs in one Python. `script` launches the user's script, if the requests name one."""

    def __init__(self, servers: StartServers, python: str | None, script: Program | None = None) -> None:
        self._servers, self._python, self._script = servers, python, script
        self._found = survey_packages(Interpreter(python))
        self.versions: dict[str, str] = self._found.get("versions", {})
        numbers = re.match(r"(\d+)\.(\d+)", self.versions.get("megatron-core", ""))
        self.release = (int(numbers[1]), int(numbers[2])) if numbers else None

    def start(self, trial: TrialRequest, *, builtin: bool = False) -> Start:
        """`trial` gives the job, the config and the software. `builtin` asks for the built-in trainer."""
        config = trial.config
        try:
            trial = self._for_this_python(trial)
            trial, stock, left_out = self._nearest(trial, builtin)
            code = "your script" if trial.script else DEFAULT.title if stock else "the built-in trainer"
            start = Start(config=config, status="started", where=self._where(code, trial), left_out=left_out)
            cut = trial if trial.script else _with_few_layers(trial)
            error = self._first_error(cut, stock)
            if error and error.deliberate and cut != trial:  # The cut itself may be what was refused.
                error = self._first_error(trial, stock)
        except AutotuneError as fault:
            return Start(config=config, status="not started", reason=str(fault))
        if error is None:
            return start
        return start.but(status="refused" if error.deliberate else "not started", reason=_said(error))

    def _first_error(self, trial: TrialRequest, stock: bool) -> RankError | None:
        trial = _with_short_steps(trial)
        ranks = (first_rank(trial.job, trial.config, n) for n in stages_to_start(trial.job, trial.config))
        return next(filter(None, (self._run(trial.but(meta_rank=rank), stock) for rank in ranks)), None)

    def _for_this_python(self, trial: TrialRequest) -> TrialRequest:
        if broken := self._found.get("broken"):
            raise _CannotStartError(f"{'. '.join(broken.values())}.")
        if lacking := sorted({"torch", "megatron-core"} - self.versions.keys()):
            raise _CannotStartError(f"{self._found['paths']['python']} has no {' and no '.join(lacking)}.")
        if trial.software.transformer_engine and (why_not := self._found["te_standin"]["why_not"]):
            raise _CannotStartError(why_not)
        installed = trial.software.with_megatron(self.release)
        assumed, here = (violations(trial.job, each, trial.config) for each in (trial.software, installed))
        if here and here != assumed:
            raise _CannotStartError(f"The megatron-core here is too old for it. {' '.join(here)}")
        return trial.but(software=installed, python=self._python, meta=True, measure_memory=False)

    def _nearest(self, trial: TrialRequest, builtin: bool) -> tuple[TrialRequest, bool, tuple[str, ...]]:
        """Returns what can run here, whether the stock script runs it, and what that leaves out."""
        job, config, left_out = trial.job, with_standins(trial.job, trial.software, trial.config), []
        stock = False
        if trial.script is None:
            if own := job.model.own_layer_spec:
                job = job.but(model=job.model.but(**_STOCK_LAYERS))
                left_out.append(f"the model's {own}")
            has_stock = self.release is not None and self.release >= STOCK_SCRIPT_SINCE
            needs_builtin = job.packed or DEFAULT.refusal(job)  # The stock script has no loader that packs.
            stock = has_stock and trial.software.transformer_engine and not (builtin or needs_builtin)
            if not stock:
                check_trainable(job, trial.software)
                config = config.but(**{name: KNOBS[name].default for name in UNSUPPORTED_KNOBS})
        left_out += [f"{name}={spell_value(value)}" for name, value in trial.config.changes(config).items()]
        return trial.but(job=job, config=config), stock, tuple(left_out)

    def _where(self, code: str, trial: TrialRequest) -> str:
        releases = f"megatron-core {self.versions['megatron-core']}"
        if trial.software.transformer_engine:
            releases += f" and Transformer Engine {self._found['te_standin']['version']}"
        return f"{code}, on {releases}"

    def _run(self, trial: TrialRequest, stock: bool) -> RankError | None:
        with tempfile.TemporaryDirectory(prefix="autotune-") as name:
            folder, rank = Path(name), trial.meta_rank
            if trial.script:
                write_request(folder, trial)
                program = trial_program(trial, folder, self._script)
                try:
                    run_rank(program, trial, folder, SCRIPT_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    raise _CannotStartError(f"Your script took more than {SCRIPT_TIMEOUT_S} s.") from None
            else:
                plan = rank_plan(trial)
                if stock:  # A dense model's flags leave the experts' knobs at the release's own defaults.
                    own = {k: v for k, v in plan.expected.items() if concerns(KNOBS[k], trial.job)}
                    plan = replace(plan, trainer=DEFAULT.stock_settings(trial), expected=own)
                (folder / PLAN_FILE).write_text(json.dumps(asdict(plan)))
                self._servers.get(self._python, trial.software.transformer_engine).run(folder)
            if read_record(RankReport, report_path(folder, rank)):
                return None
            if error := read_record(RankError, error_path(folder, rank)):
                redact = (self._script.redactor if self._script else Redactor(os.environ, ())).printed
                return error.but(message=redact(error.message), root_cause=redact(error.root_cause))
        raise _CannotStartError("Its process ended without a result.")


def _with_few_layers(trial: TrialRequest) -> TrialRequest:
    job, config = shallow(trial.job, trial.software, trial.config)
    return trial.but(job=job, config=config)


def _with_short_steps(trial: TrialRequest) -> TrialRequest:
    job, config = trial.job, trial.config
    micro_batches = _fewest_micro_batches(config, config.micro_batches(job))
    if config.cuda_graph_impl == "none":
        # Fine-grained offload only learns in its first step, and acts differently in the second.
        return trial.but(timed_steps=(micro_batches,) * (1 + config.fine_grained_activation_offloading))
    # Graphs are recorded after the first step, for as many micro batches as the global batch has.
    if trial.script is None:
        job = job.but(
            global_batch_size=micro_batches * config.micro_batch_size * config.data_parallel_size(job)
        )
    elif config.cuda_graph_impl == "full_iteration" or config.pipeline_model_parallel_size > 1:
        micro_batches = shortest_step(job, config)
    return trial.but(job=job, timed_steps=(micro_batches,) * 2)


def _fewest_micro_batches(config: Config, whole: int) -> int:
    """Interleaving runs one group and the step's remainder. Some knobs act across two micro batches."""
    if config.virtual_pipeline_model_parallel_size:
        group = config.microbatch_group_size_per_vp_stage or config.pipeline_model_parallel_size
        return min(whole, group + whole % group)
    in_pairs = config.overlap_moe_expert_parallel_comm or config.fine_grained_activation_offloading
    return min(whole, 2 if in_pairs else 1)


def _said(error: RankError) -> str:
    text = " ".join((error.root_cause or f"{error.kind}: {error.message}").split())
    return f"{text[:400].rstrip('.: ')} ({error.place})." if error.place else f"{text[:400].rstrip('.: ')}."
