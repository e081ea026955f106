"""Writes examples/esm2-15b/: the predicted best config for ESM-2 15B on 8 H100s, for each trainer.

Usage: python examples/regenerate.py [FOLDER]
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import autotune
from autotune.trainers.export import able_targets, export


def regenerate(folder: Path) -> None:
    os.environ["AUTOTUNE_START_CHECK"] = "0"  # Its outcome names this machine's releases.
    folder.mkdir(parents=True, exist_ok=True)
    job = {"model": "esm2-15b", "gpus": 8, "gpu_type": "h100-80gb", "backend": "predict"}
    with tempfile.TemporaryDirectory() as scratch:
        best = autotune.tune(**job, out=Path(scratch, "all"))
        shutil.copy(Path(scratch, "all", "best.yaml"), folder)
        for target in able_targets(best.job):
            name = target.name
            try:
                text = export(best, name).text
            except autotune.InputError:  # it lacks one of the winner's knobs, so it gets a search of its own
                text = export(autotune.tune(**job, target=name, out=Path(scratch, name)), name).text
            (folder / target.filename).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    regenerate(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("esm2-15b"))
