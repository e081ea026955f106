"""Decides what capture does with each program that a script starts. One that is not listed is skipped."""

import enum
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.sandbox.shadow import LARGEST_COPY


class Kind(enum.Enum):
    SHELL = enum.auto()  # It runs, and each program that it starts is judged in turn.
    WRAPPER = enum.auto()  # The same goes for a program such as `timeout`.
    PROFILER = enum.auto()  # It is left out, and the Python command in its arguments runs alone.
    TOOL = enum.auto()  # It runs, since the script may need its output. Its changes are discarded.
    TRAINING = enum.auto()  # It is Python that uses Megatron, so it runs with the probe.
    PYTHON = enum.auto()  # It is other Python, which is tried as training only if nothing else is.
    OTHER = enum.auto()


_SHELLS = re.compile(r"(ba|da|z|k|c|tc)?sh")
_PYTHONS = re.compile(r"python[\d.]*|torchrun")
_WRAPPERS = re.compile(
    r"env|timeout|nohup|nice|ionice|setsid|stdbuf|time|taskset|xargs|make|flock|pyenv(-[\w-]+)?"
)
_PROFILERS = ("nsys", "ncu", "numactl", "bindpcie", "py-spy")
_TOOLS = """
    [ addto arch awk base64 basename bc bzcat cat chmod cksum cmp column comm cut date df diff dirname du
    echo egrep envsubst expr false fgrep find fold free gawk getconf getent getopt grep groups head hostname
    ibdev2netdev ibstat ibv_devices ibv_devinfo id jq ld-linux-aarch64.so ld-linux-x86-64.so ldconfig ldd
    lmod locale logname ls lsb_release lscpu lsof lua luajit manpath mawk md5sum mkdir mktemp ml_cmd
    modulecmd modulecmd.tcl mv netstat nl nproc nvcc od paste pgrep pidof printenv printf ps ptxas pwd
    readlink realpath rev sed seq sha1sum sha256sum shuf sort ss stat stty tac tail tclsh tee test touch
    tput tr true tty uname uniq uuidgen wc which whoami xxd xzcat yes yq zcat zgrep zstdcat
""".split()  # noqa: SIM905
# These programs run only with arguments that ask a question.
_QUESTIONS = {
    "git": r"(-C \S+ |--no-pager )*(rev-\w+|describe|log|show|diff|status|symbolic-ref|branch|config)\b",
    "nvidia-smi": r"(-L|--list-gpus|-q|--query\S*|--format\S*|-i \S+|--id=\S+|topo -m| )*$",
    "ip": r"(-\S+ )*(a|addr|address|link|r|route)( (show|list|get)\b|$)",
    "ifconfig": r"\S*$",
    **dict.fromkeys(("pip", "pip3"), r"(list|show|freeze|--version)\b"),
    **dict.fromkeys(("gzip", "gunzip"), r"-\w*[cl]"),
    "openssl": r"rand\b",
    **dict.fromkeys(("conda", "mamba", "micromamba"), r"(shell|info)\b"),
    "spack": r"(load|location|env activate)\b",
}
_ENVIRONMENT_RUNNERS = ("conda", "mamba", "micromamba", "uv", "poetry", "pixi", "asdf", "mise")
_CONTAINERS = ("docker", "podman", "apptainer", "singularity", "enroot")
_LAUNCHERS = (
    "ssh",
    "pdsh",
    "mpirun",
    "mpiexec",
    "deepspeed",
    "salloc",
    "qsub",
    "bsub",
    "kubectl",
    "sky",
    "ray",
)
_TRAINING_FLAG = re.compile(r"--((micro|global)[-_]batch[-_]size|num[-_]layers)(=.*)?")
_IMPORTS_MEGATRON = re.compile(r"\bmegatron\.(bridge\.)?training\b")
_STARTS_LOOP = re.compile(r"\b(pretrain|finetune)\(")
_TORCHRUN = re.compile(r"(.*/)?torchrun|torch\.distributed\.(run|launch)")
LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|(train|finetun)\w*\.py|megatron (sft|pt)\b")


def launches_elsewhere(words: Sequence[str]) -> str | None:
    """Returns advice if the command may start the training where the probe cannot follow."""
    name = Path(words[0]).name if words else ""
    if name in _CONTAINERS:
        return f"It launches through {name}. Start a shell in the container, and run autotune there."
    is_followed = name in ("sbatch", *_TOOLS) or _PYTHONS.fullmatch(name) or name in _ENVIRONMENT_RUNNERS
    handed = " ".join(words[1:]).split()
    is_handed_training = any(_TRAINING_FLAG.fullmatch(word) or _TORCHRUN.fullmatch(word) for word in handed)
    if name in _LAUNCHERS or (is_handed_training and not is_followed):
        advice = "Give autotune the torchrun or python command that it would run, with --gpus."
        return f"It launches through {name}. {advice}"
    return None


