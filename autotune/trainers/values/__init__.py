"""Megatron's settings as typed values, which pass between every trainer and the rest of autotune.

A key is Megatron-Core's field name, or the name in Megatron-LM's parsed arguments where Core has no field.
A setting that is absent has Megatron's default. `flags` converts between values and text.
"""

from typing import Any

Values = dict[str, Any]
