"""Runs one rank of a trial in the user's script, with its own set-up, data and loop, under the probe."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .. import runtime
from ..errors import SCRIPT_ENDED
from ..hooks import after_import, around, before_import
from ..plan import RankPlan
from ..progress import Heartbeat
from . import SIMULATE_VARIABLE, sandbox

if TYPE_CHECKING:
    import torch

_SLURM_PLACE = {"SLURM_PROCID": "RANK", "SLURM_LOCALID": "LOCAL_RANK", "SLURM_NTASKS": "WORLD_SIZE"}


class _StepsDone(BaseException):
    """Leaves the script, so that it can run again for the next trial."""


class ScriptTrial:
    device: torch.device

    def __init__(self, folder: Path) -> None:
        self.arguments, self.cwd = sys.argv[1:], Path.cwd()
        self.exit = SystemExit(SCRIPT_ENDED)
        # The trainer's hooks set these, to run before and after each run of the script.
        self.before_run: Callable[[], None] = lambda: None
        self.after_run: Callable[[], None] = lambda: None
        self._begin(folder)

    def arm(self) -> None:
        # A script that srun starts may ask Slurm for its rank.
        os.environ.update({slurm: os.environ[ours] for slurm, ours in _SLURM_PLACE.items()})
        sandbox.see_shadow_from_first_write()
        sys.excepthook = lambda _, error, __: self.on_uncaught(error)
        around(sys, "exit", self.note_exit)
        atexit.register(lambda: self.fail(self.exit))
        # It cannot start sooner, since a script may set the allocator's variables before it imports torch.
        before_import("megatron", self.start)
        after_import(
            "megatron.core.datasets.blended_megatron_dataset_builder",
            lambda module: around(module.BlendedMegatronDatasetBuilder, "build", self.build_datasets),
        )

    def _begin(self, folder: Path) -> None:
        self.plan, self.heartbeat = RankPlan.read(folder), Heartbeat(folder)
        self.heartbeat.enter("start")

    def start(self) -> None:
        self.device = runtime.start(self.plan)
        if self.device.type != "cuda":
            from ..standins.training_loop import run_training_loop_on

            run_training_loop_on(self.device)
            os.environ[SIMULATE_VARIABLE] = "1"  # A checkpoint's writer imports the script again.

    def enter_build(self) -> None:
        """From here on, a failure may be the config's."""
        from ..memory import forget_existing_objects

        if self.heartbeat.phase == "start":
            self.heartbeat.enter("build")
            forget_existing_objects()
            sandbox.see_shadow()

    def build_datasets(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Megatron indexes at least one epoch of the corpus. That shows no progress, so it has more time."""
        phase = self.heartbeat.phase
        self.heartbeat.enter("index")
        datasets = original(*arguments, **options)
        self.heartbeat.enter(phase)
        return datasets

    def note_exit(self, original: Callable[[Any], NoReturn], status: Any = None) -> NoReturn:
        if isinstance(status, str):
            self.exit = SystemExit(status)
        original(status)

    def fail(self, error: BaseException) -> NoReturn:
        self.heartbeat.fail(error)
        runtime.leave(1)

    def finish(self) -> NoReturn:
        runtime.wait_for_peers(self.plan, self.heartbeat)
        if self.plan.stay:
            raise _StepsDone
        runtime.leave(0)

    def on_uncaught(self, error: BaseException) -> NoReturn:
        """Runs the script again for each trial that follows. The modules that it imported stay."""
        main = vars(sys.modules["__main__"])
        file, spec = str(self.cwd / sys.argv[0]), main["__spec__"]
        while isinstance(error, _StepsDone):
            assert error.__traceback__
            error.__traceback__.tb_next = None  # The traceback's frames would keep the model alive.
            main.clear()
            try:
                self._await_next()
                main.update(
                    __name__="__main__", __file__=file, __spec__=spec, __package__=spec and spec.parent
                )
                exec(compile(Path(file).read_bytes(), file, "exec"), main)
                error = self.exit
            except BaseException as raised:
                error = raised
        self.fail(error)

    def _await_next(self) -> None:
        from ..reuse import next_folder

        self.after_run()
        self._begin(next_folder(self.heartbeat, self.device))
        os.environ.update(self.plan.env)
        os.chdir(self.cwd)
        sys.argv[1:] = self.arguments
        self.before_run()
