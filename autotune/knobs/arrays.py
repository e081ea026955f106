"""Arrays with a value for each row of a table of configs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Rows = NDArray[np.intp]


def default_bucket_size(replicas: Any) -> Any:
    """Returns the size that Megatron's DDP uses for a null `bucket_size`. `replicas` may be an array."""
    return np.maximum(40_000_000, 1_000_000 * replicas)
