"""Runs a command under ptrace, and puts each of its filtered system calls to a policy.

Every process that the command starts is traced too. If the tracer dies, even by SIGKILL, the kernel kills
them all.
"""

import ctypes
import errno
import os
import platform
import signal
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn, Self

from autotune.errors import AutotuneError
from autotune.sandbox import landlock, seccomp
from autotune.sandbox.call import Call
from autotune.sandbox.libc import syscall

_CONTINUE, _UNTIL_RETURN, _GETEVENTMSG, _SEIZE, _LISTEN = 7, 24, 0x4201, 0x4206, 0x4208
_FORKS, _EXEC, _SECCOMP, _STOP = (1, 2, 3), 4, 7, 128  # ptrace's events
_RETURNED = signal.SIGTRAP | 0x80
_TRACESYSGOOD, _EXITKILL = 1, 1 << 20
_OPTIONS = _TRACESYSGOOD | _EXITKILL | sum(1 << event for event in (*_FORKS, _EXEC, _SECCOMP))
# `__WALL` includes threads, and `__WNOTHREAD` leaves the children of this program's other threads alone.
_OWN_TRACEES = 0x40000000 | 0x20000000
_NO_SANDBOX = (
    "autotune runs your script only in its sandbox, which needs Linux 4.8 or later on x86-64 or Arm64, with "
    "ptrace and seccomp allowed. {} Without a sandbox, pass the script or its log to --from."
)


class TryLater(Exception):
    """A policy raises this to keep the process stopped. It is asked again when any process has ended."""


class Policy:
    """A policy decides on each filtered call. Its methods run in the tracer's thread."""

    unfiltered: Sequence[str] = seccomp.HARMLESS
    landlock_folders: Sequence[str] | None = None  # None leaves Landlock out

    def called(self, call: Call) -> None:
        raise NotImplementedError

    def started(self, pid: int, parent: int | None) -> None:
        """A process or a thread has begun, and has not yet run."""

    def ended(self, pid: int, status: int) -> None:
        """A process or a thread has ended."""


class Tracer:
    """Leaving the `with` block kills every process that is left."""

    def __init__(
        self,
        policy: Policy,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
        output: int | None,
    ) -> None:
        if sys.platform != "linux" or platform.machine() not in seccomp.AUDIT_ARCHITECTURES:
            raise AutotuneError(_NO_SANDBOX.format(f"This is {sys.platform} on {platform.machine()}."))
        self.pid = 0
        self.returncode: int | None = None  # of the command's first process, as `subprocess` gives it
        self._policy, self._command, self._env, self._cwd, self._output = policy, command, env, cwd, output
        self._live: set[int] = set()
        self._unannounced: set[int] = set()  # children that stopped before their parents told of them
        self._to_finish: dict[int, Call] = {}
        self._waiting: list[int] = []
        self._ending = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending = True  # From here on no stopped process continues, so no script reaches its next line.
        for pid in [*self._live, *self._unannounced]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._thread.join(30)

    def poll(self) -> int | None:
        if self._error:
            raise self._error
        return self.returncode

    def wait(self, seconds: float) -> bool:
        """Waits for every process to end, and says whether they have."""
        self._thread.join(seconds)
        self.poll()
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._start()
            with suppress(ChildProcessError):
                while True:
                    pid, status = os.waitpid(-1, _OWN_TRACEES)
                    with suppress(ProcessLookupError):  # It was killed meanwhile.
                        self._handle(pid, status)
        except BaseException as error:  # The kernel kills the processes as this thread ends.
            self._error = error

    def _start(self) -> None:
        program = seccomp.compile_filter(self._policy.unfiltered)
        traced, tell_traced = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking a thread
            self.pid = os.fork()
        if not self.pid:
            os.close(tell_traced)
            self._become_command(program, traced)
        try:
            syscall("ptrace", _SEIZE, self.pid, 0, _OPTIONS)
            self._live.add(self.pid)
            self._policy.started(self.pid, None)
            os.write(tell_traced, b".")
        except OSError as error:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            cause = f"Here ptrace fails ({os.strerror(error.errno or 0)}); see kernel.yama.ptrace_scope."
            raise AutotuneError(_NO_SANDBOX.format(cause)) from None
        finally:
            os.close(traced)
            os.close(tell_traced)

    def _become_command(self, program: bytes, traced: int) -> NoReturn:
        try:
            if not os.read(traced, 1):
                os._exit(1)
            os.setsid()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a script must not.
                signal.signal(number, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            if self._output is not None:
                os.dup2(self._output, 1)
                os.dup2(self._output, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            os.chdir(self._cwd or ".")
            try:
                seccomp.install_filter(program)
            except OSError as error:
                raise AutotuneError(_NO_SANDBOX.format(f"Here {error.strerror}.")) from None
            if self._policy.landlock_folders is not None:
                landlock.restrict_changes_to(self._policy.landlock_folders)
            os.execvpe(self._command[0], list(self._command), self._env)
        except BaseException as error:
            os.write(2, f"{self._command[0]}: {getattr(error, 'strerror', None) or error}\n".encode())
        finally:
            os._exit(127)

    def _handle(self, pid: int, status: int) -> None:
        event, stop_signal = status >> 16, os.WSTOPSIG(status)
        if not os.WIFSTOPPED(status):
            self._note_end(pid, os.waitstatus_to_exitcode(status))
        elif self._ending:
            os.kill(pid, signal.SIGKILL)
        elif pid not in self._live:
            self._unannounced.add(pid)
        elif event == _SECCOMP:
            self._decide(pid)
        elif event in _FORKS:
            self._note_child(pid)
        elif event == _EXEC:
            if (thread := _event_message(pid)) != pid:  # A thread that runs `exec` takes its process's id.
                self._note_end(thread, 0)
            _resume(pid)
        elif event == _STOP and stop_signal != signal.SIGTRAP:  # SIGSTOP keeps its usual meaning.
            syscall("ptrace", _LISTEN, pid, 0, 0)
        elif stop_signal == _RETURNED:
            self._to_finish.pop(pid).finish()
            _resume(pid)
        else:
            _resume(pid, 0 if event else stop_signal)

    def _decide(self, pid: int) -> None:
        call = Call(pid)
        try:
            self._policy.called(call)
        except TryLater:
            self._waiting.append(pid)
            return
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        if call.on_return or (call.was_changed and call.name != "execve"):
            self._to_finish[pid] = call
            syscall("ptrace", _UNTIL_RETURN, pid, 0, 0)
        else:
            _resume(pid)

    def _note_child(self, parent: int) -> None:
        child = _event_message(parent)
        self._live.add(child)
        self._policy.started(child, parent)
        _resume(parent)
        if child in self._unannounced:
            self._unannounced.remove(child)
            _resume(child)

    def _note_end(self, pid: int, returncode: int) -> None:
        self._live.discard(pid)
        self._unannounced.discard(pid)
        self._policy.ended(pid, returncode)
        if pid == self.pid:
            self.returncode = returncode
        waiting, self._waiting = self._waiting, []
        for other in waiting if not self._ending else ():
            with suppress(ProcessLookupError):
                self._decide(other)


def _event_message(pid: int) -> int:
    message = ctypes.c_ulong()
    syscall("ptrace", _GETEVENTMSG, pid, 0, ctypes.byref(message))
    return message.value


def _resume(pid: int, pending_signal: int = 0) -> None:
    syscall("ptrace", _CONTINUE, pid, 0, pending_signal)
