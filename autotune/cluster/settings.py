"""Picks the environment variables that affect speed or memory. A study records and exports them."""

from collections.abc import Mapping

from autotune.redaction import without_secrets

_SETTINGS = (
    *(
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUBLAS_WORKSPACE_CONFIG",
    ),
    *("NCCL_", "TORCH_NCCL_", "NVTE_", "UB_"),
)
# These only control logging, describe the container image, or name one machine's own devices.
_NOT_SETTINGS = (
    "NCCL_DEBUG",
    "NCCL_VERSION",
    "NVTE_DEBUG",
    "NVTE_FRAMEWORK",
    "NCCL_SOCKET_IFNAME",
    "NCCL_HOSTID",
)


def performance_settings(env: Mapping[str, str | None]) -> dict[str, str]:
    found = {
        name: value
        for name, value in sorted(env.items())
        if value and name.startswith(_SETTINGS) and not name.startswith(_NOT_SETTINGS)
    }
    return without_secrets(found)
