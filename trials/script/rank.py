"""Starts one rank of a user's script: `python -m autotune_trials.script.rank FOLDER ARGUMENTS...`.

Python finds this module only if our `sitecustomize` has run. So a rank that would lack the probe fails here,
before any of the user's code. The rank then becomes the user's command, in the same Python and environment.
"""

import os
import sys

from . import TRIAL_VARIABLE

if __name__ == "__main__":
    folder, *arguments = sys.argv[1:]
    os.execve(sys.executable, [sys.executable, "-u", *arguments], {**os.environ, TRIAL_VARIABLE: folder})
