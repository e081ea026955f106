"""Runs a launch command in the sandbox until the probe reports from its first rank."""

import json
import os
import re
import select
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from autotune.capture import findings, slurm
from autotune.capture.environment import bash, capture_environment, changes
from autotune.capture.policy import CapturePolicy
from autotune.capture.programs import Command
from autotune.capture.setup_steps import SetupSteps
from autotune.capture.steps import PLACEHOLDERS
from autotune.errors import InputError
from autotune.redaction import REDACTED, Redactor, redact_argument
from autotune.sandbox.tracer import Tracer
from autotune.trainers.captured import Captured
from autotune.trials.script.capture import OUTPUT, SOCKET
from autotune.units import format_seconds

LAUNCHER_S = 90.0  # The command gets this long to start Python.
IMPORT_S = 600.0  # That Python gets this long to import torch and Megatron from a cold disk.
LOOK_AHEAD_S = 3.0  # The rest of the script gets this long to show whether it launches again.
POLL_S = 0.02
OUTPUT_LINES = 12
# `set -x` would show every variable. The rest is torchrun's warnings and argparse's usage.
_NOISE = re.compile(r"\++ |W\d{4} |\s+\[--")
_CAUSES = (
    "The command has to start a script that uses Megatron-LM's `megatron.training`, Megatron-Bridge or "
    "ms-swift's `megatron sft`, on this machine."
)

# With these errors the training script never reached Megatron, so they say nothing about its flags.
_CANNOT_START = re.compile(
    r".*(can't open file|No module named|ImportError|: not found|cannot open shared object).*"
)


class CannotStartError(InputError):
    """The training script cannot start on this machine, but Bash has worked out the launcher's words."""

    def __init__(self, message: str, launch: Sequence[str], gpus: int | None, cause: str) -> None:
        super().__init__(message)
        self.launch, self.gpus, self.cause = launch, gpus, cause


@dataclass(frozen=True)
class _Attempt:
    command: Sequence[str]
    cwd: str | None
    python: str | None
    gpus: int | None
    timeout_s: float | None
    run_setup: bool
    tries_any_python: bool = False
    setup: SetupSteps | None = None


def capture(
    command: Sequence[str],
    *,
    cwd: str | None = None,
    python: str | None = None,
    gpus: int | None = None,
    timeout_s: float | None = None,
    run_setup: bool = False,
) -> Captured:
    """`python` goes first on the command's PATH. `gpus` is for a command that does not say how many."""
    _check_program(command, cwd, python)
    attempt = _Attempt(command, cwd, python, gpus, timeout_s, run_setup)
    with ExitStack() as folders:
        run = folders.enter_context(_finished(attempt))
        found_launch = run.report or any(launch.status != 0 for launch in run.policy.launches)
        if not found_launch and run.policy.skipped_python:
            attempt = replace(attempt, tries_any_python=True)
            run = folders.enter_context(_finished(attempt))
        if run_setup and findings.steps_before_launcher(run.policy):
            if not (setup := findings.setup_steps(run.policy, run.status)):
                raise run.error(
                    "--run-setup ran nothing, since no step is known to come before the launcher."
                )
            # The real run is not followed past its launcher, so the first run tells of later launches.
            later = run.policy.later_launches
            run = folders.enter_context(_finished(replace(attempt, tries_any_python=True, setup=setup)))
            run.policy.later_launches = later
        return run.captured()


def _check_program(command: Sequence[str], cwd: str | None, python: str | None) -> None:
    folders = [str(Path(python).parent)] if python else []
    program = str(Path(cwd or "", command[0]).absolute()) if "/" in command[0] else command[0]
    if program not in slurm.NAMES and not shutil.which(
        program, path=":".join([*folders, *os.get_exec_path()])
    ):
        runner = {".sh": "bash", ".py": "python"}.get(Path(program).suffix)
        hint = f" Put `{runner}` in front of it." if runner and Path(cwd or "", program).exists() else ""
        raise InputError(f"{command[0]} is not a program that can be run.{hint}")


@contextmanager
def _finished(attempt: _Attempt) -> Iterator["_Run"]:
    """Gives a run whose processes have all ended. Its shadow folder lasts as long as the `with` block."""
    # A socket's path is limited to about 100 characters, which $TMPDIR may exceed.
    short = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="autotune-", dir=short)).resolve()
    # This process removes the folder when its input closes, which also happens if the driver is killed.
    remover = [bash(), "-p", "-c", 'read -r; rm -rf -- "$0"', str(folder)]
    with subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True):
        run = _Run(attempt, folder)
        run.execute()
        yield run


