"""The study: its candidates, its sampler, its trials and its folder."""

from autotune.study.folder import load_study

__all__ = ["load_study"]
