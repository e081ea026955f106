"""The shell syntax around a pasted command, and inside its values."""

import random
import shlex
from pathlib import Path

import pytest

from autotune.errors import InputError
from autotune.trainers.megatron_lm.read_command import read_command

COMMAND = "torchrun --nproc-per-node 8 train.py --num-layers 2"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("'$HOME'", "$HOME"),
        (r"\$HOME", "$HOME"),
        (r'"\$HOME \"a\" \n"', r'$HOME "a" \n'),
        (r"'\$'", r"\$"),
        ("';'", ";"),
        ('">"', ">"),
        ('""', ""),
        ("run#3 # a comment, isn't it", "run#3"),
        (r"a\ b", "a b"),
        ('"/data/\\\npile"', "/data/pile"),
        ("'Et*3|(tt|)*29'", "Et*3|(tt|)*29"),
        ("'/data/*.bin'", "/data/*.bin"),
        ("~/data", str(Path.home() / "data")),
        ("'~/data'", "~/data"),
        ("16 >log 2>&1", "16"),
        ("16 > \\\n  log", "16"),
        ("last\\", "last"),
    ],
)
def test_a_value_is_what_bash_would_pass(typed, value):
    assert read_command(f"{COMMAND} --name {typed}").typed[2:] == ("--name", value)


def test_any_quoted_value_reads_back():
    rng = random.Random(0)
    for _ in range(500):
        value = "".join(rng.choices("a $`'\"\\\n#;&|()<>*/~{}é", k=6))
        assert read_command(f"{COMMAND} --name {shlex.quote(value)}").values["name"] == value


@pytest.mark.parametrize(
    "before",
    [
        "$ ",
        "(base) me@login:~$ ",
        "My run (the slow one):\n",
        "DATA=<path to the data>\n",
        "scontrol show hostnames | sort | head -1\n",
        'HERE=$(dirname "$(readlink -f "$0")")\n',
        "# ends in a backslash \\\n",
        "sbatch <<EOF\n",
        "srun --container-image <image> \\\n  --mpi=pmix ",
    ],
)
def test_what_comes_before_the_command_does_not_change_it(before):
    command = read_command(f"{before}{COMMAND} > log\n")
    assert (command.script, command.typed, command.gpus) == ("train.py", ("--num-layers", "2"), 8)


def test_an_escaped_variable_is_a_variable_to_the_inner_shell():
    with pytest.raises(InputError, match=r"unexpanded.*\$TP"):
        read_command(rf'bash -c "{COMMAND} --tensor-model-parallel-size \$TP"')