@dataclass(frozen=True)
class Command:
    """A command is one attempt to start a program."""

    path: str
    words: Sequence[str]
    env: Mapping[str, str]
    locate: Callable[[str], str]  # It gives the file that the process would read under a path.

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def arguments(self) -> Sequence[str]:
        return self.words[1:]

    @cached_property
    def interpreter(self) -> list[str]:
        """Returns the words of a script's `#!` line, without `env`. A text with no such line is a shell's."""
        text = self.source(self.path)
        if not text.startswith("#!"):
            return ["sh"] if text and "\0" not in text else []
        words = text[2:].partition("\n")[0].split()
        return [word for word in words[1:] if word != "-S"] if words and words[0].endswith("/env") else words

    @property
    def is_shell(self) -> bool:
        return bool(_SHELLS.fullmatch(self.name))

    @property
    def python_at(self) -> int | None:
        """Returns the place of the first argument that names Python or torchrun."""
        places = (at for at, word in enumerate(self.arguments) if _PYTHONS.fullmatch(Path(word).name))
        return next(places, None)

    @property
    def script_and_flags(self) -> tuple[str, ...]:
        """Returns a Python command without torchrun's own options, which may differ in a retry."""
        start = next((at for at, word in enumerate(self.words) if word.endswith(".py")), 0)
        return tuple(self.words[start:])

    def source(self, path: str) -> str:
        with suppress(OSError, ValueError):
            if (file := Path(self.locate(path))).is_file():
                with file.open(errors="replace") as stream:
                    return stream.read(2**18)
        return ""

    def kind(self, output_is_read: bool) -> Kind:
        name, asked = self.name, " ".join(self.arguments)
        if self.is_shell:
            return Kind.SHELL
        if _WRAPPERS.fullmatch(name) or (name in _ENVIRONMENT_RUNNERS and re.match("(run|exec) ", asked)):
            return Kind.WRAPPER
        if name in _PROFILERS and self.python_at is not None:
            return Kind.PROFILER
        if {name, name.rstrip("0123456789.")} & set(_TOOLS) or re.match(_QUESTIONS.get(name, "(?!)"), asked):
            return Kind.TOOL
        if name == "cp" and self._copies_little():
            return Kind.TOOL
        if _PYTHONS.fullmatch(name):
            return self._python_kind(output_is_read)
        return self._script_kind(output_is_read)

    def _script_kind(self, output_is_read: bool) -> Kind:
        """The user's own scripts are followed. One that is installed on the PATH is skipped."""
        interpreter, text = Path(self.interpreter[0]).name if self.interpreter else "", self.source(self.path)
        folders = {
            os.path.realpath(folder) for folder in os.get_exec_path(self.env) if folder.startswith("/")
        }
        is_installed = self.path.startswith("/") and os.path.realpath(Path(self.path).parent) in folders
        if _SHELLS.fullmatch(interpreter) and (not is_installed or LAUNCHER.search(text)):
            return Kind.SHELL
        if _PYTHONS.fullmatch(interpreter) and (
            not is_installed or re.search("train|finetun|megatron", text)
        ):
            return self._python_kind(output_is_read)
        return Kind.OTHER

    def _python_kind(self, output_is_read: bool) -> Kind:
        script = self.script_and_flags[0] if self.script_and_flags[0].endswith(".py") else self.path
        code = f"{self.source(script)} {shlex.join(self.arguments)}"
        is_launcher = any(map(_TORCHRUN.fullmatch, (self.name, *self.arguments)))
        if Path(script).name.startswith("pretrain") or (
            _IMPORTS_MEGATRON.search(code) and _STARTS_LOOP.search(code)
        ):
            return Kind.TRAINING
        if "swift.cli._megatron" in code and {"sft", "pt"} & set(self.arguments[:2]):
            return Kind.TRAINING
        if output_is_read and not is_launcher:  # `$(python layers.py --global-batch-size 8)` only computes.
            return Kind.TOOL
        if any(map(_TRAINING_FLAG.fullmatch, self.arguments)):
            return Kind.TRAINING
        first = next((word for word in self.arguments if word not in ("-u", "-B", "-I", "-E", "-S")), "-")
        return Kind.TOOL if first in ("-c", "-", "-V", "--version") else Kind.PYTHON

    def _copies_little(self) -> bool:
        sources = [Path(self.locate(word)) for word in self.arguments if not word.startswith("-")][:-1]
        return all(file.is_file() and file.stat().st_size <= LARGEST_COPY for file in sources)
