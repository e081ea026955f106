"""Megatron's settings as typed values, which pass between every trainer and the rest of autotune."""
