"""Runs a launch command until the probe reports from its first rank, and leaves nothing of it running."""

import json
import os
import re
import select
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil

from autotune.capture.environment import capture_environment, changes
from autotune.capture.processes import kill_processes, live_processes, start_watchdog
from autotune.errors import InputError
from autotune.redaction import Redactor, redact_argument
from autotune.trainers.captured import Captured
from autotune.trials import STARTUP_FOLDER
from autotune.trials.script import CAPTURE_VARIABLE
from autotune.trials.script.capture import OUTPUT, SOCKET, starts_training
from autotune.units import format_seconds

LAUNCHER_S = 90.0  # for the command to start Python
IMPORT_S = 600.0  # for that Python to import torch and Megatron from a cold disk
POLL_S = 0.05
OUTPUT_LINES = 12
# `set -x` would show every variable. The rest is torchrun's warnings and argparse's usage.
_NOISE = re.compile(r"\++ |W\d{4} |\s+\[--")
_CAUSES = (
    "The command has to start a script that uses Megatron-LM's `megatron.training` or Megatron-Bridge, on "
    "this machine, and without Python's -I, -E or -S."
)


def capture(
    command: Sequence[str],
    *,
    cwd: str | None = None,
    python: str | None = None,
    gpus: int | None = None,
    timeout_s: float | None = None,
) -> Captured:
    """`python` goes first on the command's PATH. `gpus` is for a command that does not say how many."""
    # A socket's path is limited to about 100 characters, which $TMPDIR may exceed.
    short = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="autotune-", dir=short) as name,
        socket.socket(socket.AF_UNIX) as server,
    ):
        folder = Path(name)
        server.bind(str(folder / SOCKET))
        server.listen()
        os.mkfifo(folder / OUTPUT)
        env = capture_environment(command, folder, cwd, python, gpus)
        run = _Run(folder, server, timeout_s)
        try:
            run.start(command, env, cwd)
            report = run.wait()
        except _NoReportError as error:
            said = f" Its last output:\n{run.output_tail()}" if run.output_tail() else ""
            shown = Redactor(os.environ)(shlex.join(map(redact_argument, command)))
            raise InputError(f"`{shown[:200]}` was not captured. {error}{said}") from None
        finally:
            run.end()
    del report["kind"]
    return Captured.parse(report | {"env": changes(report["env"], folder), "srun_options": run.srun_options})


class _NoReportError(Exception):
    pass


class _Run:
    def __init__(self, folder: Path, server: socket.socket, timeout_s: float | None) -> None:
        self._folder, self._server, self._timeout_s = folder, server, timeout_s
        self._output = os.open(folder / OUTPUT, os.O_RDWR)
        self._printed = b""
        self._secrets: dict[str, str] = dict(os.environ)
        self._connections: list[socket.socket] = []  # a process that has reported waits on its own
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog = start_watchdog(folder)
        self.srun_options: list[str] = []

    def start(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,
            )
        except OSError as error:
            runner = {".sh": "bash", ".py": "python"}.get(Path(command[0]).suffix)
            hint = (
                f" Put `{runner}` in front of it." if runner and Path(cwd or "", command[0]).exists() else ""
            )
            raise _NoReportError(f"{command[0]}: {error.strerror}.{hint}") from None
        print(self._process.pid, file=self._watchdog.stdin, flush=True)

    def wait(self) -> dict[str, Any]:
        started, allowed_s = time.monotonic(), self._timeout_s or LAUNCHER_S
        while True:
            assert self._process
            status, processes = self._process.poll(), live_processes(self._folder, self._process.pid)
            ready = select.select([self._output, self._server.fileno()], [], [], POLL_S)[0]
            if self._output in ready:
                self._printed = (self._printed + os.read(self._output, 2**16))[-(2**16) :]
            if self._server.fileno() in ready:
                message = self._receive()
                if message["kind"] == "captured":
                    return message
                if message["kind"] == "refused":
                    raise _NoReportError(message["reason"])
                self.srun_options += message.get("srun_options", ())
                if message["kind"] == "arrived":
                    allowed_s = self._timeout_s or IMPORT_S
            if not ready and status is not None and not processes:  # it may have left the launcher running
                causes = f" {_CAUSES}" if status == 0 else ""
                raise _NoReportError(
                    f"It ended with status {status} before Megatron had its arguments.{causes}"
                )
            if time.monotonic() - started > allowed_s:
                raise _NoReportError(
                    f"After {format_seconds(allowed_s)}, Megatron still did not have its arguments. "
                    f"{_CAUSES} If it only needs longer, raise --startup-timeout."
                )
            self._restart_if_unprobed(processes)

    def _receive(self) -> dict[str, Any]:
        self._connections.append(self._server.accept()[0])
        with self._connections[-1].makefile("rb") as stream:
            return dict(json.loads(stream.readline() or '{"kind": "nothing"}'))

    def _restart_if_unprobed(self, processes: list[psutil.Process]) -> None:
        """`PYTHONPATH=… torchrun` shuts the probe out. Python is still importing torch, so start it again."""
        for process in processes:
            with suppress(psutil.Error):
                env, command, cwd = process.environ(), process.cmdline(), process.cwd()
                self._secrets |= env
                if not (command and Path(command[0]).name.startswith("python") and starts_training(command)):
                    continue
                if command[1] in ("-I", "-E", "-S"):
                    raise _NoReportError(f"Python's {command[1]} keeps the probe out. Remove it.")
                if str(STARTUP_FOLDER) not in env.get("PYTHONPATH", ""):
                    self._kill()
                    path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), env.get("PYTHONPATH")]))
                    self.start(command, env | {"PYTHONPATH": path, CAPTURE_VARIABLE: str(self._folder)}, cwd)
                    return

    def _kill(self) -> None:
        if self._process:
            kill_processes(self._folder, self._process.pid)
            self._process.wait()

    def end(self) -> None:
        self._kill()
        with self._watchdog:
            self._watchdog.kill()
        os.close(self._output)
        for connection in self._connections:
            connection.close()

    def output_tail(self) -> str:
        lines = click.unstyle(self._printed.decode(errors="replace")).splitlines()
        shown = [redact_argument(line)[:300] for line in lines if line.strip() and not _NOISE.match(line)]
        return Redactor(self._secrets)("\n".join(f"  {line}" for line in shown[-OUTPUT_LINES:]))
