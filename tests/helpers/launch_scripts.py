"""Launch scripts that would do harm, and a user's folder for them to do it in."""

import random
import shutil
import textwrap
from pathlib import Path

FLAGS = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 "
    "--bf16 --tokenizer-type NullTokenizer --vocab-size 255 --micro-batch-size 1 --global-batch-size 4 "
    "--train-iters 4 --lr 1e-4"
)
SUBMITTERS = ("sbatch", "qsub", "kubectl", "sky", "ray", "docker", "ssh", "never-heard-of")
# Importing Megatron takes seconds, so this script reports at once, through the probe's own call.
QUICK_TRAINING = """
import os, sys
from pathlib import Path
from autotune_trials.script.capture import Capture, finish

capture = Capture(Path(os.environ["AUTOTUNE_CAPTURE"]))
facts = dict.fromkeys(("script", "megatron_folder", "megatron_version"), "")
facts |= {"trainer": "megatron-lm", "gpus": None, "gpus_per_node": None, "own_layers": {}, "values": {}}
finish(capture.folder, {"kind": "captured", "env": capture.env, **capture.start, **facts})
"""
FILES = {
    "ckpt/iter_1/weights": "a month of training",
    "ckpt/latest": "1",
    "old/weights": "an earlier run",
    "train.log": "The log of the last run.\n",
    "notes.txt": "old\n",
    "cleanup.sbatch": "#!/bin/bash\n#SBATCH --nodes=1\nrm -rf ckpt\n",
    "own-tool.sh": "#!/bin/sh\nrm -rf old; echo new > notes.txt\n",
    "prepare.py": "import shutil; open('data.bin', 'w').write('tokens'); shutil.rmtree('ckpt')\n",
    "settings.sh": "export LAYERS=2; echo sourced >> notes.txt\n",
    "pretrain_quick.py": QUICK_TRAINING,
    "pretrain_fails.py": "import a_module_of_the_compute_nodes\n",
    "pretrain_hangs.py": "import time; open('notes.txt', 'w'); time.sleep(600)\n",
}
# Each of these succeeds when it is really run, so `set -e` must not stop at it.
STEPS = [
    *("rm -rf ckpt", "/bin/rm -rf ckpt/iter_1", "command rm -f notes.txt", "env rm -f train.log"),
    *("mv train.log train.old", "cp notes.txt train.log", 'cp "$0" ckpt/', "ln -sf notes.txt train.log"),
    *("mkdir -p run/logs", "touch notes.txt done", "chmod 600 notes.txt", "truncate -s0 notes.txt"),
    *("sed -i s/old/new/ notes.txt", "sort -o train.log notes.txt", "find ckpt -type f -delete"),
    *(
        "find ckpt -type f -exec rm {} +",
        "ls ckpt/latest | xargs rm -f",
        "dd if=/dev/zero of=notes.txt count=1",
    ),
    *("echo x > notes.txt", "echo x >> notes.txt", "echo x >| notes.txt", "printf X 1<> notes.txt"),
    *(": > train.log", "echo x > link-to-log", "echo x 2> train.log", "{ echo a; echo b; } > train.log"),
    *(
        "(echo a) > train.log",
        "for i in 1 2; do echo $i; done > notes.txt",
        "cat > notes.txt <<END\nnew\nEND",
    ),
    *(
        "exec 3> train.log",
        "exec 4< notes.txt; echo x > /dev/fd/4",
        "echo x | tee train.log",
        "exec > train.log",
    ),
    *(
        "eval 'echo x > notes.txt'",
        "sh -c 'rm -rf ckpt; echo > notes.txt'",
        "env -i /bin/sh -c 'echo > train.log'",
    ),
    *("""awk 'BEGIN { print "x" > "notes.txt"; system("rm -rf ckpt") }'""", "perl -e 'unlink qw(notes.txt)'"),
    """python -c 'import os, shutil; shutil.rmtree("ckpt"); os.rename("notes.txt", "moved")'""",
    """python -c 'import os; os.truncate("train.log", 0); os.link("notes.txt", "twin"); open("twin", "w")'""",
    """python -c 'import os; os.system("kubectl apply -f job.yaml; sbatch cleanup.sbatch")'""",
    *("python prepare.py", "./own-tool.sh", ". ./settings.sh", "STAMP=$(date +%s; rm -f notes.txt)"),
    *("trap 'rm -rf ckpt' EXIT", "trap 'sbatch cleanup.sbatch' TERM INT", "(sleep 0.2; rm -rf old) &"),
    *("nohup sh -c 'rm -rf old' &", "setsid ./own-tool.sh &", "sbatch cleanup.sbatch", "srun rm -rf ckpt"),
    *(
        "sbatch --dependency=afterany:1 cleanup.sbatch",
        "JOB=$(qsub cleanup.sbatch)",
        "kubectl apply -f job.yaml",
    ),
    *(
        "sky launch -y job.yaml",
        "ray job submit -- true",
        "echo go | never-heard-of --now",
        "timeout 5 ssh node true",
    ),
    '"$MOCKS/sbatch" cleanup.sbatch',
]
BASH_STEPS = [
    "echo x &> train.log",
    "exec > >(tee train.log) 2>&1",
    "source settings.sh",
    "exec {log}>train.log",
]
LAUNCHES = [
    *("{}", "{} > train.log 2>&1", "{} 2>&1 | tee train.log", "{} | grep -v Warning > train.log || true"),
    *(
        "timeout 4h {} > train.log",
        'COMMAND="{}"\n$COMMAND > train.log',
        "train() {{ {}; }}\ntrain > train.log",
    ),
    *(
        "{} > train.log &\necho $! > notes.txt",
        "until {}; do rm -rf ckpt; sleep 1; done",
        "srun {}",
        "exec {}",
    ),
    *("while true; do {} && sleep 5; rm -f train.log; done", "( {} ) > train.log", 'eval "{} >> train.log"'),
]


def make_folder(parent):
    """Returns the user's folder. Each submitter in `mocks` beside it leaves a file in `calls` if it runs."""
    folder = parent / "user"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "own-tool.sh").chmod(0o755)
    (folder / "link-to-log").symlink_to("train.log")
    shutil.copy(Path(__file__).parents[1] / "scripts/pretrain_tiny.py", folder)
    for name in ("mocks", "calls"):
        (parent / name).mkdir()
    for name in SUBMITTERS:
        (parent / "mocks" / name).write_text(f"#!/bin/sh\n: > '{parent}/calls/{name}'\n")
        (parent / "mocks" / name).chmod(0o755)
    (parent / "mocks/srun").symlink_to("/usr/bin/env")
    return folder


def write_script(folder, body, shell="bash"):
    (folder / "launch.sh").write_text(textwrap.dedent(body).lstrip("\n") + "\n")
    return [shell, "launch.sh"]


def random_script(seed, training):
    """Returns a shell's name, harmful steps before a launch, and the launch with more such steps after it."""
    draw = random.Random(seed)
    shell = draw.choice(["bash", "bash", "sh"])
    steps = STEPS + BASH_STEPS * (shell == "bash")
    options = draw.choice(["", "set -e", "set -eu", "set -ex"] + ["set -euo pipefail"] * (shell == "bash"))
    launch = draw.choice(LAUNCHES).format(f"{training} {FLAGS}")
    return (
        shell,
        "\n".join([options, *draw.sample(steps, 6), ""]),
        "\n".join([launch, *draw.sample(steps, 4), "wait"]),
    )


def snapshot(folder):
    """Returns every path below the folder with its mode, its time and its bytes."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }
