"""Knobs, their legality rules, and search spaces over them."""

from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, Rule, spell_value
from autotune.knobs.legal import Candidates, ExtraRules, check_config, legal_configs, violations
from autotune.knobs.space import Space, load_space, parse_fixes
from autotune.knobs.table import ConfigTable

__all__ = [
    "KNOBS",
    "Candidates",
    "Config",
    "ConfigTable",
    "ExtraRules",
    "Knob",
    "Rule",
    "Space",
    "check_config",
    "legal_configs",
    "load_space",
    "parse_fixes",
    "spell_value",
    "violations",
]
