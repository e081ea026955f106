"""The settings that change what a model computes, but not its memory or its speed."""

from pydantic import PositiveFloat, PositiveInt

from autotune.models.trunk import LayerPattern
from autotune.schema import Record

UNRECORDED = (
    "This study did not record the settings that affect neither speed nor memory, such as rope scaling and "
    "init_method_std, so they are missing here. If an earlier release made the study, run its command again. "
    "That records them, and keeps its trials."
)


class Details(Record):
    """The predictor reads none of these, and they are no part of a study's identity."""

    init_method_std: PositiveFloat = 0.02
    rope_scaling_factor: PositiveFloat | None = None  # the factor of Llama 3.1's rope scaling
    seq_len_interpolation_factor: PositiveFloat | None = None  # the factor of linear rope scaling
    # Latent attention also uses the first three of YaRN's settings. Its block has its own factor and scales.
    yarn_original_max_position_embeddings: PositiveInt = 4096
    yarn_beta_fast: PositiveFloat = 32.0
    yarn_beta_slow: PositiveFloat = 1.0
    yarn_correction_range_round_to_int: bool = True
    yarn_rotary_scaling_factor: PositiveFloat = 1.0
    yarn_mscale: float = 1.0
    yarn_mscale_all_dim: float = 0.0
    layernorm_zero_centered_gamma: bool = False  # whether a norm stores its weights less one
    no_rope_freq: LayerPattern | None = None  # selects the layers without rotary positions
    text_only: bool = False  # whether it is the language model of a config that also has a vision tower
    token_dropout: bool = False  # ESM-2 zeroes the embeddings of masked tokens, and rescales the others

    # The settings that no field can hold, each as its source spelled it. A trainer that builds the model from
    # the fields alone must refuse a model that has any.
    unexpressed: tuple[str, ...] = ()
    # JSON with the parts of the user's own recipe that an export replaces, and therefore has to repeat.
    recipe: str | None = None
    # The values that earlier releases took for some of the model's fields. Folder names still use them.
    first_read: tuple[tuple[str, bool | int | float | str | None], ...] = ()
    recorded: bool = True  # false where the values above are only defaults, as in an earlier release's study
