"""The trainer in `trials/`, which runs a study's trials and `autotune train`."""
