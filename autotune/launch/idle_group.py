"""Keeps a finished trial's processes for the next trial, which then needs no start-up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.launch.program import trial_environment
from autotune.launch.rank_group import RankGroup
from autotune.launch.trial_dir import read_record
from autotune.records.protocol import Idle, RankReport, TrialRequest
from autotune.trials.files import NEXT_FILE, idle_path, write_json

RELEASE_S = 60.0  # The ranks get this long to free their memory.
# Some workspaces always stay. More than this share of a trial's peak would distort the next trial's.
LEFTOVER_SHARE = 0.005
LEAST_LEFTOVER_BYTES = 2**16


@dataclass(frozen=True)
class IdleGroup:
    group: RankGroup
    folder: Path  # This is the last trial's folder, where the ranks look for the next trial.
    env: Mapping[str, str]  # The next trial's `start_environment` must equal this.

    def take(self, folder: Path, output: Callable[[str], object]) -> RankGroup:
        self.group.output = output
        write_json(self.folder / NEXT_FILE, str(folder))
        return self.group

    def close(self) -> None:
        self.group.output = lambda line: None  # The last trial's log is closed.
        self.group.close()


def start_environment(request: TrialRequest) -> dict[str, str]:
    """Returns the variables that a process reads only as it starts. CUDA's count only on a GPU."""
    on_gpu = request.software.device == "cuda"
    return {k: v for k, v in trial_environment(request).items() if on_gpu or not k.startswith("CUDA_")}


def why_not_idle(
    group: RankGroup, folder: Path, reports: Sequence[RankReport], cancelled: Callable[[], bool]
) -> str | None:
    """Waits for the ranks to free their memory. Says why they cannot run another trial, if they cannot."""
    paths = [idle_path(folder, report.rank) for report in reports]
    group.wait(
        RELEASE_S, lambda: set(paths) <= set(folder.iterdir()) or bool(group.failed_status) or cancelled()
    )
    for report, path in zip(reports, paths, strict=True):
        idle = read_record(Idle, path)
        if idle is None:
            return f"rank {report.rank} did not get ready for another"
        if idle.leftover_bytes > max(LEAST_LEFTOVER_BYTES, LEFTOVER_SHARE * (report.peak_device_bytes or 0)):
            return f"rank {report.rank} still holds {idle.leftover_bytes:,} bytes"
    return None
