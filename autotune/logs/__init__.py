"""Reads what a run measured, and how it ended, from its log."""