class _Run:
    def __init__(self, attempt: _Attempt, folder: Path) -> None:
        self._attempt, self._folder = attempt, folder
        self._env = capture_environment(folder, attempt.python, attempt.gpus)
        cwd = str(Path(attempt.cwd or "").absolute())
        given = Command(attempt.command[0], attempt.command, self._env, lambda path: str(Path(cwd, path)))
        # A batch script that is run with `bash` gets the variables that its #SBATCH lines ask for.
        scripts = () if given.name == "sbatch" else map(given.source, attempt.command[:3])
        if directives := next(filter(None, map(slurm.sbatch_directives, scripts)), []):
            self._env |= slurm.job_environment(directives, self._env, cwd)
        self.policy = CapturePolicy(
            folder, in_job=bool(directives), tries_any_python=attempt.tries_any_python, setup=attempt.setup
        )
        self.report: dict[str, Any] | None = None
        self.status: int | None = None
        self._failure = ""
        self._printed = b""

    def execute(self) -> None:
        os.mkfifo(self._folder / OUTPUT)
        with ExitStack() as stack:
            output = os.open(self._folder / OUTPUT, os.O_RDWR)
            stack.callback(os.close, output)
            server = stack.enter_context(
                socket.create_server(str(self._folder / SOCKET), family=socket.AF_UNIX)
            )
            attempt = self._attempt
            tracer = stack.enter_context(Tracer(self.policy, attempt.command, self._env, attempt.cwd, output))
            self._failure = self._wait(tracer, output, server)
            self.status = tracer.poll()

    def _wait(self, tracer: Tracer, output: int, server: socket.socket) -> str:
        """Returns why nothing was captured, or an empty text once there is no more to learn."""
        policy, started, captured_at = self.policy, time.monotonic(), None
        while True:
            is_over = policy.is_done or tracer.wait(0)
            ready = select.select([output, server.fileno()], [], [], 0 if is_over else POLL_S)[0]
            if output in ready:
                self._printed = (self._printed + os.read(output, 2**16))[-(2**16) :]
            if server.fileno() in ready and (refusal := self._receive(server)):
                return refusal
            if self.report:
                captured_at = captured_at or time.monotonic()
                if is_over or self._attempt.setup or time.monotonic() - captured_at > LOOK_AHEAD_S:
                    return ""
            elif is_over and not ready:
                return policy.refusal or self._ending(tracer)
            elif time.monotonic() - started > (allowed_s := self._allowed_s()):
                line = policy.running_launch.step.line if policy.running_launch else policy.last_line
                return (
                    f"After {format_seconds(allowed_s)}, Megatron still did not have its arguments. "
                    + (f"The script was at {line.place}. " if line.place else "")
                    + f"{_CAUSES} If it only needs longer, raise --startup-timeout."
                )

    def _allowed_s(self) -> float:
        if self._attempt.timeout_s:
            return self._attempt.timeout_s
        if self._attempt.setup:  # A real step may download for hours.
            return float("inf")
        return IMPORT_S if self.policy.launches else LAUNCHER_S

    def _receive(self, server: socket.socket) -> str | None:
        """Takes a rank's report, and returns the reason if that is a refusal."""
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            message = json.loads(stream.readline() or "{}")
            if message.pop("kind", None) == "captured" and not self.report:
                self.policy.is_captured, self.report = True, message
        return None if self.report else message.get("reason")

    def _ending(self, tracer: Tracer) -> str:
        if self.policy.launches and (launch := self.policy.launches[-1]).status:
            where = f"The launch at {launch.step.line.place}" if launch.step.line.place else "It"
            return f"{where} ended with status {launch.status} before Megatron had its arguments."
        status = tracer.poll()
        cause = "" if status else findings.advice_on_other_launcher(self.policy) or _CAUSES
        return f"It ended with status {status} before Megatron had its arguments. {cause}".strip()

    def captured(self) -> Captured:
        if self.report is None:
            raise self.error()
        if PLACEHOLDERS.search(" ".join(self.report["arguments"])):
            raise self.error("Its arguments hold the output of a step that was skipped.")
        report = self.report | {
            "cwd": self.policy.shadow.original(self.report["cwd"]),
            "env": changes(self.report["env"], self._folder),
            "srun_options": self.policy.srun_options,
        }
        return findings.with_findings(Captured.parse(report), self.policy)

    def error(self, reason: str = "") -> InputError:
        words = [word for step in self.policy.steps for word in step.words]
        redact = Redactor({**os.environ, **self.policy.environment}, [*self._attempt.command, *words])
        # Secrets are hidden before a line is shortened, since half of one would not be recognised.
        lines = redact.printed(click.unstyle(self._printed.decode(errors="replace"))).splitlines()
        tail = [f"  {line[:300]}" for line in lines if line.strip() and not _NOISE.match(line)][
            -OUTPUT_LINES:
        ]
        launched = [launch.command for launch in self.policy.launches]
        clues = "\n".join([*tail, *(word for command in launched for word in command.words)])
        command = redact(shlex.join(self._attempt.command))[:200]
        parts = [
            " ".join(filter(None, [f"`{command}` was not captured.", self._failure, reason])),
            *(["Its last output:", *tail] if tail and not self.report else []),
            *findings.after_failure(self.policy, "\n".join(tail), clues, self._attempt.run_setup),
        ]
        message = "\n".join(redact.printed(redact_argument(part)) for part in parts)
        cause = _CANNOT_START.search("\n".join(lines))
        if self.report or not cause or not launched or PLACEHOLDERS.search(" ".join(launched[-1].words)):
            return InputError(message)
        env = launched[-1].env
        ranks = env.get("WORLD_SIZE") or env.get("SLURM_NTASKS", "")
        launch = [redact(word, REDACTED) for word in launched[-1].words]
        return CannotStartError(
            message, launch, int(ranks) if ranks.isdecimal() else None, cause[0].strip()[:200]
        )
