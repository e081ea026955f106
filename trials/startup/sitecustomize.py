"""Python runs this as it starts, when its folder is on PYTHONPATH. It loads and arms the probe."""

import os
import sys
from importlib import import_module


def _load_package() -> None:
    from importlib.util import module_from_spec, spec_from_file_location
    from pathlib import Path

    here = Path(__file__).parent
    spec = spec_from_file_location("autotune_trials", here.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _run_hidden_sitecustomize() -> None:
    """Runs the user's own `sitecustomize`, which Python skipped because ours comes first on the path."""
    ours = sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
    try:
        import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = ours
        if error.name != __name__:
            raise


def _arm() -> None:
    """Python would only print an error in this file, and then train without the probe."""
    try:
        _load_package()
        import_module("autotune_trials.loopback").arm()
        import_module("autotune_trials.script.startup").arm()
    except BaseException:
        import_module("traceback").print_exc()
        print("autotune's probe did not load, so this process ends here.", file=sys.stderr, flush=True)
        os._exit(1)


try:
    _run_hidden_sitecustomize()
finally:
    # A launch script may start older Pythons too, for other work.
    if sys.version_info >= (3, 10):  # noqa: UP036
        _arm()
