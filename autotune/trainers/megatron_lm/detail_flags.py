"""Rope scaling and the model's other `Details` as Megatron-LM flags, in both directions."""

from typing import Any

from autotune.errors import InputError
from autotune.models.details import Details
from autotune.models.model import Model
from autotune.trainers.arguments import Arguments
from autotune.trainers.draft import Words

_LENGTH = "--original-max-position-embeddings"
_NO_ROUNDING = "--no-yarn-correction-range-round-to-int"
_PLAIN = {
    "init_method_std": "--init-method-std",
    "seq_len_interpolation_factor": "--rotary-seq-len-interpolation-factor",
}
_YARN = {
    "yarn_rotary_scaling_factor": "--rotary-scaling-factor",
    "yarn_original_max_position_embeddings": "--yarn-original-max-position-embeddings",
    "yarn_beta_fast": "--yarn-beta-fast",
    "yarn_beta_slow": "--yarn-beta-slow",
    "yarn_mscale": "--mscale",
    "yarn_mscale_all_dim": "--mscale-all-dim",
}
_LATENT = {"yarn_original_max_position_embeddings": _LENGTH}
DETAIL_FLAGS = (
    *(*_PLAIN.values(), *_YARN.values(), _LENGTH, "--use-rope-scaling", "--rope-scaling-factor"),
    *(_NO_ROUNDING, "--yarn-correction-range-round-to-int"),
)
USUAL_ROPE_FACTOR = 8
NEEDS_RECENT = (
    "This model's rope scaling needs Megatron-LM 0.20.1 or later. Earlier releases can accept its factor "
    f"and then ignore it, so the export also passes {_LENGTH}, which they refuse. Do not remove that flag."
)


def _numbers(is_yarn: bool, is_latent: bool) -> dict[str, str]:
    return _PLAIN | (_LATENT if is_latent else _YARN if is_yarn else {})


def detail_flags(model: Model) -> list[Words]:
    details, is_yarn = model.details, model.position_embedding_type == "yarn"
    changed = details.model_dump(exclude_defaults=True)
    flags: list[Words] = [
        (flag, _spell(changed[name]))
        for name, flag in _numbers(is_yarn, bool(model.mla)).items()
        if name in changed
    ]
    if details.rope_scaling_factor:
        flags += [("--use-rope-scaling",), ("--rope-scaling-factor", _spell(details.rope_scaling_factor))]
    if is_yarn and not details.yarn_correction_range_round_to_int:
        flags.append((_NO_ROUNDING,))
    return flags


def release_guard(model: Model) -> list[Words]:
    """A flag that has no effect here, and that the releases which would drop the scaling do not know.

    `pretrain_gpt.py` passes the interpolation factor on from 0.19, and Llama 3's factor from 0.20.1.
    """
    details = model.details
    at_risk = details.seq_len_interpolation_factor or details.rope_scaling_factor not in (
        None,
        USUAL_ROPE_FACTOR,
    )
    return [(_LENGTH, "8192")] if at_risk else []


def unspelled_details(model: Model) -> str | None:
    details, usual = model.details, Details()
    if model.mla and (details.yarn_beta_fast, details.yarn_beta_slow) != (
        usual.yarn_beta_fast,
        usual.yarn_beta_slow,
    ):
        return f"YaRN beta_fast={details.yarn_beta_fast:g} and beta_slow={details.yarn_beta_slow:g}"
    if (factor := details.seq_len_interpolation_factor) and factor != int(factor):
        return f"linear rope scaling by factor={factor:g}, which is not a whole number"
    return model.unexpressed


def read_details(arguments: Arguments, is_yarn: bool, is_latent: bool) -> dict[str, Any]:
    arguments.looked_up.update(DETAIL_FLAGS)
    flags, details = _numbers(is_yarn, is_latent), dict[str, Any]()
    if arguments.switch("--use-rope-scaling"):
        details["rope_scaling_factor"] = USUAL_ROPE_FACTOR
        flags["rope_scaling_factor"] = "--rope-scaling-factor"
    for name, flag in flags.items():
        try:
            if flag in arguments:
                details[name] = arguments.number(flag)
        except InputError:
            if "$" not in "".join(arguments.values(flag) or ()):
                raise
            details["recorded"] = False  # a shell variable, which the export keeps as it was typed
    if is_yarn and arguments.switch(_NO_ROUNDING):
        details["yarn_correction_range_round_to_int"] = False
    return details


def _spell(number: float) -> str:
    return str(int(number) if number == int(number) else number)
