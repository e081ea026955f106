"""Shows whether a change to the code moves any prediction.

Run `record FILE` before the change and `compare FILE` after it. The file holds seeded legal configs of every
preset, each with its whole prediction. Jobs and configs are in their stored form, so later code can read it.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np

from autotune.job.job import Job
from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import Config, knobs_in
from autotune.knobs.table import ConfigTable
from autotune.models.presets import PRESETS, preset
from autotune.predictor.predict import predict_configs
from autotune.space.legal import legal_configs, variants
from autotune.space.space import load_space

CONFIGS_PER_JOB = 40
TOLERANCE = 1e-9  # Sums in another order differ in their last bits.


def jobs():
    for name in PRESETS:
        gpus = 64 if preset(name).model.parameters > 40e9 else 8
        yield make_job(name, gpus), Software()
        yield make_job(name, gpus, gpu_type="gb200", precision="mxfp8"), Software(bf16_moments_kernel=True)
        yield make_job(name, gpus, gpu_type="a100-80gb", optimizer="muon"), Software()
        yield make_job(name, 4, gpu_type="cpu", seq_length=256), plain_torch("cpu")


def draw_configs(legal, random):
    """Draws first-round configs, and then changes some of them by each knob of the second round."""
    pairs = legal.pairs(random.choice(len(legal.passes.table), 200), np.arange(len(legal.updates.table)))
    table = legal.join(pairs).take(random.choice(len(pairs.passes), 200))
    for knob in knobs_in():
        if legal.space.defers(knob.name):
            more, _ = variants(table.take(random.choice(len(table), 30)), knob, legal.space, None)
            table = ConfigTable.concatenate([table, more]) if len(more) else table
    return [table.config(row) for row in random.choice(len(table), CONFIGS_PER_JOB)]


def figures_of(job, software, configs):
    """Returns every figure under a name that says where it belongs, such as `0.time_s.matmul`."""
    model = job.model
    figures = {
        "legal configs": len(legal_configs(job, software, load_space("default"))),
        "parameters": model.parameters,
        "active parameters": model.active_parameters,
        "training FLOPs": model.training_flops(job.seq_length),
    }

    def add(name, value):
        if isinstance(value, dict | list | tuple):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{name}.{key}", part)
        else:
            figures[name] = value

    for number, prediction in enumerate(predict_configs(job, configs, software)):
        add(str(number), asdict(prediction))
    return figures


def record(path):
    with path.open("w") as file:
        for job, software in jobs():
            legal = legal_configs(job, software, load_space("default"))
            configs = draw_configs(legal, np.random.default_rng(0))
            entry = {
                "job": job.model_dump(mode="json"),
                "software": software.model_dump(mode="json"),
                "configs": [config.to_dict() for config in configs],
                "figures": figures_of(job, software, configs),
            }
            print(json.dumps(entry), file=file)


def differs(before, after):
    if isinstance(before, str) or isinstance(after, str):
        return before != after
    return not np.isclose(before, after, rtol=TOLERANCE, atol=1e-12)


def compare(path):
    count = Counter()
    for line in path.read_text().splitlines():
        entry = json.loads(line)
        job, before = Job.parse(entry["job"]), entry["figures"]
        configs = [Config.parse(config) for config in entry["configs"]]
        after = figures_of(job, Software.parse(entry["software"]), configs)
        moved = [name for name in before | after if differs(before.get(name, 0), after.get(name, 0))]
        count.update(configs=len(configs), moved=len({name.partition(".")[0] for name in moved}))
        if moved:
            print(f"{job.model.name} on {job.gpus} {job.gpu.name}: {len(moved)} figures moved, such as")
        for name in moved[:3]:
            print(f"    {name} from {before.get(name)} to {after.get(name)}")
    print(f"{count['moved']} of {count['configs']} predictions moved.")
    sys.exit(bool(count["moved"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    {"record": record, "compare": compare}[arguments.action](arguments.file)
