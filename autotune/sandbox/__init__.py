"""Runs a user's programs so that they cannot change the user's files.

A seccomp filter lets harmless system calls through and stops the process at every other. The tracer then
decides what that call may do. Landlock, where the kernel has it, enforces the same limits a second time.
"""
