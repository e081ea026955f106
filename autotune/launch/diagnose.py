"""Finds the cause of a failed launch, its first real error and the rank that had it.

When one rank fails, the others fail too, with secondary errors such as a lost connection. So the evidence is
taken in order of trust: a node supervisor's refusal, the earliest error that is not secondary, our deadline,
a rank's death by a signal, then the log.
"""

import re
import signal
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.launch.error_patterns import COMPILER, UNKNOWN, ErrorPattern, recognise
from autotune.launch.messages import Ended, Event, Ready, Refused, StacksDumped, of_type
from autotune.records.protocol import Progress, RankError
from autotune.records.result import Failure
from autotune.units import format_seconds

MAX_MESSAGE = 600
# A rank that torchrun's summary lists as killed by a signal. SIGTERM (15) comes from torchrun itself.
_DEATH = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: -(?!15\b)(\d+)")
_PYTHON_ERROR = re.compile(r"^.*\w(?<!ChildFailed)(Error|Exception): .*$", re.M)
_REFUSALS = ("AssertionError", "ValueError", "NotImplementedError", "SystemExit")
_REFUSED = ErrorPattern("invalid_config", "")
_BUILDING = ("build", "index")
_PINNING = re.compile(r"pin_memory|pinned", re.I)
# No knob reaches the code that reads the data and the tokenizer.
_IN_DATA_CODE = re.compile(
    r'File "[^"]*/(megatron/(core/datasets|core/tokenizers|training/tokenizer|bridge/data)|swift/dataset)/'
)
_IN_CHECKPOINT = re.compile(r'File "[^"]*checkpoint')
_HARMLESS = re.compile(r"^.*(Warning\b|warnings\.warn|NCCL INFO).*$", re.M)


@dataclass
class Evidence:
    log: str = ""
    errors: dict[int, RankError] = field(default_factory=dict)
    progress: dict[int, Progress] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    waited_s: float | None = None  # It is set if our deadline ended the launch.
    status: int | None = None

    def phase(self, rank: int | None) -> str:
        """Returns the rank's last phase. With no rank, it returns that of the rank that got furthest."""
        known = [progress for own, progress in self.progress.items() if rank in (own, None)]
        return max(known, key=_how_far).phase if known else "start"


class Diagnosis(NamedTuple):
    failure: Failure
    attempts: int  # how many launches the trial gets before this failure is final


def diagnose(evidence: Evidence) -> Diagnosis:
    log = _HARMLESS.sub("", evidence.log)
    logged, line = recognise(log) or (UNKNOWN, "")
    errors = sorted(evidence.errors.items(), key=lambda item: item[1].time)
    raised = [(_pattern_of(error, logged), rank, error) for rank, error in errors]

    def diagnosis(
        pattern: ErrorPattern, message: str, rank: int | None = None, phase: str | None = None
    ) -> Diagnosis:
        phase = phase or evidence.phase(rank)
        cause = pattern.cause
        if phase == "start" and cause != "interrupted":
            cause = "environment"  # Nothing depends on the config until the model is built.
        message = f"{' '.join(message.split())[:MAX_MESSAGE]} {pattern.advice}".strip()
        nodes = of_type(Ready, evidence.events)
        if len(nodes) > 1 and rank is not None:
            message = f"On {next(ready.node for ready in nodes if rank in ready.ranks)}: {message}"
        return Diagnosis(Failure(cause=cause, message=message, rank=rank, phase=phase), pattern.attempts)

    if refusals := of_type(Refused, evidence.events):
        return diagnosis(ErrorPattern("environment", ""), f"On {refusals[0].node}: {refusals[0].reason}")
    # After our deadline, Slurm logs a cancellation too, but we caused that one.
    if logged.cause == "interrupted" and evidence.waited_s is None:
        return diagnosis(logged, line)
    for pattern, rank, error in raised:
        if pattern in (UNKNOWN, _REFUSED) and (compiler := recognise(log, [COMPILER])):
            return diagnosis(COMPILER, f"{compiler[1]} ({_error_text(error)})", rank, error.phase)
        if not pattern.secondary:
            detail = f" ({line})" if pattern is logged and not recognise(error.message) else ""
            return diagnosis(pattern, _error_text(error) + detail, rank, error.phase)
    if evidence.waited_s is not None:
        message, behind = _describe_hang(evidence, evidence.waited_s)
        starting = evidence.phase(behind) in ("start", "build")
        advice = "If it is only slow to start, raise --startup-timeout." if starting else ""
        return diagnosis(ErrorPattern("timeout", "", attempts=2, advice=advice), message, behind)

    deaths = [(int(rank), int(number)) for rank, number in _DEATH.findall(log)]
    killed = next((rank for rank, number in deaths if number == signal.SIGKILL), None)
    ended = of_type(Ended, evidence.events)
    kernel_killed = any(event.oom_kills for event in ended)
    if kernel_killed and (killed is not None or evidence.status == 128 + signal.SIGKILL):
        message = "The kernel killed it at the host's memory limit."
        return diagnosis(ErrorPattern("host_out_of_memory", ""), message, killed)
    if logged.cause == "host_out_of_memory":
        return diagnosis(logged, line, _rank_of_line(line, killed))
    if signalled := [event.node for event in ended if event.signalled]:
        message = f"The launcher on {signalled[0]} was told to stop."
        return diagnosis(ErrorPattern("interrupted", "", attempts=2), message)
    # torchrun lists the first failure last.
    dead, number = deaths[-1] if deaths else (None, 0)
    # NCCL's watchdog aborts a rank after logging why, so SIGABRT says less than the log does.
    better_evidence = raised or (deaths and number != signal.SIGABRT)
    if line and not (logged.secondary and better_evidence):
        return diagnosis(logged, line, _rank_of_line(line, dead))
    if deaths:
        return diagnosis(UNKNOWN, f"Killed by signal {number} ({signal.strsignal(number)}).", dead)
    if raised:
        pattern, rank, error = raised[0]
        return diagnosis(pattern, _error_text(error), rank, error.phase)
    if python_error := _PYTHON_ERROR.search(log):
        return diagnosis(UNKNOWN, python_error[0], _rank_of_line(python_error[0], None))
    return diagnosis(UNKNOWN, f"It ended with status {evidence.status} before every rank had reported.")


