"""Starts and follows one torchrun group from the driver, on this machine or across Slurm's nodes."""

import json
import select
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from autotune.cluster.resources import Resources, Slot
from autotune.cluster.slurm import step_environment
from autotune.errors import AutotuneError
from autotune.launch.messages import (
    DUMP_STACKS,
    EVENT_PREFIX,
    E,
    Ended,
    Event,
    NodeTask,
    Ready,
    Refused,
    StacksDumped,
    of_type,
)
from autotune.launch.node_supervisor import REAP_WAIT_S
from autotune.launch.program import Program

MAX_LINE_BYTES = 2**20
SRUN_START_GRACE_S = 2


class RankGroup:
    """Starts a node supervisor on each node of the slot. Leaving the `with` block ends all processes."""

    def __init__(
        self,
        resources: Resources,
        slot: Slot,
        gpus: int,
        program: Program,
        *,
        folders: Sequence[Path],
        output: Callable[[str], object],
        foreground: bool = False,
    ) -> None:
        if resources.backend == "predict":
            raise AutotuneError("The predict backend runs nothing. Use a GPU node, or `--backend cpu`.")
        self.nodes = len(slot.nodes) or 1
        self.events: list[Event] = []
        self.output = output
        self._pending = b""
        self._drained = False
        self._descendants: set[psutil.Process] = set()
        task = NodeTask(
            nodes=self.nodes,
            ranks_per_node=gpus // self.nodes,
            devices=slot.devices,
            program=replace(program, env={**dict.fromkeys(resources.unset_variables), **program.env}),
        )
        python = resources.allocation.step(slot.nodes, folders) if resources.allocation else [sys.executable]
        self._process = subprocess.Popen(
            [*python, "-P", "-m", "autotune.launch.node_supervisor"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if foreground else subprocess.STDOUT,
            env=step_environment(),
            # The supervisor must survive a SIGKILL of the driver's process group, to clean up after it.
            start_new_session=True,
        )
        self._send(task.to_json())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        # While srun is still waiting for its step, no supervisor is there to notice the closed pipe.
        self.wait(REAP_WAIT_S + 5 if self.received(Ready) else SRUN_START_GRACE_S)
        for end in (self._process.terminate, self._process.kill):
            end()
            self.wait(5)
        for process in self._descendants:  # They are alive only if the supervisor was killed.
            with suppress(psutil.Error):
                process.kill()
        while self.pump(0):
            pass
        self._process.stdout.close()

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def received(self, kind: type[E]) -> list[E]:
        return of_type(kind, self.events)

    @property
    def failed_status(self) -> int | None:
        """The exit status of the first node that failed. The other nodes then wait for it in vain."""
        return next((event.status for event in self.received(Ended) if event.status), None)

    def pump(self, seconds: float) -> bool:
        """Passes on the output that arrives within `seconds`, and says whether there was any."""
        assert self._process.stdout
        if self._drained:
            time.sleep(min(seconds, 0.005))
            return False
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            return False
        data = self._process.stdout.read(2**16)
        self._drained = not data
        *lines, self._pending = (self._pending + data).split(b"\n")
        if self._pending and (self._drained or len(self._pending) > MAX_LINE_BYTES):
            lines, self._pending = [*lines, self._pending], b""
        for line in lines:
            text, prefix, event = line.decode(errors="replace").partition(EVENT_PREFIX)
            if text or not prefix:
                self.output(text + "\n")
            if prefix:
                # srun can split a line. If that loses an event, the trial times out and is retried.
                with suppress(json.JSONDecodeError):
                    self._handle(Event.from_json(event))
        return bool(data)

    def remember_descendants(self) -> None:
        """Notes the local processes, so that they can be killed even if their supervisor dies first."""
        with suppress(psutil.Error):
            self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def dump_stacks(self) -> None:
        """Gets the ranks' Python stacks into the output."""
        if len(self.received(Ready)) == self.nodes:
            self._send(DUMP_STACKS)
            self.wait(5, lambda: len(self.received(StacksDumped)) == self.nodes)

    def _handle(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Ready) and len(ready := self.received(Ready)) == self.nodes:
            first = next(node for node in ready if 0 in node.ranks)
            one_host = all(node.host == first.host for node in ready)
            self._send(json.dumps(["127.0.0.1" if one_host else first.host, first.port]))

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # the supervisors have exited, or we have closed the pipe
            self._process.stdin.write(f"{line}\n".encode())

    def wait(self, seconds: float, done: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self.status is None and not done() and time.monotonic() < deadline:
            self.pump(0.05)


def run_ranks(resources: Resources, gpus: int, program: Program, paths: Sequence[Path] = ()) -> int:
    """Runs the program with its output passed through, and returns the exit status. It may use `paths`."""
    with RankGroup(
        resources,
        resources.places[0],
        gpus,
        replace(program, keep_secrets=True),
        folders=paths,
        output=lambda line: print(line, end="", flush=True),
        foreground=True,
    ) as group:
        while group.status is None and not group.failed_status:
            group.pump(0.2)
    if refusals := group.received(Refused):
        raise AutotuneError(f"On {refusals[0].node}: {refusals[0].reason}")
    return group.failed_status or group.status or 0
