"""Finds where a step's time goes, from the profiler's trace of it."""

import contextlib
import gzip
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

STEP_LABEL = "autotune step"
OPTIMIZER_LABEL = "autotune optimizer"
PIPELINE_WAIT = "pipeline wait"  # A stage waits for its neighbour inside a send or a receive.

Event = dict[str, Any]  # This is one event of a Chrome trace.
# Overlapping work counts as the first of these kinds, so only exposed communication is counted.
_KINDS = ("optimizer", "compute", "communication", "copies", PIPELINE_WAIT)
_CPU_SENDS = ("gloo:send", "gloo:recv", "c10d::send", "c10d::recv_")
_CPU_COPIES = ("aten::copy_", "aten::to", "aten::_to_copy", "aten::clone", "aten::contiguous")


def profile_step(
    run: Callable[[], Any], on_gpu: bool, pipelined: bool, keep_as: Path | None
) -> dict[str, Any]:
    """Profiles `run`, and returns fields for the report. If the profiler fails, the trial still counts."""
    from torch.profiler import ProfilerActivity, profile

    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    profiler = None
    with _optional():
        profiler = profile(activities=activities).__enter__()
    try:
        run()  # Every rank must take the step, even if its profiler failed.
    finally:
        if profiler is not None:
            with _optional():
                profiler.__exit__(None, None, None)
    if profiler is not None:
        with _optional():
            events = _events(profiler, keep_as)
            return {
                "profile_s": time_by_kind(events, on_gpu, pipelined),
                "collectives": count_collectives(events),
            }
    return {}


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"Warning: this rank has no profile ({type(error).__name__}: {error}).", flush=True)


def _events(profiler: Any, keep_as: Path | None) -> list[Event]:
    """Returns the trace's events, and keeps a compressed copy for Perfetto at `keep_as`."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = path.read_bytes()
    if keep_as:
        partial = keep_as.with_name(f".{keep_as.name}.tmp")
        partial.write_bytes(gzip.compress(trace, compresslevel=3))
        partial.replace(keep_as)
    events = json.loads(trace.decode(errors="replace"), strict=False)["traceEvents"]
    return [event for event in events if event.get("ph") == "X"]


def time_by_kind(events: list[Event], on_gpu: bool, pipelined: bool = False) -> dict[str, float]:
    """Splits the step's seconds by kind of work. The result is empty if the GPU could not be traced."""
    start, end = _span(events, STEP_LABEL)
    work = _gpu_work(events) if on_gpu else _cpu_work(events)
    if not work:
        return {}
    if pipelined:
        work = [(PIPELINE_WAIT if _between_stages(event) else kind, event) for kind, event in work]
    edges = [(end, 0, "idle")]
    for kind, event in work:
        first, last = max(event["ts"], start), min(event["ts"] + event["dur"], end)
        if first < last:
            edges += [(first, 1, kind), (last, -1, kind)]
    seconds = dict.fromkeys((*_KINDS, "idle"), 0.0)
    running: Counter[str] = Counter()
    now = start
    for moment, change, kind in sorted(edges):
        seconds[next((kind for kind in _KINDS if running[kind]), "idle")] += (moment - now) / 1e6
        running[kind] += change
        now = moment
    return {kind: part for kind, part in seconds.items() if pipelined or kind != PIPELINE_WAIT}


def _between_stages(event: Event) -> bool:
    """Ring attention and experts use NCCL's SendRecv too, which only newer traces tell apart."""
    group = event.get("args", {}).get("Process Group Description", "")
    sends = "SendRecv" in event["name"] or event["name"] in _CPU_SENDS
    return sends and not any(word in group for word in ("CONTEXT", "EXPERT"))


def count_collectives(events: list[Event]) -> dict[str, int]:
    start, end = _span(events, STEP_LABEL)
    calls = (e["name"] for e in events if e["name"].startswith("c10d::") and start <= e["ts"] <= end)
    return dict(Counter(_collective(name) for name in calls))


def _collective(operator: str) -> str:
    """`c10d::_allgather_base_` and `c10d::allgather_into_tensor_coalesced_` are both `all_gather`."""
    name = operator.removeprefix("c10d::").strip("_").replace("allgather", "all_gather")
    name = name.replace("allreduce", "all_reduce")
    return next((kind for kind in ("all_gather", "all_reduce", "reduce_scatter") if kind in name), name)


def _span(events: list[Event], label: str) -> tuple[float, float]:
    event = next(e for e in events if e["name"] == label and e.get("cat") == "user_annotation")
    return event["ts"], event["ts"] + event["dur"]


def _gpu_work(events: list[Event]) -> list[tuple[str, Event]]:
    # Kernels run long after their launch, so the optimizer's are known by when they were launched.
    start, end = _span(events, OPTIMIZER_LABEL)
    launched_by_optimizer = {
        event["args"].get("correlation")
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver") and start <= event["ts"] <= end
    }

    def kind(event: Event) -> str:
        if any(word in event["name"].lower() for word in ("nccl", "userbuffers")):
            return "communication"
        if event["args"].get("correlation") in launched_by_optimizer:
            return "optimizer"
        return "copies" if event["cat"] == "gpu_memcpy" else "compute"

    return [(kind(e), e) for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]


def _cpu_work(events: list[Event]) -> list[tuple[str, Event]]:
    start, end = _span(events, OPTIMIZER_LABEL)

    def kind(event: Event) -> str:
        if not event["name"].startswith("aten::"):
            return "communication"
        if start <= event["ts"] <= end:
            return "optimizer"
        return "copies" if event["name"] in _CPU_COPIES else "compute"

    return [(kind(e), e) for e in events if e["name"].startswith(("aten::", "c10d::", "gloo:"))]
