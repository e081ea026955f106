"""Megatron-Bridge: reading its config, and writing overrides for a recipe."""
