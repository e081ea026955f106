"""Follows a launch command process by process: what runs, what is skipped, and which launch is tuned."""

import errno
import re
import resource
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from autotune.capture import network, slurm
from autotune.capture.environment import BASH_ENV, bash, has_probe, with_line_numbers, with_probe
from autotune.capture.processes import Launch, Process
from autotune.capture.programs import Command, Kind, launches_elsewhere
from autotune.capture.setup_steps import SetupSteps
from autotune.capture.steps import LINE_PREFIX, PLACEHOLDER, PLACEHOLDERS, Line, Position, Step
from autotune.sandbox.call import Call
from autotune.sandbox.shadow import Change, Shadow
from autotune.sandbox.tracer import Policy, TryLater
from autotune.trials.script.capture import SOCKET

MISSING_PREFIX = "/autotune/missing/"  # as in bash_env.sh
MOST_LAUNCHES = 20
LARGEST_FILE = 2**28  # It keeps a step such as `cat shard* > all` from filling the disk with its shadow.
_SHORT_SLEEP = "0.05"
_SUBSTITUTION = re.compile(r"\$\((?!\()|`|<\(")


class CapturePolicy(Policy):
    """`in_job` says that the command is a batch script. The steps that `setup` includes really run."""

    def __init__(
        self, folder: Path, *, in_job: bool, tries_any_python: bool, setup: SetupSteps | None
    ) -> None:
        self.shadow = Shadow(str(folder / "shadow"), [str(folder)])
        self.landlock_folders = None if setup else [str(folder), "/dev"]
        self.steps: list[Step] = []
        self.real_steps: list[Step] = []
        self.launches: list[Launch] = []  # those that were started with the probe
        self.later_launches: list[Launch] = []
        self.scripts: dict[str, Position] = {}  # each shell script that began, and where it was called
        self.srun_options: list[str] = []
        self.last_line = Line()
        self.environment: dict[str, str] = {}  # Every program's variables are kept, to mask their secrets.
        self.skipped_python = False
        self.is_captured = False
        self.is_done = False
        self.refusal: str | None = None
        self._folder, self._in_job, self._setup = folder, in_job, setup
        self._tries_any_python = tries_any_python
        self._has_launched_elsewhere = False
        self._removed_before_job: dict[int, set[str]] = {}
        self._stale: dict[str | None, Step] = {}  # the files that a skipped step may have changed
        self._processes: dict[int, Process] = {}

    @property
    def running_launch(self) -> Launch | None:
        return next((launch for launch in self.launches if launch.status is None), None)

    @property
    def _is_past_launcher(self) -> bool:
        """After the launcher, `mv` and `rm` leave even the shadow alone, since training may read it."""
        return self.running_launch is not None or self.is_captured

    def started(self, pid: int, parent: int | None) -> None:
        if parent:
            self._processes[pid] = replace(self._processes[parent], is_subshell=True)
            return
        self._processes[pid], self._first_pid = Process(), pid
        if not self._setup:
            hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]  # It is -1 where there is none.
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (min(LARGEST_FILE, hard % 2**64), hard))

    def ended(self, pid: int, status: int) -> None:
        # A job starts after the script that submits it, so that script still finds what the job removes.
        if (removed := self._removed_before_job.pop(pid, None)) is not None:
            self.shadow.removed = removed
        launch = self._processes.pop(pid, Process()).launch
        if launch and launch.pid == pid:
            launch.status = status
            if status and not self.is_captured:
                self.is_done = True

    def called(self, call: Call) -> None:
        process = self._processes[call.pid]
        if self.is_done:
            raise TryLater
        if call.name == "execve":
            self._execute(call, process)
        elif process.is_real:
            return
        elif call.name in ("connect", "bind"):
            self._use_network(call, process)
        elif call.name in ("kill", "tkill", "tgkill"):
            if call.number(0) and abs(call.number(0)) not in self._processes:
                call.answer(0)
        elif not (self._read_line(call, process) or self._is_setup_write(call, process)):
            self._note_read(call, process)
            self._note(self.shadow.confine(call), process)

    def _read_line(self, call: Call, process: Process) -> bool:
        path_index = {"stat": 0, "newfstatat": 1, "statx": 1}.get(call.name)
        if path_index is None or process.words or not (path := call.text(path_index)).startswith(LINE_PREFIX):
            return False
        if process.is_subshell and _SUBSTITUTION.search(process.line.text) and _has_own_pipe(call.pid, 1):
            process.output_is_read = True
        if process.is_subshell and _has_own_pipe(call.pid, 0) and ">(" in process.line.text:
            process.is_sink = True
        process.is_subshell = False
        if not process.launch and str(BASH_ENV) not in path:
            process.line, file = process.line.next(path, process.shell)
            self.last_line = process.line
            if file:
                self.scripts.setdefault(self.shadow.absolute(call.pid, file), process.line.position[:-1])
        call.answer(-errno.ENOENT)
        return True

    def _may_be_real(self, process: Process) -> bool:
        """The first task of a step with several would do only its share of the work, so it does none."""
        if not self._setup or self.launches or self._has_launched_elsewhere or process.tasks > 1:
            return False
        return self._setup.includes(process.line, process.job)

    def _is_setup_write(self, call: Call, process: Process) -> bool:
        if not (self._setup and self._may_be_real(process) and (file := self.shadow.file_to_write(call))):
            return False
        if not self._setup.may_overwrite(file):
            return False
        if process.line in self._setup.step_lines and not file.startswith(("/dev/", "/proc/")):
            self.real_steps.append(Step(process.line, [], written={file}))
        return True

    def _note_read(self, call: Call, process: Process) -> None:
        if self._stale and not process.launch and (step := self._stale.get(self.shadow.file_to_read(call))):
            step.was_relied_on = True

    def _note(self, change: Change | None, process: Process) -> None:
        if change is None:
            return
        step = process.launch.step if process.launch else self._step(process, process.words, was_started=True)
        if change.is_in_shadow:
            step.written.add(change.path)
        else:
            step.is_destructive = True

    def _step(self, process: Process, words: tuple[str, ...], was_started: bool = False) -> Step:
        step = Step(process.line, list(words), process.job, was_started)
        for earlier in self.steps[-20:]:  # A loop repeats its steps.
            if (earlier.line, earlier.words) == (step.line, step.words):
                return earlier
        self.steps.append(step)
        return step

    def _use_network(self, call: Call, process: Process) -> None:
        path = network.unix_path(call)
        if call.name == "bind":
            if path:
                raise OSError(errno.EROFS, "Binding would make a file.")
            return
        if path == str(self._folder / SOCKET) or network.is_lookup(call):
            return
        if process.launch and self._setup:  # The training script may download its tokenizer.
            return
        if process.launch or path is not None or not process.words:
            raise OSError(errno.ENETUNREACH, "The sandbox has no network.")
        self._step(process, process.words, was_started=True).is_destructive = True
        if process.output_is_read:
            raise OSError(errno.ENETUNREACH, "An empty answer would be misread.")
        call.exit_instead()

    def _execute(self, call: Call, process: Process) -> None:
        def locate(path: str) -> str:
            return self.shadow.visible(self.shadow.absolute(call.pid, path))

        env = dict(entry.partition("=")[::2] for entry in call.texts(2))
        self.environment |= env
        command = Command(call.text(0), call.texts(1) or [call.text(0)], env, locate)
        # A real step may start anything, except the training or a job.
        if process.is_real and command.name != "sbatch" and command.kind(False) is not Kind.TRAINING:
            return
        process.is_real = False
        exists = Path(locate(command.path)).is_file()
        if not (exists or command.path.startswith(MISSING_PREFIX) or _is_named_in_full(command)):
            raise OSError(errno.ENOENT, "A search of the PATH goes on to its next folder.")
        process.is_subshell = False
        code = self._stand_in(call.pid, process, command, exists)
        if code is None:
            self.shadow.confine(call)
        else:
            call.replace(1, [bash(), "-p", "-c", code, command.path, *call.pointers(1)[1:]])
            call.replace(0, bash())

    def _stand_in(self, pid: int, process: Process, command: Command, exists: bool) -> str | None:
        """Returns the Bash code to run in the program's place, or None to run the program itself."""
        kind = command.kind(process.output_is_read)
        is_python = kind is Kind.TRAINING or (kind is Kind.PYTHON and self._is_worth_trying(process, command))
        process.words = ()
        if command.name in slurm.NAMES:
            return self._slurm(pid, process, command)
        if is_python:
            return self._launch(pid, process, command, kind, exists)
        if kind is Kind.PROFILER:
            return f'shift {command.python_at}; exec "$@"'
        if not exists:
            return self._skip(pid, process, command) if kind is Kind.OTHER else _not_found(command)
        if kind is Kind.SHELL:
            process.shell = process.line.position
            return None if process.launch else with_line_numbers(command)
        if kind is Kind.OTHER and launches_elsewhere(command.words):
            self._has_launched_elsewhere = True
        # `tee` is a redirect by another name, so each of its files is judged as a redirect's is.
        if kind is not Kind.WRAPPER and command.name != "tee" and self._may_be_real(process):
            process.is_real = True
            if kind is not Kind.TOOL or (self._setup and process.line in self._setup.step_lines):
                self.real_steps.append(Step(process.line, list(command.words)))
            return None
        if command.name == "sleep":
            if self.running_launch and not process.launch:
                raise TryLater
            return None if command.arguments == [_SHORT_SLEEP] else f'exec "$0" {_SHORT_SLEEP}'
        is_late_move = command.name == "mv" and self._is_past_launcher
        if kind is Kind.WRAPPER or (kind is Kind.TOOL and not is_late_move):
            process.words = tuple(command.words)
            return None
        self.skipped_python |= kind is Kind.PYTHON
        return self._skip(pid, process, command)

    def _is_worth_trying(self, process: Process, command: Command) -> bool:
        if process.launch or self.is_captured:
            return bool(process.launch) or self._is_launched_script(command)
        if self._setup and self._may_be_real(process):
            return command.script_and_flags[0] == self._setup.training_script
        return self._tries_any_python

    def _is_launched_script(self, command: Command) -> bool:
        return command.script_and_flags[0] == self.launches[-1].command.script_and_flags[0]

    def _skip(self, pid: int, process: Process, command: Command) -> str:
        is_imports_own = process.launch and not launches_elsewhere(command.words)  # such as a compiler's test
        if is_imports_own or PLACEHOLDERS.search(command.path):
            return "exit 0"
        step = self._step(process, tuple(command.words))
        if not self._is_past_launcher:
            self._note_files(pid, step, command)
        step.was_relied_on |= process.output_is_read
        output = PLACEHOLDER.format(self.steps.index(step)) if process.output_is_read else ""
        # Unread input would end the program that writes it, and with `pipefail` the script.
        drain = f"read -r -d '' -N {2**24}; " if process.is_sink or _has_own_pipe(pid, 0) else ""
        return f"{drain}printf '{output}'"

    def _note_files(self, pid: int, step: Step, command: Command) -> None:
        """Later lines see the effect of a skipped `rm`. Any other step's files are only as they were."""
        words = (word.partition("=")[2] if word[:1] == "-" else word for word in command.arguments)
        files = [self.shadow.absolute(pid, word) for word in words if 0 < len(word) < 256]
        if command.name == "rm":
            for file in files:
                self.shadow.remove(file)
            return
        output = self.shadow.original(str(Path(f"/proc/{pid}/fd/1").readlink()))
        named = [file for file in files if not Path(file).is_dir() or Path(file).is_symlink()]
        self._stale |= dict.fromkeys([*named, output] if Path(f"/proc/{pid}/fd/1").is_file() else named, step)

    def _launch(self, pid: int, process: Process, command: Command, kind: Kind, exists: bool) -> str | None:
        process.words = tuple(command.words)
        if process.launch and not self.is_captured:
            needs_probe = exists and not has_probe(command.env)
            return with_probe(self._folder, bool(self._setup)) if needs_probe else None
        if self.running_launch and not self.is_captured:
            raise TryLater
        step = Step(process.line, list(command.words), process.job, was_started=True)
        open_files = self._open_files(process.line)
        launch = Launch(step, command, pid, kind is Kind.TRAINING, open_files, len(self.steps))
        if self.is_captured:
            earlier = [self.launches[-1], *self.later_launches]
            same = [other for other in earlier if other.command.script_and_flags == command.script_and_flags]
            is_retry = any(other.step.line == step.line for other in same)
            self.later_launches += [] if same else [launch]
            self.is_done = is_retry or len(self.later_launches) >= MOST_LAUNCHES
            return "exit 0"
        self.launches.append(launch)
        self.steps.append(step)
        process.launch = launch
        if isolating := {"-I", "-E", "-S"} & set(command.arguments[:2]):
            self.refusal, self.is_done = f"Python's {isolating.pop()} keeps the probe out. Remove it.", True
            return "exit 1"
        return with_probe(self._folder, bool(self._setup), None if exists else _not_found(command))

    def _open_files(self, launcher: Line) -> set[str]:
        found: set[str] = set()
        for pid, process in self._processes.items():
            if not process.words and process.line.comes_after(launcher.position):
                continue  # The launcher runs in the background, and its shell has gone on to later lines.
            with suppress(psutil.Error):
                found |= {self.shadow.original(file.path) for file in psutil.Process(pid).open_files()}
        return found

    def _slurm(self, pid: int, process: Process, command: Command) -> str:
        cwd = self.shadow.absolute(pid, ".")
        if command.name in ("scontrol", "squeue"):
            return slurm.answer(command) or self._skip(pid, process, command)
        if command.name == "srun":
            task = slurm.srun(command, cwd)
            process.tasks = task.tasks
            if not self.is_captured:
                self.srun_options = list(task.container_options)
            return task.code
        if slurm.reads_script_from_input(command):
            return 'exec "$0" "$@" --wrap="$(< /dev/stdin)"'
        task = slurm.sbatch(command, cwd)
        step = self._step(process, tuple(word.partition("\n")[0] for word in command.words))
        answer = f"echo {slurm.job_id_line(command)}" if process.output_is_read else ":"
        if process.job or (self._in_job and task.is_successor):  # A job queues its own successors.
            return answer
        process.job, process.output_is_read = step, False
        self._removed_before_job[pid] = set(self.shadow.removed)
        return f"{answer}; {task.code}" + ("" if pid == self._first_pid else "; exit 0")


def _has_own_pipe(pid: int, stream: int) -> bool:
    """A subshell such as `( train )` has its parent's streams, and one in `$(...)` writes to a new pipe."""
    with suppress(OSError, psutil.Error):
        own, parents = (
            Path(f"/proc/{one}/fd/{stream}").readlink() for one in (pid, psutil.Process(pid).ppid())
        )
        return own != parents and own.name.startswith("pipe:")
    return False


def _is_named_in_full(command: Command) -> bool:
    return "/" in command.words[0]


def _not_found(command: Command) -> str:
    return f"echo {shlex.quote(command.words[0].removeprefix(MISSING_PREFIX))}: not found >&2; exit 127"
