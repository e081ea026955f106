"""NeMo 1, NeMo 2 and BioNeMo, which autotune only exports to."""
