"""Keeps a traced process from changing files. What it writes goes to a shadow folder, and is read from there.

The shadow of `/home/me/train.log` is `SHADOW/home/me/train.log`. A call that would remove or alter a real
file is skipped, and the process is told that it succeeded. A file that it removed then seems to be gone.
"""

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from autotune.sandbox.call import Call

LARGEST_COPY = 2**20  # A larger file is never copied to the shadow.
_AT_FDCWD = -100
_OWN_FILES = re.compile(r"^/(dev/fd|proc/self/fd|proc/thread-self/fd)(?=/)")
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


class _Where(NamedTuple):
    """The arguments of a call that name one file: an open folder or file, a path from there, or both."""

    descriptor: int | None
    path: int | None


_FIRST, _SECOND, _AT, _OPEN_FILE = _Where(None, 0), _Where(None, 1), _Where(0, 1), _Where(0, None)


def _calls(where: _Where, names: str) -> dict[str, _Where]:
    return dict.fromkeys(names.split(), where)


_OPENING = {"open": _FIRST, "openat": _AT}  # Their flags follow the path.
_READING = {
    **_calls(
        _FIRST, "stat lstat access readlink chdir statfs getxattr lgetxattr listxattr llistxattr execve"
    ),
    **_calls(_AT, "newfstatat statx faccessat faccessat2 readlinkat"),
}
_MAKING_FOLDERS = {"mkdir": _FIRST, "mkdirat": _AT}
_MAKING_OTHERS = {"symlink": _SECOND, "symlinkat": _Where(1, 2), "mknod": _FIRST, "mknodat": _AT}
_REMOVING = {"unlink": _FIRST, "rmdir": _FIRST, "unlinkat": _AT}
_ALTERING = {
    **_calls(_FIRST, "truncate chmod chown lchown utime utimes setxattr lsetxattr removexattr lremovexattr"),
    **_calls(_AT, "fchmodat fchmodat2 fchownat utimensat futimesat"),
    **_calls(_OPEN_FILE, "fchmod fchown fsetxattr fremovexattr"),
}
_MOVING = {
    **dict.fromkeys(("rename", "link"), (_FIRST, _SECOND)),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (_AT, _Where(2, 3))),
}
_TAKING_AWAY = {*_REMOVING, "rename", "renameat", "renameat2"}


class Change(NamedTuple):
    """A change that a process tried to make to a protected file."""

    path: str
    is_in_shadow: bool  # Otherwise the call was skipped.


class _Name(NamedTuple):
    where: _Where
    path: str  # absolute, as it would be outside the sandbox
    is_from_shadow: bool  # It is relative to a folder that exists only in the shadow.


