"""Answers the questions that come before tuning: how many GPUs, which type, how long and at what cost."""
