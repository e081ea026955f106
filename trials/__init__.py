"""What runs on each rank. Installed as `autotune.trials`."""
