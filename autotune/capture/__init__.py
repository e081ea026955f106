"""Learns a job from the user's own launch command, which runs in a sandbox as far as its launcher."""
