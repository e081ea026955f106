"""Lists the system calls that need no decision, and builds a filter that stops a process at all others."""

import ctypes
import errno
import platform
import struct
from collections.abc import Iterable

from autotune.sandbox.libc import numbers, syscall

# These change only the calling process, or use a file that it was already allowed to open.
HARMLESS = """
    futex ioctl sched_yield read write poll ppoll epoll_wait epoll_pwait epoll_pwait2 select pselect6
    mmap munmap mremap mprotect madvise brk msync mincore mlock mlock2 munlock mlockall munlockall membarrier
    mbind get_mempolicy set_mempolicy move_pages pkey_alloc pkey_free pkey_mprotect memfd_create
    close close_range lseek fstat fstatfs fgetxattr flistxattr getdents getcwd fchdir umask
    readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 sendfile splice tee copy_file_range
    ftruncate fallocate fsync fdatasync sync syncfs sync_file_range fadvise64 readahead fcntl flock
    dup dup2 dup3 pipe pipe2 eventfd eventfd2 epoll_create epoll_create1 epoll_ctl signalfd signalfd4
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
    socket socketpair listen accept accept4 shutdown getsockname getpeername getsockopt setsockopt
    sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
    clone clone3 fork vfork exit exit_group wait4 waitid pidfd_open setsid getsid setpgid getpgid getpgrp
    arch_prctl prctl personality set_tid_address set_robust_list get_robust_list rseq futex_waitv seccomp
    landlock_create_ruleset landlock_add_rule landlock_restrict_self
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigpending rt_sigtimedwait sigaltstack
    restart_syscall pause alarm nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    timerfd_create timerfd_settime timerfd_gettime
    getpid getppid gettid getuid geteuid getgid getegid getgroups getresuid getresgid capget
    setuid setgid setresuid setresgid uname sysinfo getrandom getcpu getrusage getrlimit setrlimit prlimit64
    getpriority setpriority ioprio_get ioprio_set sched_getaffinity sched_setaffinity sched_getparam
    sched_setparam sched_getscheduler sched_setscheduler sched_getattr sched_setattr sched_get_priority_max
    sched_get_priority_min shmget shmat shmdt shmctl semget semop semtimedop semctl
    sched_rr_get_interval futex_wait futex_wake futex_requeue vmsplice mseal map_shadow_stack
    io_setup io_destroy io_submit io_cancel io_getevents setreuid setregid setfsuid setfsgid setgroups
""".split()  # noqa: SIM905
# These reach other processes or machines, but no file.
COMMUNICATING = """
    connect bind kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal pidfd_getfd
    process_vm_readv process_vm_writev perf_event_open
""".split()  # noqa: SIM905

STATS = ("stat", "lstat", "newfstatat", "statx")
# The C library asks about an open file through these, with a flag in this argument.
_FLAGS_ARGUMENT = {"newfstatat": 3, "statx": 2}
_AT_EMPTY_PATH = 0x1000

AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in the kernel's `seccomp_data`
_KILL, _TRACE, _ALLOW = 0x80000000, 0x7FF00000, 0x7FFF0000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW = 4  # Without this flag, kernels before 5.16 slow a filtered process down to mitigate Spectre.


def compile_filter(allowed: Iterable[str]) -> bytes:
    """Returns a BPF program. Without a tracer, the kernel fails every call that is not in `allowed`."""

    def step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)

    program = [
        step(_LOAD, _ARCHITECTURE),
        step(_IF_EQUAL, AUDIT_ARCHITECTURES[platform.machine()], skip_if_true=1),
        step(_RETURN, _KILL),
        step(_LOAD, _NUMBER),
    ]
    for name in allowed:
        if name in numbers():
            program += [step(_IF_EQUAL, numbers()[name], skip_if_false=1), step(_RETURN, _ALLOW)]
    for name, index in _FLAGS_ARGUMENT.items():
        program += [
            step(_IF_EQUAL, numbers()[name], skip_if_false=4),
            step(_LOAD, _ARGUMENTS + 8 * index),
            step(_IF_ANY_BIT, _AT_EMPTY_PATH, skip_if_false=1),
            step(_RETURN, _ALLOW),
            step(_RETURN, _TRACE),
        ]
    return b"".join([*program, step(_RETURN, _TRACE)])


def _filter_flags() -> int:
    """A kernel that knows the flag goes on to complain about the missing program."""
    try:
        syscall("seccomp", _SET_MODE_FILTER, _SPEC_ALLOW, None)
    except OSError as error:
        if error.errno == errno.EFAULT:
            return _SPEC_ALLOW
    return 0


def install_filter(program: bytes) -> None:
    """Filters this process and all that it starts. Nothing can take the filter off again."""
    buffer = ctypes.create_string_buffer(program)
    syscall("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    syscall(
        "seccomp",
        _SET_MODE_FILTER,
        _filter_flags(),
        struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)),
    )


def describe_filter(allowed: Iterable[str]) -> dict[str, object]:
    """Returns what a process without this module needs to add a filter to those that it has."""
    call = [numbers()["seccomp"], _SET_MODE_FILTER, _filter_flags()]
    return {"call": call, "program": compile_filter(allowed).hex()}
