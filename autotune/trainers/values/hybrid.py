"""A hybrid's layers and their split over the pipeline, in Megatron-LM's old and new spellings."""

import re
from collections.abc import Iterator

from autotune.errors import InputError
from autotune.knobs.config import Config
from autotune.knobs.knob import Rule
from autotune.knobs.pipeline import FIRST, LAST, LAYOUT
from autotune.knobs.split import hybrid_pattern, layout_of_sizes
from autotune.models.hybrid import UNPRICED_LETTERS, HybridPattern, pattern_of_ratios
from autotune.models.model import Model
from autotune.trainers.values import Values

PATTERN, OLD_PATTERN = "hybrid_layer_pattern", "hybrid_override_pattern"
RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
SCRIPT, SPEC = "pretrain_hybrid.py", ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
OLD_SPEC = ("megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec")
STOCK_SPECS = (" ".join(SPEC), " ".join(OLD_SPEC))
_VPP = "virtual_pipeline_model_parallel_size"


def read_pattern(given: Values, script: str = "") -> HybridPattern | None:
    """Returns the run's layers if it is a hybrid. Without a pattern or ratios, they are all Mamba."""
    text = given.get(PATTERN) or given.get(OLD_PATTERN)
    ratios = [given.get(key, 0) for key in RATIOS]
    is_stock = _spec(given) in STOCK_SPECS or script.rpartition("/")[2] in (SCRIPT, "pretrain_mamba.py")
    if not text and (any(ratios) or is_stock):
        layers = given.get("num_layers")
        if not (isinstance(layers, int) and 0 < layers <= 1024) or any(isinstance(r, str) for r in ratios):
            raise InputError(
                "A hybrid needs --hybrid-layer-pattern, or --num-layers with numbers as its ratios."
            )
        text = pattern_of_ratios(layers, *ratios)
    if not text:
        return None
    pattern = HybridPattern.parse(text)
    if not pattern.depths and (prediction := given.get("mtp_hybrid_override_pattern")):
        return pattern._replace(prediction=prediction, depths=given.get("mtp_num_layers", 0))
    return pattern


def read_split(given: Values, model: Model) -> Values:
    """Returns the knobs that the bars in the run's pattern stand for."""
    pattern, stages = model.hybrid and read_pattern(given), given.get("pipeline_model_parallel_size", 1)
    if not pattern or len(pattern.chunks) == 1:
        return {}
    sizes = list(map(len, pattern.chunks))
    if len(sizes) % stages or stages == 1:
        raise InputError(f"The pattern's {len(sizes)} segments cannot be dealt to a pipeline of {stages}.")
    layout = layout_of_sizes(sizes, model.mtp_num_layers) if len(set(sizes)) > 1 else None
    return {LAYOUT: layout, _VPP: len(sizes) // stages}


def pattern_values(model: Model, config: Config, given: Values | None = None) -> Values:
    """Returns the hybrid's pattern with the config's split. A run that has the old spelling keeps it."""
    if not model.hybrid:
        return {}
    pattern = hybrid_pattern(model, config)
    if given and has_old_spelling(given) and "|" not in pattern:
        old = {
            OLD_PATTERN: model.hybrid.layers,
            "mtp_hybrid_override_pattern": model.hybrid.prediction or None,
        }
        return {PATTERN: None, **old, "spec": OLD_SPEC}
    return {PATTERN: pattern}


def pattern_changes(given: Values, model: Model, old: Config, new: Config) -> Values:
    """Returns the pattern's values if the user's own no longer describe the layers and their split."""
    if not model.hybrid:
        return {}
    own = read_pattern(given)
    if own and own.layers == model.hybrid.layers and hybrid_pattern(model, old) == hybrid_pattern(model, new):
        is_split = len(own.chunks) > 1
        if not is_split or old.pipeline_model_parallel_size == new.pipeline_model_parallel_size:
            return {}
    values = dict.fromkeys((OLD_PATTERN, *RATIOS)) | pattern_values(model, new, given)
    return {key: value for key, value in values.items() if key != "spec"}


def has_old_spelling(given: Values) -> bool:
    if PATTERN in given:
        return False
    return OLD_PATTERN in given or any(map(given.get, RATIOS)) or _spec(given) == " ".join(OLD_SPEC)


def split_rules(given: Values) -> dict[str, list[Rule]]:
    """The releases from before --hybrid-layer-pattern can split a hybrid only evenly."""
    if not has_old_spelling(given) or "|" in given.get(OLD_PATTERN, ""):
        return {}
    reason = "Uneven and interleaved stages need --hybrid-layer-pattern, which your run does not use."
    names = (name for name in (LAYOUT, _VPP, FIRST, LAST) if name not in given)
    return {name: [Rule(reason, lambda t, name=name: ~t.equals(name, None))] for name in names}  # type: ignore[misc]


def unmodelled(values: Values, script: str) -> Iterator[tuple[str, str]]:
    """Yields what keeps a hybrid from being priced, once with each flag or script that asks for a hybrid."""
    name, spec = script.rpartition("/")[2], _spec(values)
    pattern = read_pattern(values, script)
    causes = [name] if re.search("(?<![a-z])(mamba|hybrid)(?![a-z])", name.lower()) else []
    keys = (key for key in (PATTERN, OLD_PATTERN, *RATIOS) if values.get(key))
    causes += [f"--{key.replace('_', '-')} {values[key]}" for key in keys]
    if pattern is None:
        reasons = ["a hybrid model"]
        causes += ["--is-hybrid-model"] if values.get("is_hybrid_model") else []
    else:
        reasons = [what for letter, what in UNPRICED_LETTERS.items() if letter in str(pattern)]
        if spec and spec not in STOCK_SPECS:
            reasons.append("a hybrid with its own layer spec")
        causes += [f"--spec {spec}"] if spec else []
    return ((reason, cause) for reason in reasons for cause in causes)


def _spec(values: Values) -> str:
    spec = values.get("spec", ())
    return " ".join(map(str, spec)) if isinstance(spec, tuple | list) else str(spec)
