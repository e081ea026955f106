"""Tells the driver what a launch command would train, and goes no further. It needs no GPU.

In torchrun it starts the first rank alone. In that rank it reports the arguments once Megatron has them.
The report goes through a socket, since the environment in it holds the user's secrets.
"""

import enum
import functools
import gc
import json
import os
import re
import site
import socket
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ..hooks import after_import, around, before_import
from ..standins import te

SOCKET, OUTPUT = "socket", "output"  # in the capture's folder
# These hold the nodes and the ranks per node that the launcher would start, if it gives them.
NODES_VARIABLE, PER_NODE_VARIABLE = "AUTOTUNE_NODES", "AUTOTUNE_RANKS_PER_NODE"
GPUS_VARIABLE = "AUTOTUNE_GPUS"  # It holds --gpus, for a command that gives no number.


class Capture:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.start = {"python": sys.executable, "arguments": sys.orig_argv[1:], "cwd": str(Path.cwd())}
        self.env = dict(os.environ)
        self.per_node = int(os.environ.get(PER_NODE_VARIABLE) or 0)
        nodes = int(os.environ.get(NODES_VARIABLE) or 1)
        self.gpus = nodes * self.per_node or int(os.environ.get("WORLD_SIZE") or 0)

    def arm(self) -> None:
        after_import("torch.distributed.launcher.api", self.replace_launcher)
        before_import("megatron", self.prepare)

    @property
    def world_size(self) -> int:
        """The number of ranks, or 0 if neither the command nor --gpus gives it."""
        return self.gpus or int(os.environ.get(GPUS_VARIABLE) or 0)

    def world_size_for(self, shards: int) -> int:
        """Returns a world size that `shards` divides. The command's own number comes before --gpus."""
        sizes = [size for size in (self.gpus, int(os.environ.get(GPUS_VARIABLE) or 0)) if size]
        return next((size for size in sizes if size % shards == 0), sizes[0] if sizes else shards)

    def divert_output(self) -> None:
        """Sends this process's output to the driver, and not into the user's own log."""
        output = os.open(self.folder / OUTPUT, os.O_WRONLY)
        os.dup2(output, 1)
        os.dup2(output, 2)

    def replace_launcher(self, api: Any) -> None:
        counted_by_torch = False
        for index, word in enumerate(sys.argv):
            pair = f"{sys.argv[index - 1]}={word}" if "=" not in word else word
            # With no GPU, `gpu` would fail and `auto` would count the CPU cores.
            if re.fullmatch(r"--nproc.per.node=(gpu|auto)", pair):
                sys.argv[index], counted_by_torch = re.sub("(gpu|auto)$", "1", word), True

        def launch_agent(config: Any, entrypoint: Any, arguments: list[str], *_: Any, **__: Any) -> None:
            if not isinstance(entrypoint, str):
                self.refuse("It starts its ranks from a Python function. Launch the script with torchrun.")
            per_node = os.environ.get("SLURM_GPUS_ON_NODE", 0) if counted_by_torch else config.nproc_per_node
            env = os.environ | {NODES_VARIABLE: str(config.max_nodes), PER_NODE_VARIABLE: str(per_node)}
            env |= {"RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
            env.pop("WORLD_SIZE", None)
            if ranks := config.max_nodes * int(per_node) or os.environ.get(GPUS_VARIABLE):
                env["WORLD_SIZE"] = str(ranks)
            words = [word for word in arguments if "${local_rank}" not in word]  # The rank has LOCAL_RANK.
            os.execvpe(entrypoint, [entrypoint, *words], env)

        api.launch_agent = launch_agent

    def prepare(self) -> None:
        """Lets a script get as far as its arguments on a login node, with no other rank."""
        gc.disable()  # Collecting is much of the imports' time, and this process only imports.
        import torch
        import torch.distributed as dist

        def join_nobody(original: Callable[..., None], *_: Any, **__: Any) -> None:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            original("fake", rank=0, world_size=self.world_size or 1, store=FakeStore())

        around(dist, "init_process_group", join_nobody)
        if not torch.cuda.is_available():
            vars(torch.cuda).update(set_device=lambda *_: None, get_device_capability=lambda *_: (9, 0))
            try:
                import transformer_engine.pytorch  # noqa: F401
            except Exception:  # Its library needs the NVIDIA driver, and Megatron catches only ImportError.
                for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
                    del sys.modules[name]
                sys.modules["transformer_engine"] = None  # type: ignore[assignment]
                if not te.why_unused():  # Some scripts cannot be imported without it.
                    from ..standins.cuda import run_on_cpu

                    te.install(run_on_cpu())

    def report(self, **facts: Any) -> NoReturn:
        import megatron.core

        main = sys.modules["__main__"]
        found = {
            "env": self.env,
            "gpus": self.gpus or None,
            "gpus_per_node": self.per_node or None,
            "script": getattr(main, "__file__", None) or sys.argv[0],
            "megatron_folder": str(Path(megatron.core.__file__).parents[2]),
            "megatron_version": megatron.core.__version__,
            "own_layers": dict(_own_layers()),
        }
        finish(self.folder, {"kind": "captured", **self.start, **found, **facts})

    def refuse(self, reason: str) -> NoReturn:
        finish(self.folder, {"kind": "refused", "reason": reason})


def tokenizer_facts(build: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"vocab_size": build().vocab_size}
    except Exception as error:  # The tokenizer's files may be on the compute nodes only.
        return {"tokenizer_error": f"{type(error).__name__}: {error}"}


def finish(folder: Path, message: dict[str, Any]) -> NoReturn:
    """Reports to the driver, and exits once that has the report. The rest of the script is in its sandbox."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(folder / SOCKET))
            connection.sendall(json.dumps(message, default=_plain).encode() + b"\n")
            connection.recv(1)
    finally:
        os._exit(0)


def _plain(value: Any) -> str:
    return value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", None) or str(value)


def _own_layers() -> Iterator[tuple[str, str]]:
    """Yields the name and file of each torch module class that is not from Megatron or a library."""
    import torch

    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    known: tuple[str, ...] = (
        "megatron",
        "torch",
        "transformer_engine",
        "apex",
        "modelopt",
        "transformers",
        "peft",
    )
    known += ("swift", "mcore_bridge", __name__.partition(".")[0])  # The last has our stand-ins.
    classes = [torch.nn.Module]
    while classes:
        layer = classes.pop()
        classes += type.__subclasses__(layer)
        file = getattr(sys.modules.get(layer.__module__), "__file__", None) or ""
        if not file or file.startswith(libraries) or layer.__module__.split(".")[0] in known:
            continue
        if "-packages/" not in file and not any(file in _installed_files(folder) for folder in sys.path):
            yield layer.__name__, str(Path(file).absolute())


@functools.cache
def _installed_files(folder: str) -> set[str]:
    """Returns the files that an installer put into a folder, as `pip install --target` does."""
    records = Path(folder).absolute().glob("*.dist-info/RECORD")
    return {
        str(record.parents[1] / line.partition(",")[0])
        for record in records
        for line in record.read_text(errors="replace").splitlines()
        if ".py," in line
    }
