"""Hides Transformer Engine's bare Python package, which the `simulate` extra installs, from other programs.

Without its libraries that package raises RuntimeError on import, which breaks Megatron and peft. This file is
also installed as a top-level module, and the .pth file beside it runs it as Python starts. It does nothing
unless Transformer Engine is installed in the same folder, and it never hides a complete install.
"""

import os
import sys
from importlib import machinery

_PACKAGE = "transformer_engine"
_FOLDER = os.path.dirname(__file__)  # noqa: PTH120 (importing pathlib would slow every Python's start)


def is_bare() -> bool:
    """Says whether Transformer Engine is installed as a pure-Python wheel, without its core library."""
    from importlib import metadata

    try:
        wheel = metadata.distribution(_PACKAGE).read_text("WHEEL") or ""
    except metadata.PackageNotFoundError:
        return False
    if "root-is-purelib: true" not in wheel.lower():
        return False
    names = ((found.name or "").lower() for found in metadata.distributions())
    return not any(name.replace("_", "-").startswith("transformer-engine-cu") for name in names)


class _FolderFinder(machinery.FileFinder):
    """Python's usual finder for a folder, except that it does not find the bare package."""

    def find_spec(self, fullname: str, target: object = None) -> machinery.ModuleSpec | None:
        # With that variable set, as the stand-in kernels set it, the package loads no library.
        if fullname == _PACKAGE and "NVTE_PROJECT_BUILDING" not in os.environ and is_bare():
            return None
        return super().find_spec(fullname)


def _is_our_folder(path: str) -> bool:
    """Some virtual environments have the folder on their path twice, under `lib` and `lib64`."""
    return path.endswith("-packages") and os.path.realpath(path) == os.path.realpath(_FOLDER)


def _finder_for(path: str) -> _FolderFinder:
    if not _is_our_folder(path):
        raise ImportError("Python's own finders handle every other folder.")
    return _FolderFinder(
        path,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def register() -> None:
    if os.path.isdir(f"{_FOLDER}/{_PACKAGE}") and _finder_for not in sys.path_hooks:  # noqa: PTH112
        sys.path_hooks.insert(0, _finder_for)
        for path in list(filter(_is_our_folder, sys.path_importer_cache)):
            del sys.path_importer_cache[path]
