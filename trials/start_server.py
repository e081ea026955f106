"""Starts configs on meta tensors: `python -m autotune_trials.start_server [--local-layers]`.

It imports Megatron once, and forks for each folder that it reads from its input. The child runs that folder's
plan as any rank would, and leaves its report or its error there. The server then prints an empty line.
"""

import contextlib
import gc
import os
import select
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from . import runtime
from .files import LOG_FILE
from .plan import RankPlan

TIMEOUT_S = 300


def serve(transformer_engine: bool) -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # Libraries print as they load.
    _load(transformer_engine)
    for line in sys.stdin:
        if child := os.fork():
            os.waitpid(child, 0)
            os.write(replies, b"\n")
        else:
            _run(Path(line.removesuffix("\n")))


def _load(transformer_engine: bool) -> None:
    gc.disable()
    runtime.prepare(on_gpu=False, transformer_engine=transformer_engine)
    from .standins import cuda, te
    from .standins.training_loop import run_training_loop_on

    device = cuda.join_on_meta(0, 1, fused_attention=True)
    if transformer_engine:
        te.install(device)
    run_training_loop_on(device)
    for name in (".builtin.__main__", ".builtin.trainer", ".probe", ".script.megatron_lm", ".script.loop"):
        import_module(name, __package__)
    with contextlib.suppress(ImportError):  # Older releases lack it, and then the built-in trainer runs.
        import_module(".script.stock", __package__).build_parser_once()
    gc.freeze()


def _run(folder: Path) -> NoReturn:
    try:
        signal.alarm(TIMEOUT_S)
        threading.Thread(target=_end_with_driver, daemon=True).start()
        log = os.open(folder / LOG_FILE, os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        plan = RankPlan.read(folder)
        os.environ.update(plan.env, RANK=str(plan.meta_rank), LOCAL_RANK="0", WORLD_SIZE=str(plan.ranks))
        _reread_variables(plan)
        if "stock" in plan.trainer:
            _run_stock_script(folder)
        else:
            import_module(".builtin.__main__", __package__).main([folder])
    finally:
        runtime.leave(0)


def _end_with_driver() -> None:
    """Ends this process as soon as the driver has gone.

    The driver writes nothing during a start, so the input becomes readable only if the driver is gone.
    """
    select.select([sys.stdin], [], [])
    os._exit(1)


def _reread_variables(plan: RankPlan) -> None:
    """Transformer Engine reads some switches as it loads, into constants of the same names."""
    switches = {name: value == "1" for name, value in plan.env.items() if name.startswith("NVTE_")}
    for name, module in list(sys.modules.items()):
        if module and name.startswith("transformer_engine."):
            vars(module).update({switch: on for switch, on in switches.items() if switch in vars(module)})


def _run_stock_script(folder: Path) -> None:
    from .script import megatron_lm, stock
    from .script.trial import ScriptTrial

    del sys.argv[1:]
    trial = ScriptTrial(folder)
    try:
        trial.start()
        megatron_lm.hook(trial)
        stock.main(**trial.plan.trainer["stock"])
    except BaseException as error:
        trial.fail(error)


if __name__ == "__main__":
    serve("--local-layers" not in sys.argv)
    runtime.leave(0)
