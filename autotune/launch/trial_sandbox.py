"""Keeps a trial from changing the user's files, whatever their flags and their code would write.

The probe turns off the outputs that it knows. This guard works without the probe, and knows no flag.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.launch.program import Program
from autotune.sandbox import seccomp
from autotune.sandbox.call import Call
from autotune.sandbox.shadow import Shadow
from autotune.sandbox.tracer import Policy, Tracer
from autotune.trials.script.sandbox import FILTER_VARIABLE

# Compiled kernels and downloads are kept where production keeps them: each variable, and its default.
_CACHES = {
    "TRITON_CACHE_DIR": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "",
    "HF_HOME": "~/.cache/huggingface",
    "HF_HUB_CACHE": "",
}
_UNFILTERED = (*seccomp.HARMLESS, *seccomp.COMMUNICATING)
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")  # for GPUs, network cards and shared memory


class TrialPolicy(Policy):
    unfiltered = (*_UNFILTERED, *seccomp.STATS)  # The rank itself adds a filter for these, after its imports.

    def __init__(self, shadow: Shadow) -> None:
        self._shadow, self.landlock_folders = shadow, shadow.writable

    def called(self, call: Call) -> None:
        self._shadow.confine(call)


def sandboxed(
    program: Program,
    command: Sequence[str],
    env: Mapping[str, str],
    temporary: str,
    output: int | None = None,
) -> Tracer:
    """The command gets `temporary` as its TMPDIR, since the user's own files may be under /tmp too."""
    # PyTorch would otherwise put this cache in TMPDIR, and so compile again for every launch.
    env = {"TORCHINDUCTOR_CACHE_DIR": f"{program.own_folders[0]}/inductor", **env}
    caches = (Path(env.get(name) or default).expanduser() for name, default in _CACHES.items())
    writable = [*program.own_folders, temporary, *_KERNEL_FOLDERS, *program.build_folders]
    writable += [str(cache) for cache in caches if cache.is_absolute()]
    shadow = Shadow(f"{program.own_folders[0]}/shadow", writable)
    stat_filter = seccomp.describe_filter(_UNFILTERED) | {"writable": shadow.writable}
    env |= {"TMPDIR": temporary, FILTER_VARIABLE: json.dumps(stat_filter)}
    return Tracer(TrialPolicy(shadow), command, env, program.cwd, output)
