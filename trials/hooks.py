"""Runs code just before or just after a module is first imported."""

import functools
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any


class _Hooks(MetaPathFinder):
    def __init__(self) -> None:
        self.before: dict[str, list[Callable[[], object]]] = {}
        self.after: dict[str, list[Callable[[Any], object]]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for hook in self.before.pop(name, ()):
            hook()
        if name not in self.after:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for hook in self.after.pop(name, ()):
                    hook(module)

            spec.loader.exec_module = exec_module
        return spec


@functools.cache
def _hooks() -> _Hooks:
    sys.meta_path.insert(0, hooks := _Hooks())
    return hooks


def before_import(name: str, hook: Callable[[], object]) -> None:
    _hooks().before.setdefault(name, []).append(hook)


def after_import(name: str, hook: Callable[[Any], object]) -> None:
    """Calls the hook on the module. A later `from name import function` gets the hook's replacement."""
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        _hooks().after.setdefault(name, []).append(hook)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function by `wrapper`, which gets the original and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, call)
