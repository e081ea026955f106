"""Recognises an error's cause from its text. The first error pattern that matches wins."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from autotune.records.result import Cause


class ErrorPattern(NamedTuple):
    cause: Cause
    pattern: str
    attempts: int = 1  # how many launches the trial gets before this failure is final
    secondary: bool = False  # It usually follows from another rank's failure, so other evidence wins.
    advice: str = ""


# A compiler prints this to the log. The rank then raises some other error, or only exits.
COMPILER = ErrorPattern(
    "environment",
    r"fatal error: \S+: No such file or directory|Failed to find C compiler"
    r"|(\bmake|\bgcc|g\+\+|c\+\+|nvcc|python3-config): ((command )?not found|No such file)"
    r"|No such file or directory: '(make|gcc|g\+\+|nvcc|ninja)'|Failed to compile the C\+\+ dataset helper",
    advice="Code that is compiled on first use needs a compiler, and the headers of Python and pybind11.",
)
ERROR_PATTERNS = (
    # This comes before "interrupted", because Slurm also cancels a step that passes its memory limit.
    ErrorPattern("host_out_of_memory", r"oom[_-]kill event|OOM Killed"),
    ErrorPattern(
        "interrupted",
        r"DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE|NODE FAILURE)|\*\*\* .* CANCELLED AT",
        attempts=2,
    ),
    ErrorPattern(
        "environment",
        r"Error while creating shared memory segment|Bus error|Signal 7 \(SIGBUS\)"
        r"|/dev/shm.*No space left|No space left.*/dev/shm",
        advice="Shared memory is full: enlarge /dev/shm (docker run --ipc=host).",
    ),
    ErrorPattern(
        "environment",
        r"No space left on device|Disk quota exceeded|Read-only file system|File too large",
        advice="Make room, then run the same command to resume.",
    ),
    ErrorPattern(
        "environment",
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|Timed out waiting for job step to complete",
        advice="The node is faulty: leave it out.",
    ),
    ErrorPattern(
        "environment",
        r"ibv_\w+ failed.*Cannot allocate memory",
        advice="The limit on locked memory is too low for the network: raise it with "
        "`docker run --ulimit memlock=-1`, or with PropagateResourceLimitsExcept=MEMLOCK in slurm.conf.",
    ),
    ErrorPattern(
        "host_out_of_memory",
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|\bMemoryError\b|std::bad_alloc"
        r"|Cannot allocate memory|Out of memory: Killed process"
        r"|while trying to pin memory|cudaMallocHost failed|cudaHostAlloc",
    ),
    ErrorPattern(
        "out_of_memory",
        r"(CUDA|HIP) out of memory|CU(BLAS|DNN)_STATUS_(\w+_)?ALLOC(ATION)?_FAILED"
        r"|Cuda failure (2 )?'out of memory'|Failed to CUDA calloc|CUDA error: out of memory"
        r"|\bOutOfMemoryError\b",
    ),
    ErrorPattern(
        "invalid_config",
        r"\bConfigMismatchError\b|no support for Pipeline parallelism with CPU offloading"
        r"|CPU offloading (does not work when|can be done only|is enabled when TE)"
        r"|not mentioned what to offload|No dot product attention backend is available"
        r"|Must use --overlap-param-gather|--overlap-param-gather only supported|Cannot average in collective"
        r"|recompute_num_layers must be|is not divisible by|must be a multiple (of|or divisor)"
        r"|should be (divisible by the pipeline|a multiple of 2)|Context parallelism is only supported by"
        r"|Error: .*CUDA_DEVICE_MAX_CONNECTIONS to 1"
        r"|mismatch after resume.*not supported for DistributedOptimizer",
    ),
    ErrorPattern("bad_numerics", r"found (NaN|Inf) in|Unexpected result|number of nan iterations: +[1-9]"),
    ErrorPattern(
        "environment",
        r"EADDRINUSE|address already in use",
        attempts=3,
        advice="Each attempt takes another port.",
    ),
    COMPILER,
    ErrorPattern(
        "environment",
        r"\b(ModuleNotFound|Import|Input|Autotune|Setup)Error:|No module named|pyxis: .*fail|execve\(\)"
        r"|no kernel image is available|invalid device ordinal"
        r"|driver version is insufficient|No CUDA GPUs are available|busy or unavailable"
        r"|Unable to create step|Unable to confirm allocation|Too many open files",
        advice="See `autotune doctor`.",
    ),
    ErrorPattern(
        "crash",
        r"illegal memory access|unspecified launch failure|Segmentation fault|CUDNN_STATUS_EXECUTION_FAILED",
        attempts=2,
    ),
    ErrorPattern(
        "timeout",
        r"Watchdog caught collective operation timeout|Some NCCL operations have failed or timed out"
        r"|taking the entire process down|Timed out waiting \d+ms",
        attempts=2,
        secondary=True,
    ),
    ErrorPattern(
        "crash",
        r"Dist(Network|Store)Error|Connection (reset|closed) by (remote )?peer|Broken pipe|ncclRemoteError"
        r"|Timed out initializing process group|wait timeout after|remote process exited",
        attempts=3,
        secondary=True,
    ),
)
UNKNOWN = ErrorPattern("crash", "", attempts=2)


def recognise(
    text: str, patterns: Sequence[ErrorPattern] = ERROR_PATTERNS
) -> tuple[ErrorPattern, str] | None:
    """Returns the first error pattern that matches `text`, and the line where it matches."""
    for pattern in patterns:
        if match := re.search(pattern.pattern, text, re.I):
            line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
            return pattern, line.strip()
    return None
