"""Runs a trial, with timeouts and retries, until it has a result or a diagnosed failure."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from autotune.cluster.resources import Resources, Slot
from autotune.cluster.slurm import OPTIONS_VARIABLE
from autotune.errors import AutotuneError
from autotune.job.job import Job
from autotune.launch.diagnose import Diagnosis, Evidence, diagnose
from autotune.launch.idle_group import IdleGroup, start_environment, why_not_idle
from autotune.launch.messages import Refused
from autotune.launch.program import Program, trial_program
from autotune.launch.rank_group import RankGroup
from autotune.launch.timeouts import Deadline, startup_allowance
from autotune.launch.trial_dir import (
    Log,
    clear_results,
    clear_scratch,
    read_heartbeat,
    read_record,
    read_reports,
    reports_despite,
)
from autotune.records.protocol import (
    LOG_FILE,
    Progress,
    RankError,
    RankReport,
    TrialRequest,
)
from autotune.records.result import Failure
from autotune.redaction import Redactor
from autotune.trainers.rank_plan import write_request
from autotune.trials.files import DATA_CACHE_FOLDER, error_path, progress_path, report_path

DATA_CACHE = f"trials/{DATA_CACHE_FOLDER}"
POLL_S = 0.1
FAILURE_GRACE_S = 5.0  # After one rank fails, torchrun gets this long to say how the others ended.
SHARED_DISK_S = 10.0  # Another node's files may take this long to show on this one.
_INTERRUPTED = Failure(cause="interrupted", message="The study was stopped.")

OnProgress = Callable[[Progress], None] | None


class Outcome(NamedTuple):
    reports: tuple[RankReport, ...]  # It holds every rank's report in order, or is empty.
    failure: Failure | None
    wall_s: float
    reused: bool = False  # whether its processes had run another trial


class TrialRunner:
    """`run` may be called from as many threads as there are slots."""

    def __init__(
        self,
        resources: Resources,
        job: Job,
        study_dir: Path,
        *,
        script: Program | None = None,
        startup_timeout_s: float | None = None,
        step_timeout_s: float | None = None,
    ) -> None:
        self.resources, self.job, self.study_dir = resources, job, study_dir.absolute()
        self._script = script
        self._redact = (script or Program(arguments=())).redactor
        self._startup_s = startup_timeout_s
        self._silences: list[float] = []  # each successful trial's longest gap between heartbeats
        self._step_s = step_timeout_s
        self._cancelled = False
        self._idle: dict[Slot, IdleGroup] = {}
        self._reuse_works = True
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for slot in resources.places:
            self._free.put(slot)

    def cancel(self) -> None:
        """Ends running and later calls as interrupted. It takes no lock, so a signal handler may call it."""
        self._cancelled = True

    def run(
        self, request: TrialRequest, folder: Path, expected_step_s: float, on_progress: OnProgress = None
    ) -> Outcome:
        """`expected_step_s` is a guess at the longest of the request's steps."""
        folder = folder.absolute()
        slot = self._free.get()
        started = time.monotonic()
        try:
            result, reused = self._attempts(slot, request, folder, expected_step_s, on_progress)
        except (OSError, AutotuneError) as error:
            result, reused = Failure(cause="environment", message=str(error)), False
        finally:
            clear_scratch(folder)
            self._free.put(slot)
        wall_s = time.monotonic() - started
        if isinstance(result, Failure):
            return Outcome((), self._with_log_and_rerun(result, folder), wall_s)
        return Outcome(result, None, wall_s, reused)

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()
        shutil.rmtree(self.study_dir / DATA_CACHE, ignore_errors=True)

    def _data_cache(self, slot: Slot) -> Path:
        """Returns the folder for a script's data indices. Trials that run side by side must not share one."""
        return self.study_dir / DATA_CACHE / str(self.resources.places.index(slot))

    def _attempts(
        self, slot: Slot, request: TrialRequest, folder: Path, expected_step_s: float, on_progress: OnProgress
    ) -> tuple[tuple[RankReport, ...] | Failure, bool]:
        """Returns the trial's result, and whether it came from reused processes."""
        if self._cancelled:
            return _INTERRUPTED, False
        request = request.but(python=self.resources.python, stay=request.stay and self._reuse_works)
        write_request(folder, request, self._data_cache(slot))
        (folder / LOG_FILE).write_text("")
        idle, attempt, failed_in_reuse = self._idle_group(slot, request), 1, False
        heading = f"{request.config} on {', '.join(slot.nodes) or 'this machine'}"
        while True:
            clear_results(folder)
            # A retry gets longer deadlines, in case the first ones were too short for this config.
            guess_s = expected_step_s * attempt**2
            silence_s = max(self._silences, default=None) if attempt == 1 else None
            startup_s = self._startup_s or startup_allowance(self.resources.backend, silence_s)
            deadline = Deadline(request, guess_s, startup_s, self._step_s, time.monotonic())
            where = f", in the processes of {idle.folder.name}" if idle else ""
            log = Log(folder, f"Attempt {attempt}: {heading}{where}", self._redact)
            result = self._attempt(slot, request, folder, log, deadline, on_progress, idle)
            if not isinstance(result, Diagnosis):
                if not idle:
                    self._silences.append(deadline.longest_silence_s)
                if failed_in_reuse:
                    self._reuse_works = False
                return result, idle is not None
            if self._cancelled:
                return _INTERRUPTED, False
            # Reused processes have as much free memory as new ones, but may cause any other failure.
            if idle and result.failure.cause != "out_of_memory":
                failed_in_reuse = True
            elif attempt >= result.attempts:
                return result.failure, False
            else:
                attempt += 1
            heading, idle = f"again after {result.failure.cause}: {result.failure.message}", None

    def _idle_group(self, slot: Slot, request: TrialRequest) -> IdleGroup | None:
        """Returns the slot's waiting processes if the trial can run in them, and otherwise ends them."""
        idle = self._idle.pop(slot, None)
        if idle and (request.fresh or not self._reuse_works or idle.env != start_environment(request)):
            idle.close()
            return None
        return idle

    def _attempt(
        self,
        slot: Slot,
        request: TrialRequest,
        folder: Path,
        log: Log,
        deadline: Deadline,
        on_progress: OnProgress,
        idle: IdleGroup | None,
    ) -> tuple[RankReport, ...] | Diagnosis:
        ranks = range(self.job.gpus)
        program = trial_program(request, folder, self._script, [self._data_cache(slot), folder.parent])
        with closing(log), ExitStack() as processes:
            if idle:
                processes.enter_context(idle.group)
                group = idle.take(folder, log.write)
            else:
                group = processes.enter_context(
                    RankGroup(
                        self.resources, slot, len(ranks), program, folders=[self.study_dir], output=log.write
                    )
                )
            hung = self._watch(group, folder, log, deadline, on_progress)
            if hung:
                group.dump_stacks()
            if request.stay and (reports := read_reports(folder, len(ranks), self._redact)):
                if reason := why_not_idle(group, folder, reports, lambda: self._cancelled):
                    log.write(f"=== The next trial starts new processes: {reason}.\n")
                else:
                    while group.pump(0):
                        pass
                    self._idle[slot] = IdleGroup(group, folder, start_environment(request))
                    processes.pop_all()
        if reports := read_reports(folder, len(ranks), self._redact):
            return reports
        if log.error:
            raise log.error
        evidence = Evidence(
            log=log.text,
            errors={r: error for r in ranks if (error := read_record(RankError, error_path(folder, r)))},
            progress={r: state for r in ranks if (state := read_record(Progress, progress_path(folder, r)))},
            events=group.events,
            waited_s=deadline.allowed_s if hung else None,
            status=group.status,
        )
        diagnosis = diagnose(evidence)
        if self._cancelled:
            return diagnosis
        return reports_despite(diagnosis.failure, folder, len(ranks)) or diagnosis

    def _watch(
        self, group: RankGroup, folder: Path, log: Log, deadline: Deadline, on_progress: OnProgress
    ) -> bool:
        """Returns when there is nothing more to wait for, and says whether the trial hangs."""
        reports = {report_path(folder, rank).name for rank in range(self.job.gpus)}
        errors = {error_path(folder, rank).name for rank in range(self.job.gpus)}
        give_up, last_beat = float("inf"), None
        while not self._cancelled and not log.error:
            group.wait(POLL_S * (1 + self.job.gpus // 64))
            status, now = group.status, time.monotonic()
            present = {path.name for path in folder.iterdir()}  # a listing also refreshes NFS's cache
            # Rank 0's heartbeat is enough, since it cannot finish a step without the other ranks.
            if (beat := read_heartbeat(folder)) and beat != last_beat:
                if last_beat is None:
                    group.remember_descendants()
                if on_progress and beat.progress != deadline.progress:
                    on_progress(beat.progress)
                deadline.advance(beat.progress, now)
                last_beat = beat
            if reports <= present:
                break  # the ranks have nothing left to do but exit, which is slow and can hang
            if status == 0 and self.resources.allocation:
                give_up = min(give_up, now + SHARED_DISK_S)
                time.sleep(POLL_S)
            elif status is not None or group.received(Refused):
                break
            elif errors & present or group.failed_status:
                give_up = min(give_up, now + FAILURE_GRACE_S)
            elif deadline.passed(now):
                return True
            if now > give_up:
                break
        return False

    def _with_log_and_rerun(self, failure: Failure, folder: Path) -> Failure:
        """Adds where to read more, and how to run the trial again."""
        message = self._redact(failure.message)
        if not os.access(folder / LOG_FILE, os.F_OK):
            return failure.but(message=message)
        rerun = shlex.join([sys.executable, "-P", "-m", "autotune", "rerun", str(folder)])
        if (allocation := self.resources.allocation) and allocation.options:
            rerun = Redactor(os.environ)(
                f"{OPTIONS_VARIABLE}={shlex.quote(shlex.join(allocation.options))} {rerun}"
            )
        return failure.but(
            message=message, log=os.path.relpath(folder / LOG_FILE, self.study_dir), rerun=rerun
        )
