"""Sets the import hooks for capture, a trial or `autotune simulate`, as the environment asks."""

import os
from importlib import import_module
from pathlib import Path

from . import CAPTURE_VARIABLE, SIMULATE_VARIABLE, TRIAL_VARIABLE


def arm() -> None:
    """Runs as Python starts, in launchers and data loader workers as well as in ranks."""
    if CAPTURE_VARIABLE in os.environ:
        from . import bridge_capture, megatron_lm_capture
        from .capture import Capture
        from .ms_swift import capture as ms_swift_capture

        capture = Capture(Path(os.environ[CAPTURE_VARIABLE]))
        capture.arm()
        for trainer in (megatron_lm_capture, bridge_capture, ms_swift_capture):
            trainer.arm(capture)
    elif TRIAL_VARIABLE in os.environ:  # Only `rank.py` sets it, so torchrun itself never has it.
        from .trial import ScriptTrial

        # The variable is removed, so that the rank's own children get no probe.
        trial = ScriptTrial(Path(os.environ.pop(TRIAL_VARIABLE)))
        trial.arm()
        import_module(f".{trial.plan.trainer['module']}", __package__).hook(trial)
        trial.before_run()
    elif SIMULATE_VARIABLE in os.environ:
        from . import simulate

        simulate.arm()
