"""Uses Landlock, the kernel's own guard against changes to files, which Linux has had since 5.13."""

import os
import struct
from collections.abc import Iterable

from autotune.sandbox.libc import syscall

SWITCH_VARIABLE = "AUTOTUNE_LANDLOCK"
_ASK_VERSION, _PATH_BENEATH = 1, 1
# The rights to write a file, remove a folder or a file, and make a folder, a file, a FIFO or a link.
_CHANGES = sum(1 << bit for bit in (1, 4, 5, 7, 8, 10, 12))
_REFER, _TRUNCATE = 1 << 13, 1 << 14


def version() -> int:
    """Returns the version of Landlock's interface, or 0 where it is absent or switched off."""
    if os.environ.get(SWITCH_VARIABLE) == "0":
        return 0
    try:
        return syscall("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict_changes_to(folders: Iterable[str]) -> None:
    """Binds this process and all that it starts, if the kernel can."""
    # The first version forbids every move between two folders, which caches and checkpoints need.
    if (found := version()) < 2:
        return
    rights = _CHANGES | _REFER | (_TRUNCATE if found >= 3 else 0)
    rules = syscall("landlock_create_ruleset", struct.pack("Q", rights), 8, 0)
    for folder in folders:
        opened = os.open(folder, os.O_PATH)
        syscall("landlock_add_rule", rules, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
    syscall("landlock_restrict_self", rules, 0)
