"""Keeps a process that has imported Megatron, so that starting a config on meta tensors takes a second."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from autotune.cluster.interpreter import choose_interpreter
from autotune.errors import AutotuneError
from autotune.launch.node_supervisor import rank_environment
from autotune.launch.program import builtin_program
from autotune.trials.standins import te

SWITCH_VARIABLE = "AUTOTUNE_START_CHECK"


def why_not_wanted() -> str | None:
    return f"{SWITCH_VARIABLE} is 0." if os.environ.get(SWITCH_VARIABLE) == "0" else None


class StartServer:
    """The driver's end of `trials/start_server.py`. The imports begin at once, and run beside the driver."""

    def __init__(self, python: str | None, transformer_engine: bool) -> None:
        program = builtin_program(
            python, "start_server", [] if transformer_engine else ["--local-layers"], {}
        )
        # Megatron asserts on some of these, and a start must depend on the config's own variables alone.
        env = {
            name: value
            for name, value in rank_environment(program).items()
            if not name.startswith(("NVTE_", "CUDA_DEVICE_MAX_CONNECTIONS", "SLURM_"))
        }
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python or sys.executable, *program.arguments],
            env=env | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,
        )

    def run(self, folder: Path) -> None:
        """Runs the plan in the folder to its end. Raises `AutotuneError` if the server has died."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(os.fsencode(folder) + b"\n")
            if self._process.stdout.readline() == b"\n":
                return
        self._log.seek(0)
        said = self._log.read().strip().rpartition("\n")[2]
        raise AutotuneError(f"Megatron does not load without a GPU here. {said[:300]}".strip())

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()


class StartServers:
    """The servers of one command. A server starts when it is first asked for."""

    def __init__(self) -> None:
        self._servers: dict[tuple[str | None, bool], StartServer] = {}

    def get(self, python: str | None, transformer_engine: bool) -> StartServer:
        if (python, transformer_engine) not in self._servers:
            self._servers[python, transformer_engine] = StartServer(python, transformer_engine)
        return self._servers[python, transformer_engine]

    def warm_up(self, named_python: str | Path | None) -> None:
        """Starts the server that a predicted study will need, so that its imports overlap the planning."""
        if not why_not_wanted():
            python = choose_interpreter(named_python).python
            if python or not te.why_unused():
                with suppress(OSError):  # That Python may exist only inside the job's container.
                    self.get(python, transformer_engine=True)

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
