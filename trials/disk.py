"""Detects whether a checkpoint is still on its way to or from the disk."""

import contextlib
import re
from pathlib import Path

LEAST_BYTES = 2**20


class DiskActivity:
    def __init__(self, folder: Path, proc: Path = Path("/proc")) -> None:
        self.folder, self.proc = folder, proc
        self._moved, self._least_cached = self._bytes_moved(), self._bytes_cached()

    def advanced(self) -> bool:
        """Says whether files have grown or been read, or the page cache has drained, since the last call.

        A large host takes a whole checkpoint into its page cache, and no file grows while `fsync` drains it.
        Only a new low of the cache counts, so other programs' writes cannot hide a hang for ever.
        """
        moved, cached = self._bytes_moved(), self._bytes_cached()
        if moved < self._moved + LEAST_BYTES and cached > self._least_cached - LEAST_BYTES:
            return False
        self._moved, self._least_cached = max(moved, self._moved), cached
        return True

    def _bytes_moved(self) -> int:
        """Counts the bytes that all ranks have written to the folder, and those that this rank has read."""
        with contextlib.suppress(OSError):  # A file was just renamed, or this is not Linux.
            read = int((self.proc / "self/io").read_text().split()[1])
            return read + sum(file.stat().st_size for file in self.folder.rglob("*"))
        return 0

    def _bytes_cached(self) -> int:
        """Counts the bytes that the host has yet to write to any disk."""
        with contextlib.suppress(OSError):
            sizes = re.findall(r"^(?:Dirty|Writeback): +(\d+) kB", (self.proc / "meminfo").read_text(), re.M)
            return 1024 * sum(map(int, sizes))
        return 0
