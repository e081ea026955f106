"""Puts the probe inside a user's own training script. Import hooks do that, so the script is not edited."""

CAPTURE_VARIABLE = "AUTOTUNE_CAPTURE"  # the folder with the driver's socket
TRIAL_VARIABLE = "AUTOTUNE_TRIAL"  # the trial's folder
SIMULATE_VARIABLE = "AUTOTUNE_SIMULATE"
MEMORY_LIMIT_VARIABLE = "AUTOTUNE_MEMORY_LIMIT"  # in bytes, from `autotune simulate --memory-limit`
