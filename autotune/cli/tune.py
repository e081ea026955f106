"""`autotune` without a command runs a study."""

from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

import click

from autotune.cli.options import GroupedCommand, stacked, study_flags
from autotune.errors import InputError
from autotune.options import Options

if TYPE_CHECKING:
    from autotune.launch.start_server import StartServers

EPILOG = """\b
Other commands, each with its own --help:
  predict    estimate one config's memory and time  export     write best.yaml for a trainer
  train      train from best.yaml                   report     rewrite report.html
  dashboard  serve the report, live                 doctor     show what this machine can run
  simulate   run a launch command on CPU ranks      plan       estimate GPUs, days and cost
  calibrate  fit a GPU type to your cluster's runs  selftest   try every knob here
  rerun      run one trial of a study again

\b
Examples:
  autotune --model esm2-15b --gpus 8
  autotune -- bash train.sh
  autotune --model llama3-8b --gpus 16 --memory-budget 70GiB --target bridge --time-budget 1h
  autotune --from train.log --space memory
  autotune --model esm2-15b --gpus 64 --slurm --slurm-account bio --slurm-time 2h

Exit status: 0 with a config, 2 for bad input, 3 if nothing fits, else 1."""

slurm_options = stacked(
    click.option("--slurm", is_flag=True, help="Submit the study as one requeueable batch job."),
    click.option("--slurm-account", metavar="NAME"),
    click.option("--slurm-partition", metavar="NAME"),
    click.option("--slurm-time", metavar="TIME", help="The job's time limit."),
    click.option(
        "--slurm-option", multiple=True, metavar="OPT", help="For sbatch, like --container-image=X."
    ),
)


@click.command(
    cls=GroupedCommand,
    epilog=EPILOG,
    options_metavar="[OPTIONS] [-- YOUR LAUNCH COMMAND]",
    no_args_is_help=True,
)
@study_flags()
@click.option("--dry-run", is_flag=True, help="Show the plan and its cost, and stop.")
@slurm_options
@click.version_option(package_name="megatron-autotune")
@click.pass_obj
def command(launch: tuple[str, ...], dry_run: bool, slurm: bool, **flags: Any) -> None:
    """Finds the fastest Megatron-Core config that fits, and writes best.yaml."""
    from autotune.launch.start_server import StartServers

    with closing(StartServers()) as servers:
        if not (dry_run or launch) and (slurm or flags["backend"].lower() in ("auto", "predict")):
            servers.warm_up(flags["python"])  # This comes before our own imports, which take seconds too.
        _tune(launch, dry_run, slurm, servers, flags)


def _tune(
    launch: tuple[str, ...], dry_run: bool, slurm: bool, servers: "StartServers", flags: dict[str, Any]
) -> None:
    from autotune.cli import briefing, submit
    from autotune.report.terminal import Terminal, TrialLines
    from autotune.study.outputs import written_files
    from autotune.study.plan import plan_study
    from autotune.study.run import require_winner, run_study

    batch = submit.BatchJob(
        *(flags.pop(f"slurm_{name}") for name in ("account", "partition", "time", "option"))
    )
    options = Options(command=launch, **flags)
    if any(batch) and not slurm:
        raise InputError("The --slurm-* options need --slurm.")
    terminal = Terminal()
    if slurm:
        submit.submit(terminal, options, batch, dry_run, servers)
        return
    problem = plan_study(options)
    briefing.announce(terminal, problem)
    if dry_run:
        briefing.preview(terminal, problem, ran_setup=options.run_setup and bool(options.command))
        return
    lines = TrialLines(terminal, problem.setup.budget, problem.folder)
    with lines.spinners if terminal.live else nullcontext():
        study = run_study(problem, lines, servers)
    terminal.summary(study, problem.folder, written_files(problem.folder))
    require_winner(study)
