"""Kills a real `cpu` study's driver with SIGKILL at seeded random moments, and inspects what is left.

    python benchmarks/kills.py [--kills 200] [--seed 0] [--script]

Its trials reuse their processes. With --script they are those of tests/scripts/train.sh (Python 3.12).
"""

import argparse
import csv
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from own_script import PATH, contents, copy_project

from autotune.records.best import load_best, load_front
from autotune.records.study import Trial
from autotune.storage.params import RECORD
from autotune.storage.study_dir import load_study

MODEL = {"model_type": "esm", "position_embedding_type": "rotary", "vocab_size": 33, "num_hidden_layers": 2}
MODEL |= {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
TRIALS = 4
GRACE_S = 20


def finished_trials(folder: Path) -> dict[int, Trial]:
    """Reads the finished trials from the journal's whole records, without changing the file."""
    journal = folder / "journal.log"
    records = map(json.loads, journal.read_text().split("\n")[:-1] if journal.exists() else [])
    trials = [Trial.parse(r["user_attr"][RECORD]) for r in records if RECORD in r.get("user_attr", ())]
    return {trial.number: trial for trial in trials if trial.conclusive}


def runs_allowed(runs: list[Trial]) -> int:
    """A finalist is repeated twice at most, and a winner once more if neither had new processes."""
    if runs[0].role != "repeat":
        return 1
    return 3 if all(run.result.reused_processes for run in runs[:2]) else 2


def damage(folder: Path, before: dict[int, Trial], said: str) -> list[str]:
    now, found = finished_trials(folder), []
    announced = map(int, re.findall(r"^trial +(\d+)", said, re.M))
    found += [
        f"lost trial {n}" for n in {*before, *announced} if n not in now or before.get(n, now[n]) != now[n]
    ]
    alike = defaultdict(list)
    for trial in now.values():
        alike[trial.searched or trial.role, trial.config, trial.subject].append(trial)
    found += [f"repeated `{runs[0].config}`" for runs in alike.values() if len(runs) > runs_allowed(runs)]
    readers = {
        "study.json": lambda path: load_study(path.parent),
        "best.yaml": load_best,
        "pareto.yaml": load_front,
        "trials.csv": lambda path: len(set(map(len, csv.reader(path.read_text().splitlines())))) == 1,
        "report.html": lambda path: path.read_text().rstrip().endswith("</html>"),
    }
    for name, read in readers.items():
        try:
            if (folder / name).exists() and not read(folder / name):
                found.append(f"corrupt {name}")
        except ValueError as error:
            found.append(f"corrupt {name}: {error}")
    return found


def survivors(mark: str) -> list[psutil.Process]:
    """The driver's descendants, wherever they were moved to, once they have had time to go."""
    deadline = time.monotonic() + GRACE_S
    while True:
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("KILLS_MARK") == mark:
                    alive.append(process)
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.1)


def wait_for_moment(driver: subprocess.Popen, folder: Path, rng: random.Random, trial_s: float) -> None:
    """Half the moments are anywhere, and half just after the journal moves, while files are written."""
    with suppress(subprocess.TimeoutExpired):
        driver.wait(rng.uniform(0, 1.5 * trial_s))
    if rng.random() < 0.5:
        journal = folder / "journal.log"
        size = journal.exists() and journal.stat().st_size
        while driver.poll() is None and (journal.exists() and journal.stat().st_size) == size:
            time.sleep(0.001)
        time.sleep(rng.expovariate(1 / 0.05))


def job_arguments(scratch: Path, project: Path | None) -> list[str]:
    if project:
        return ["--", "bash", str(project / "train.sh")]
    model = scratch / "model.json"
    model.write_text(json.dumps(MODEL))
    return [f"--model={model}", "--gpus=2", "--seq-length=32", "--global-batch-size=4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--script", action="store_true", help="tune a user's script")
    parser.add_argument("--trial-seconds", type=float, default=8, help="from the command to its first result")
    options = parser.parse_args()
    rng, mark = random.Random(options.seed), uuid.uuid4().hex
    kills = studies = trials = reused = 0
    problems: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "said")
        project = copy_project(Path(scratch)) if options.script else None
        untouched = project and contents(project)
        command = [sys.executable, "-P", "-m", "autotune", "--backend=cpu", f"--trials={TRIALS}"]
        job = job_arguments(Path(scratch), project)
        unfinished = True
        while kills < options.kills or unfinished:
            folder = Path(scratch, f"study{studies}")
            before = finished_trials(folder)
            with log.open("w") as output:
                driver = subprocess.Popen(
                    [*command, f"--out={folder}", *job],
                    stdout=output,
                    stderr=output,
                    env=os.environ | {"KILLS_MARK": mark, "PATH": PATH},
                    start_new_session=True,
                )
            if kills < options.kills:
                wait_for_moment(driver, folder, rng, options.trial_seconds)
                if driver.poll() is None:  # the driver alone, or its whole process group
                    rng.choice([os.kill, os.killpg])(driver.pid, signal.SIGKILL)
            unfinished = driver.wait() == -signal.SIGKILL
            left = survivors(mark)
            found = damage(folder, before, log.read_text()) + [f"left {process}" for process in left]
            for process in left:
                process.kill()
            if project and contents(project) != untouched:
                found.append("the script's folder changed")
            if not unfinished and driver.returncode:
                found.append(f"exit {driver.returncode}: {log.read_text()[-500:]}")
            kills, problems = kills + unfinished, problems + found
            count = len(finished_trials(folder))
            print(
                f"study {studies}, {f'kill {kills}' if unfinished else 'done'}: {count} trials",
                *found,
                flush=True,
            )
            if not unfinished:
                studies, trials = studies + 1, trials + count
                reused += sum(trial.result.reused_processes for trial in finished_trials(folder).values())
    print(f"{kills} kills over {studies} studies and {trials} finished trials, {reused} in reused processes.")
    print(f"{len(problems)} problems.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