def _pattern_of(error: RankError, logged: ErrorPattern) -> ErrorPattern:
    text = f"{error.kind}: {error.message}"
    if re.search("CUDA error: (out of memory|invalid argument)", text) and _PINNING.search(error.traceback):
        return ErrorPattern("host_out_of_memory", "")
    if known := recognise(text) or recognise(error.root_cause):
        return known[0]
    # NCCL raises only "unhandled cuda error" or "system error", and logs which.
    if "nccl" in text.lower() and logged is not UNKNOWN:
        return logged
    if error.phase in _BUILDING and _IN_DATA_CODE.search(error.traceback):
        return ErrorPattern("environment", "", advice="It failed while reading your data or tokenizer.")
    # A checkpoint's files are the only ones whose names depend on the config.
    unreadable = error.phase in _BUILDING and error.kind in ("FileNotFoundError", "PermissionError")
    if unreadable and not _IN_CHECKPOINT.search(error.traceback):
        return ErrorPattern("environment", "")
    # Megatron checks a config with asserts and ValueErrors while it builds the model.
    if error.phase == "build" and error.kind in _REFUSALS:
        return _REFUSED
    return UNKNOWN


def _describe_hang(evidence: Evidence, waited_s: float) -> tuple[str, int | None]:
    message = f"No progress for {format_seconds(waited_s)}."
    if stuck := [rank for event in of_type(StacksDumped, evidence.events) for rank in event.stuck_ranks]:
        return f"{message} The rank is stopped, or blocked in the kernel.", stuck[0]
    order = sorted(evidence.progress, key=lambda rank: _how_far(evidence.progress[rank]))
    if len(order) > 1 and _how_far(evidence.progress[order[0]]) < _how_far(evidence.progress[order[1]]):
        return f"{message} The rank is behind the others; the log has each one's stack.", order[0]
    return f"{message} The log has each rank's stack." if order else message, None


def _rank_of_line(line: str, default: int | None) -> int | None:
    prefix = re.match(r"\[rank(\d+)\]", line)
    return int(prefix[1]) if prefix else default


def _how_far(progress: Progress) -> tuple[int, bool, bool]:
    return progress.steps_done, progress.phase != "start", progress.phase not in _BUILDING


def _error_text(error: RankError) -> str:
    # A bare assert has no message, so show its line of source.
    source = [line for line in error.traceback.splitlines() if line.strip().startswith("assert ")]
    text = f"{error.kind}: {error.message or ''.join(source[-1:])}"
    return f"{error.root_cause}, which caused {text}" if error.root_cause else text
