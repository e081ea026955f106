"""Runs torchrun on one node, and kills every process that it started when the trial ends.

Standard input is a pipe from the driver. The kernel closes it however the driver ends, even by SIGKILL, and
srun passes that on. The supervisor is a subreaper: orphaned descendants become its children, so it can
always find them. `messages` describes what it exchanges with the driver.
"""

import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from autotune.cluster.host_memory import oom_kills
from autotune.cluster.nvml import ALLOW_BUSY_VARIABLE, visible_devices
from autotune.errors import AutotuneError
from autotune.launch.messages import (
    DUMP_STACKS,
    EVENT_PREFIX,
    Ended,
    Event,
    NodeTask,
    Ready,
    Refused,
    StacksDumped,
)
from autotune.launch.program import RANK_VARIABLES, Program
from autotune.launch.trial_sandbox import sandboxed
from autotune.redaction import without_secrets
from autotune.sandbox.tracer import Tracer
from autotune.trials import STARTUP_FOLDER
from autotune.trials.affinity import CORES_VARIABLE
from autotune.trials.loopback import LOOPBACK_VARIABLE

DEFAULT_ENV = {"OMP_NUM_THREADS": "1", "NCCL_DEBUG": "WARN", "PYTHONFAULTHANDLER": "1"}
BUSY_WAIT_S = 20  # the NVIDIA driver takes seconds to free a killed trial's memory
REAP_WAIT_S = 30
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class NodeSupervisor:
    def __init__(self, task: NodeTask) -> None:
        self.task = task
        self.node_rank = int(os.environ["SLURM_PROCID"]) if task.nodes > 1 else 0
        self.name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.signalled = False

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump is huge, and may hold secrets
        status, kills_before = 1, oom_kills()
        try:
            with socket.socket() as reservation, tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
                try:
                    status = self.launch(reservation, scratch)
                finally:
                    reap()
        except EOFError:
            status = 128 + signal.SIGTERM if self.signalled else 0
        except (AutotuneError, OSError) as error:
            send(Refused(node=self.name, reason=str(error)))
        kills = oom_kills() - kills_before
        send(Ended(node=self.name, status=status, oom_kills=kills, signalled=self.signalled))
        return status

    def launch(self, reservation: socket.socket, scratch: str) -> int:
        program = self.task.program
        env = rank_environment(program) | self.claim_devices()
        # The port is bound but not listened on, so no other program gets it, and torchrun still can.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        first_rank = self.node_rank * self.task.ranks_per_node
        ranks = list(range(first_rank, first_rank + self.task.ranks_per_node))
        send(Ready(node=self.name, host=socket.gethostname(), port=reservation.getsockname()[1], ranks=ranks))
        while not (master := self.receive()):
            pass
        address, port = json.loads(master)
        if address == "127.0.0.1" and sys.platform == "linux":
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", LOOPBACK_VARIABLE: "1"}
        python = program.python or sys.executable
        command = [
            *(python, "-m", "torch.distributed.run"),
            *(f"--nnodes={self.task.nodes}", f"--node-rank={self.node_rank}"),
            *(f"--master-addr={address}", f"--master-port={port}"),
            *(f"--nproc-per-node={self.task.ranks_per_node}", "--max-restarts=0", f"--log-dir={scratch}"),
            *("--no-python", "--", python, "-u", *program.arguments),
        ]
        if program.own_folders:
            with sandboxed(program, command, env, scratch) as traced:
                return self.watch(traced)
        torchrun = subprocess.Popen(
            command,
            env=env,
            cwd=program.cwd,
            stdin=subprocess.DEVNULL,
            # If the supervisor is killed, torchrun gets SIGTERM and ends its ranks.
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        return self.watch(torchrun)

    def watch(self, torchrun: subprocess.Popen[bytes] | Tracer) -> int:
        while (status := torchrun.poll()) is None:
            if self.receive() == DUMP_STACKS:
                send(StacksDumped(node=self.name, stuck_ranks=dump_stacks(torchrun.pid)))
        return status if status >= 0 else 128 - status

    def claim_devices(self) -> dict[str, str]:
        """Waits for this trial's GPUs to be idle, and returns the environment that selects them."""
        wanted = self.task.devices
        if not wanted:
            return {"CUDA_VISIBLE_DEVICES": ""}
        deadline = time.monotonic() + BUSY_WAIT_S
        while True:
            visible = visible_devices()
            if len(visible) <= max(wanted):
                raise AutotuneError(f"Only {len(visible)} GPUs are visible now.")
            devices = [visible[index] for index in wanted]
            if not (busy := [device.occupancy() for device in devices if device.busy]):
                ids = ",".join(device.id for device in devices)
                return {
                    "CUDA_VISIBLE_DEVICES": ids,
                    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order
                    CORES_VARIABLE: json.dumps([device.near_cores for device in devices]),
                }
            if time.monotonic() > deadline:
                raise AutotuneError(
                    f"{'; '.join(busy)}. Free the GPUs, choose others with CUDA_VISIBLE_DEVICES, "
                    f"or set {ALLOW_BUSY_VARIABLE}=1."
                )
            self.receive(0.5)

    def receive(self, seconds: float = 0.05) -> str:
        """Returns the driver's next line, or "" if none comes. A closed pipe or a signal raises EOFError."""
        line = b""
        while not line.endswith(b"\n") and select.select([0], [], [], None if line else seconds)[0]:
            if not (byte := os.read(0, 1)):
                raise EOFError
            line += byte
        if self.signalled:
            raise EOFError
        return line.decode().strip()


def rank_environment(program: Program) -> dict[str, str]:
    own = dict(os.environ) if program.keep_secrets else without_secrets(os.environ)
    own = {name: value for name, value in own.items() if not _belongs_to_another_launch(name)}
    env = {name: value for name, value in {**DEFAULT_ENV, **own, **program.env}.items() if value is not None}
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP_FOLDER), env.get("PYTHONPATH")]))}


def _belongs_to_another_launch(name: str) -> bool:
    """torchrun takes any of its options from a `PET_` variable."""
    return name in RANK_VARIABLES or name.startswith(("PET_", "TORCHELASTIC_"))


def send(event: Event) -> None:
    with suppress(OSError):  # the driver may be gone
        os.write(1, f"{EVENT_PREFIX}{event.to_json()}\n".encode())


def dump_stacks(torchrun: int) -> list[int]:
    """Has each rank print its Python stacks. Returns the ranks that are stopped or blocked, and so cannot."""
    stuck = []
    for rank in psutil.Process(torchrun).children():
        with suppress(psutil.Error, KeyError):
            if rank.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_DISK_SLEEP):
                stuck.append(int(rank.environ()["RANK"]))
            rank.send_signal(signal.SIGUSR2)
            time.sleep(0.05)  # one at a time, so that the stacks do not interleave
    time.sleep(0.5)
    return stuck


def reap() -> None:
    """Kills every descendant, again and again until none is left, since one may be forking meanwhile."""
    deadline = time.monotonic() + REAP_WAIT_S
    while descendants := psutil.Process().children(recursive=True):
        if time.monotonic() > deadline:
            raise AutotuneError(f"Process {descendants[0].pid} does not die. The node may need a restart.")
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    # Nothing follows the task until this node has answered, so a buffered read takes no more than it.
    if line := sys.stdin.readline():
        sys.exit(NodeSupervisor(NodeTask.from_json(line)).run())
