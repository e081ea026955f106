"""The probe inside a user's own training script. Import hooks put it there, so the script stays as it is."""

import os
from pathlib import Path

CAPTURE_VARIABLE = "AUTOTUNE_CAPTURE"  # the folder with the driver's socket
TRIAL_VARIABLE = "AUTOTUNE_TRIAL"  # the trial's folder
SIMULATE_VARIABLE = "AUTOTUNE_SIMULATE"


def arm() -> None:
    """Runs as Python starts, in launchers and data loader workers as well as in ranks."""
    if CAPTURE_VARIABLE in os.environ:
        from . import capture

        capture.arm(Path(os.environ[CAPTURE_VARIABLE]))
    elif TRIAL_VARIABLE in os.environ:  # Only `rank.py` sets it, so torchrun itself never has it.
        from . import trial

        trial.arm(Path(os.environ.pop(TRIAL_VARIABLE)))  # so the rank's own children are left alone
    elif SIMULATE_VARIABLE in os.environ:
        from . import simulate

        simulate.arm()
