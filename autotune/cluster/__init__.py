"""Describes what hardware and software there is, on this machine or in a Slurm allocation."""
