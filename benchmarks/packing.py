"""Trains a small ESM-2 on CPU ranks, padded and then packed, and compares their real tokens a second.

Without a FASTA file, it makes proteins whose lengths are log-normal with a mean of about 350 residues.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

AUTOTUNE = [sys.executable, "-m", "autotune"]
JOB = "--model esm2-8m --gpus 2 --seq-length 1024 --global-batch-size 4 --backend predict"


def write_proteins(path: Path) -> None:
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(275), 0.7, 2000).astype(int) + 1
    residues = list("LAGVSERTIDPKQNFYMHWC")
    path.write_text("".join(f">protein\n{''.join(random.choice(residues, n))}\n" for n in lengths))


def real_speed(fasta: Path, folder: Path, steps: int, *flags: str) -> float:
    (space := folder.with_suffix(".yaml")).write_text("others: default\nknobs: {}\n")
    study = [*JOB.split(), "--space", str(space), "--out", str(folder), *flags]
    subprocess.run([*AUTOTUNE, *study], check=True, capture_output=True)
    train = ["train", str(folder / "best.yaml"), "--backend=cpu", f"--data={fasta}", f"--steps={steps}"]
    said = subprocess.run([*AUTOTUNE, *train], check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"([\d,]+) real tokens", said)[-1].replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if (fasta := arguments.fasta) is None:
            write_proteins(fasta := folder / "proteins.fasta")
        padded = real_speed(fasta, folder / "padded", arguments.steps)
        packed = real_speed(fasta, folder / "packed", arguments.steps, "--packed")
    print(f"Real tokens/s a rank: {padded:,.0f} padded, {packed:,.0f} packed, {packed / padded:.1f} times")


if __name__ == "__main__":
    main()
