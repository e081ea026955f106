"""`autotune doctor` shows what this machine can run, and how to install the rest."""

import shutil
import sys
import textwrap
from collections import Counter

import click

from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.node_info import Node, problems, survey, trainer_problem
from autotune.cluster.packages import te_install_command
from autotune.cluster.resources import MUON_REMEDY, Resources, runs_muon
from autotune.cluster.slurm import current_allocation
from autotune.job.gpus import match_gpu
from autotune.job.loading import load_model, make_job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS
from autotune.space.legal import legal_configs
from autotune.space.space import load_space
from autotune.units import format_gib

_LABEL_WIDTH = 21


@click.command()
@click.option("--python", metavar="PATH", help="The interpreter to examine. [the one that trials would use]")
def command(python: str | None) -> None:
    """Reports the GPUs, the training software and Slurm, and which knobs this software can run.

    Inside a Slurm allocation it asks every node. The exit status is 1 if something keeps trials from running.
    """
    allocation, asked = current_allocation(), ("auto", choose_interpreter(python), True)
    nodes = allocation.survey(*asked) if allocation else [survey(*asked)]
    _hardware(nodes)
    _software(nodes[0])
    if allocation:
        _row(
            "Slurm", f"job {allocation.job_id}; trials start with srun on {', '.join(n.name for n in nodes)}"
        )
    else:
        sbatch = shutil.which("sbatch")
        _row("Slurm", f"{sbatch}; `--slurm` submits a study" if sbatch else "not found; one node needs none")
    click.echo()
    _knobs(nodes[0])
    click.echo()
    found = [*problems(nodes, cuda=True), *filter(None, [trainer_problem(nodes[0])])]
    for problem in found:
        _row("Problem", problem)
    if found:
        _row("Backends", "predict")
        sys.exit(1)
    gpu = nodes[0].devices
    _row("Backends", "cuda (the default here), cpu, predict" if gpu else "predict (the default here), cpu")


def _hardware(nodes: list[Node]) -> None:
    kinds = Counter((device.name, round(device.memory_gib, 1)) for node in nodes for device in node.devices)
    for (name, memory), count in kinds.items():
        gpu = match_gpu(name, memory)
        known = f"as {gpu.name}" if gpu else "not a known type: pass --gpu-type"
        _row("GPUs", f"{count} x {name}, {format_gib(memory)}, {known}")
    if not kinds:
        _row("GPUs", "none visible")
    for node in nodes:
        for device in node.devices:
            if device.in_use:
                _row("Busy", f"{node.name}: {device.occupancy()}")
    _row("Host memory", format_gib(min(node.memory_gib for node in nodes)))
    limits = [node.locked_memory_gib for node in nodes if node.locked_memory_gib is not None]
    advice = "InfiniBand and RoCE need `ulimit -l unlimited`"
    _row("Locked memory", f"{format_gib(min(limits))}; {advice}" if limits else "unlimited")


def _software(node: Node) -> None:
    from autotune.trials.survey import PACKAGES

    for name in ("python", "torch", "cuda", "nccl", *list(PACKAGES)[1:]):
        version = node.versions.get(
            name, "not in this torch" if name in ("cuda", "nccl") else "not installed"
        )
        broken = name in PACKAGES and name in node.versions and name in node.broken
        facts = [version, "does not import" if broken else "", node.paths.get(name, "")]
        _row(name.upper() if name in ("cuda", "nccl") else name, ", ".join(filter(None, facts)))
    runs = f"Transformer Engine {node.te_standin.version} runs on CPU ranks and in traces"
    _row("Stand-in kernels", node.te_standin.why_not or runs)


def _knobs(node: Node) -> None:
    """Lists the knobs that this software can run, by applying their rules to a small Llama job."""
    job = make_job(load_model("llama3-8b"), 4, global_batch_size=4)
    job = job.but(model=job.model.but(num_layers=4))
    working = {name: version for name, version in node.versions.items() if name not in node.broken}
    resources = Resources(
        backend="cuda" if node.devices else "cpu",
        gpu=job.gpu,
        versions=working,
        standin_kernels=bool(node.te_standin.version),
    )

    def searched(software: Software, *optimizers: str) -> list[str]:
        spaces = [
            legal_configs(job.but(optimizer=name), software, load_space("default")) for name in optimizers
        ]
        tables = [side.table for space in spaces for side in (space.passes, space.updates)]
        return [
            name
            for name, knob in KNOBS.items()
            if knob.balanced
            or any(name in t.columns and not t.equals(name, knob.default).all() for t in tables)
        ]

    here = searched(resources.software, "adam", *(["muon"] if runs_muon(working) else []))
    _row("Knobs that run", ", ".join(here))
    label, listed = "Knobs that do not", set(here)
    for names, remedy in (
        (
            searched(Software(), "adam"),
            f"they need a GPU and Transformer Engine ({te_install_command(node.versions)}).",
        ),
        (searched(Software(), "muon"), MUON_REMEDY),
    ):
        if missing := [name for name in names if name not in listed]:
            _row(label, f"{', '.join(missing)}: {remedy}")
            label, listed = "", listed | set(missing)


def _row(label: str, text: str) -> None:
    first, rest = label.ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH
    click.echo(
        textwrap.fill(
            text,
            110,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
            break_long_words=False,
        )
    )