class Shadow:
    """Every file is protected, except those under `writable`. One of those folders holds the shadow."""

    def __init__(self, folder: str, writable: Sequence[str]) -> None:
        os.makedirs(folder, exist_ok=True)
        self.folder = os.path.realpath(folder)
        self.writable = [os.path.realpath(path) for path in writable if os.path.isdir(path)]
        self.removed: set[str] = set()
        self._real_folder = lru_cache(4096)(os.path.realpath)

    def confine(self, call: Call) -> Change | None:
        """Lets the call run, points it at the shadow, or skips it. A call that is not known fails."""
        name = call.name
        if name in _READING:
            self._read(call, self._name(call, _READING[name]))
            return None
        if name == "getdents64":
            call.on_return = partial(self._list_without_removed, call) if self.removed else None
            return None
        if name in _OPENING:
            return self._open(call, self._name(call, _OPENING[name]))
        if name in _MAKING_FOLDERS:
            return self._make_folder(call, self._name(call, _MAKING_FOLDERS[name]))
        if name in _MAKING_OTHERS:
            return self._make(call, self._name(call, _MAKING_OTHERS[name]), follows_links=False)
        if where := _REMOVING.get(name) or _ALTERING.get(name):
            return self._alter(call, self._name(call, where), follows_links=name in _ALTERING)
        if name in _MOVING:
            source, target = (self._name(call, where) for where in _MOVING[name])
            change = self._alter(call, source, follows_links=name == "linkat")
            is_skipped = change and not change.is_in_shadow
            return change if is_skipped else self._make(call, target, follows_links=False)
        raise OSError(errno.ENOSYS, name)

    def file_to_read(self, call: Call) -> str | None:
        """Returns the file or the link that the call reads, if it does."""
        if call.name in ("readlink", "readlinkat"):
            return self._name(call, _READING[call.name]).path
        where = _OPENING.get(call.name)
        return self._name(call, where).path if where and not _writes(call, where) else None

    def file_to_write(self, call: Call) -> str | None:
        """Returns the file that the call opens for writing, if it does."""
        where = _OPENING.get(call.name)
        return self._name(call, where).path if where and _writes(call, where) else None

    def visible(self, path: str) -> str:
        """Returns the file that a process reads under this absolute path."""
        copy = self.folder + path
        if self.removed and not self.removed.isdisjoint(_with_parents(path)):
            return copy
        is_hidden = os.access(copy, os.F_OK, follow_symlinks=False)
        return copy if is_hidden and not (os.path.isdir(copy) and os.path.exists(path)) else path

    def remove(self, path: str) -> None:
        """Makes a file or a whole folder seem to be gone, for a program that is not allowed to run."""
        if not self._is_writable(copy := self.folder + path, follows_links=False):
            return
        if os.path.isdir(copy) and not os.path.islink(copy):
            shutil.rmtree(copy, ignore_errors=True)
        elif os.path.lexists(copy):
            os.remove(copy)
        self.removed.add(path)

    def original(self, path: str) -> str:
        """Returns the path outside the sandbox of one that may be in the shadow."""
        return path.removeprefix(self.folder) if path.startswith(self.folder + "/") else path

    def absolute(self, pid: int, path: str) -> str:
        return self._joined(self.original(os.readlink(f"/proc/{pid}/cwd")), path)

    def _joined(self, base: str, path: str) -> str:
        folder, _, name = os.path.join(base, path).rstrip("/").rpartition("/")
        return self.original(os.path.normpath(f"{self._real_folder(folder or '/').rstrip('/')}/{name}"))

    def _name(self, call: Call, where: _Where) -> _Name:
        path = "" if where.path is None else call.text(where.path)
        if (own := _OWN_FILES.sub(f"/proc/{call.pid}/fd", _STREAMS.get(path, path))).startswith("/proc/"):
            return _Name(where, own.replace("/proc/self/", f"/proc/{call.pid}/"), False)
        if path.startswith("/"):
            return _Name(where, self._joined("/", path), path.startswith(self.folder + "/"))
        descriptor = _AT_FDCWD if where.descriptor is None else call.number(where.descriptor)
        if not path and descriptor == _AT_FDCWD:
            raise OSError(errno.ENOENT, "An empty path names no file.")
        base = os.readlink(f"/proc/{call.pid}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"))
        if not path:
            return _Name(where._replace(path=None), base, False)
        return _Name(where, self._joined(self.original(base), path), base != self.original(base))

    def _point(self, call: Call, name: _Name, path: str) -> None:
        if name.where.path is not None and (path != name.path or name.is_from_shadow):
            call.replace(name.where.path, path)

    def _is_writable(self, path: str, follows_links: bool) -> bool:
        """Links are resolved afresh here, since this answer is what protects a file."""
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if follows_links else os.path.join(os.path.realpath(folder), name)
        return any(real.startswith(root + "/") for root in self.writable)

    def _read(self, call: Call, name: _Name) -> None:
        self._point(call, name, self.visible(name.path))

    def _list_without_removed(self, call: Call, size: int) -> int:
        """Each entry of the kernel's listing has its length at byte 16, and its name from byte 19."""
        folder = os.readlink(f"/proc/{call.pid}/fd/{call.number(0)}")
        listing, kept = call.read(call.arguments[1], max(size, 0)), b""
        while listing:
            length = int.from_bytes(listing[16:18], "little")
            entry, listing = listing[:length], listing[length:]
            path = os.path.join(folder, os.fsdecode(entry[19:].partition(b"\0")[0]))
            if path not in self.removed or os.path.lexists(self.folder + path):
                kept += entry
        if not kept:  # A size of 0 would end the listing early.
            return size
        call.write(call.arguments[1], kept)
        return len(kept)

    def _open(self, call: Call, name: _Name) -> Change | None:
        assert name.where.path is not None
        flags, real = call.number(name.where.path + 1), self.visible(name.path) == name.path
        is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
        if is_nameless and not self._is_writable(name.path + "/file", follows_links=True):
            raise OSError(errno.EOPNOTSUPP, "Programs fall back on a named file.")
        if is_nameless or not _writes(call, name.where) or _is_stream(name.path):
            self._read(call, name)
            return None
        change = self._make(call, name, follows_links=True)
        if change and real and os.path.isfile(name.path):
            _copy_to_shadow(name.path, self.folder + name.path, flags)
        return change

    def _make_folder(self, call: Call, name: _Name) -> Change | None:
        if os.path.lexists(self.visible(name.path)):
            raise OSError(errno.EEXIST, name.path)
        return self._make(call, name, follows_links=False)

    def _make(self, call: Call, name: _Name, follows_links: bool) -> Change | None:
        if self._is_writable(name.path, follows_links):
            self._point(call, name, name.path)
            return None
        if not self._is_writable(copy := self.folder + name.path, follows_links):
            raise OSError(errno.EROFS, "A link leads out of the shadow.")
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        self._point(call, name, copy)
        return Change(name.path, is_in_shadow=True)

    def _alter(self, call: Call, name: _Name, follows_links: bool) -> Change | None:
        path = name.path if name.where.path is None else self.visible(name.path)
        if name.where.path is not None and not os.path.lexists(path):
            raise OSError(errno.ENOENT, path)
        if (
            call.name in _TAKING_AWAY
            and not self._is_writable(name.path, False)
            and os.path.lexists(name.path)
        ):
            self.removed.add(name.path)
        if not self._is_writable(path, follows_links):
            call.answer(0)
            return Change(name.path, is_in_shadow=False) if path.startswith("/") else None
        self._point(call, name, path)
        return Change(name.path, is_in_shadow=True) if path != name.path else None


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _copy_to_shadow(file: str, copy: str, flags: int) -> None:
    """A large file starts empty in the shadow, which is right unless the process goes on to read it."""
    if not flags & os.O_TRUNC and os.path.getsize(file) <= LARGEST_COPY:
        shutil.copy(file, copy)
    elif flags & os.O_ACCMODE == os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND):
        raise OSError(errno.EROFS, "The file is too large to change in the shadow.")
    else:
        open(copy, "w").close()


def _writes(call: Call, where: _Where) -> bool:
    assert where.path is not None
    return bool(call.number(where.path + 1) & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC))


def _is_stream(path: str) -> bool:
    """Says whether the path is a device such as /dev/null or a GPU, or a pipe between traced processes."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISCHR(mode) or (stat.S_ISFIFO(mode) and path.startswith("/proc/"))
