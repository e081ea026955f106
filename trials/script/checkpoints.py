"""A script's trial saves and loads in a folder of the study, and never in the user's."""

import threading
import time
from pathlib import Path
from typing import Any

from ..disk import DiskActivity
from ..files import CHECKPOINT_FOLDER, KEPT_CHECKPOINT_FOLDER
from ..progress import Heartbeat
from .trial import ScriptTrial


def checkpoint_values(trial: ScriptTrial) -> dict[str, Any]:
    """Returns the checkpoint settings, under their names in Megatron-LM's arguments and Bridge's config.

    To test a resume, the script's own loop saves and its own set-up loads, as they do in production.
    """
    plan, folder = trial.plan, trial.heartbeat.folder
    if plan.rehearse:
        return dict.fromkeys(("save", "load"), str(folder / CHECKPOINT_FOLDER))
    if plan.save_after:
        _beat_while_disk_moves(trial.heartbeat, folder / KEPT_CHECKPOINT_FOLDER)
        return {"save": str(folder / KEPT_CHECKPOINT_FOLDER), "save_interval": plan.save_after}
    if plan.load_from:
        _beat_while_disk_moves(trial.heartbeat, Path(plan.load_from))
        return {"load": plan.load_from, "exit_on_missing_checkpoint": True}
    return {}


def _beat_while_disk_moves(heartbeat: Heartbeat, folder: Path) -> None:
    """A long save or load is not a hang. Such a trial's processes end with it, and so does this thread."""

    def watch() -> None:
        disk = DiskActivity(folder)
        while heartbeat.phase != "done":
            time.sleep(1.0)
            if disk.advanced():
                heartbeat.beat()

    threading.Thread(target=watch, daemon=True).start()
