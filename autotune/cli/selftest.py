"""`autotune selftest` tries each knob, as the first run on a new cluster."""

import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from autotune.cli.options import choice
from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.nvml import visible_devices
from autotune.cluster.selection import select_resources
from autotune.cluster.slurm import current_allocation
from autotune.errors import AutotuneError, InputError, unknown_name
from autotune.files import write_atomic
from autotune.knobs.config import KNOBS
from autotune.report.terminal import Terminal
from autotune.selftest import summary
from autotune.selftest.cases import cases
from autotune.selftest.run import SelfTest


@click.command()
@click.option(
    "--gpus", type=click.IntRange(1), metavar="N", help="1, or an even number. [2, or 1 if that is all]"
)
@click.option("--backend", type=choice("cuda", "cpu"), metavar="NAME", help="cuda or cpu. [cuda with a GPU]")
@click.option("--gpu-type", metavar="TYPE", help="A name or a YAML file. [detected]")
@click.option("--knob", "knobs", multiple=True, metavar="NAME", help="Test only this one. Repeatable.")
@click.option("--python", metavar="PATH", help="The interpreter that runs trials. [as for a study]")
@click.option("--out", default="autotune-selftest.json", metavar="FILE", help="[autotune-selftest.json]")
def command(
    gpus: int | None,
    backend: str | None,
    gpu_type: str | None,
    knobs: tuple[str, ...],
    python: str | None,
    out: str,
) -> None:
    """Runs each searched knob that this software allows, off and on, in real trials of a tiny job.

    It checks that each knob has its intended effect and does not change the loss.
    Its file holds no secrets, so it can go with a bug report. The exit status is 1 if any knob fails.
    """
    searched = [name for name, knob in KNOBS.items() if not knob.held]
    if unknown := [name for name in knobs if name not in searched]:
        raise unknown_name("searched knob", unknown[0], searched)
    if (path := Path(out).expanduser().absolute()).is_dir() or not path.parent.is_dir():
        raise InputError(f"--out {out} must name a file in a folder that exists.")
    if gpus and gpus > 1 and gpus % 2:
        raise InputError(f"Layouts split the model in two, so --gpus must be 1 or even, not {gpus}.")
    if gpus is None:
        allocation = current_allocation()
        found = allocation.nodes * allocation.gpus_per_node if allocation else 0
        gpus = 1 if backend != "cpu" and (found or len(visible_devices())) == 1 else 2
    interpreter = choose_interpreter(python)
    resources = select_resources(backend or "auto", gpus, gpu_type, interpreter=interpreter)
    if resources.backend == "predict":
        resources = select_resources("cpu", gpus, interpreter=interpreter)

    terminal = Terminal()
    for note in resources.notes:
        terminal.say(note, "yellow")
    terminal.say(f"Trials run on {gpus} x {resources.gpu.name}, in {resources.stack_line}")
    chosen = [case for case in cases(resources) if not knobs or case.changes.keys() & set(knobs)]
    findings, finished = [], False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The results so far are still written.
    # The folder goes beside the output file, since every node has to reach it.
    with TemporaryDirectory(prefix="autotune-selftest-", dir=path.parent) as folder:
        with closing(SelfTest(resources, gpus, Path(folder))) as test, suppress(KeyboardInterrupt):
            resources.check_job(test.job("esm"))
            for finding in test.findings(chosen):
                findings.append(finding)
                if finding.status != "skipped":
                    terminal.say(f"  {finding.name}: {finding.status}", "dim")
            finished = True
        write_atomic(path, summary.attachment(resources, findings, test.trials))
    terminal.say("\n".join(["", *summary.table(findings), f"Written to {out}."]))
    if not finished:
        raise AutotuneError("It was interrupted, so the other knobs are untested.")
    if any(finding.status == "FAILED" for finding in findings):
        sys.exit(1)
