"""A third kind of block, added to a copy of the package by one file and one line in the registry."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import autotune

from autotune.models.presets import preset

ROOT = Path(__file__).parents[2]
HIDDEN, CHANNELS, VOCABULARY = 1024, 3074, 32000
# Layers 0 and 1 are a convolution alone, 2 is one before experts, and then come dense and expert layers.
ARGUMENTS = f"""pretrain_gpt.py --num-layers 8 --hidden-size {HIDDEN} --num-attention-heads 16
--ffn-hidden-size 4096 --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
--untie-embeddings-and-output-weights --vocab-size {VOCABULARY} --hidden-dropout 0 --attention-dropout 0
--num-experts 4 --moe-ffn-hidden-size 512 --moe-layer-freq [0,0,1,0,1,0,1,0]
--conv-channels {CHANNELS} --conv-bias --conv-layer-freq [1,1,1,0,0,0,0,0]
--seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 32 --bf16
"""
STORED = {
    "conv_channels": CHANNELS,
    "conv_kernel_size": 4,
    "conv_bias": True,
    "conv_layer_freq": [1] * 3 + [0] * 5,
}
CONVOLUTION = HIDDEN + 2 * HIDDEN * CHANNELS + 5 * CHANNELS
ATTENTION, MLP = HIDDEN + 4 * HIDDEN**2, HIDDEN + 3 * HIDDEN * 4096
EXPERTS = HIDDEN + 4 * HIDDEN + 4 * 3 * HIDDEN * 512
PROBE = """
import json
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.table import ConfigTable
from autotune.models.presets import preset
from autotune.predictor.pipeline import Updates
from autotune.predictor.predict import predict_config
from autotune.projection.proxy import proxy_of, shape_changes
from autotune.records.best import load_best
from autotune.storage.study_dir import load_study

job, setup = load_best("study").job, load_study("study").setup
wider = job.but(model=job.model.but(conv=job.model.conv.but(conv_channels=8192)))
recomputed = Config(recompute_granularity="selective", recompute_modules=("conv",))
cases = {"usual": (job, Config()), "wider": (wider, Config()), "recomputed": (job, recomputed)}
cases["muon"] = job.but(optimizer="muon"), Config()
stages = Updates(ConfigTable.of(job, Software(), [Config(pipeline_model_parallel_size=4)]), range(4))
split = Config(tensor_model_parallel_size=2, sequence_parallel=True, pipeline_model_parallel_size=2)
proxy = proxy_of(setup.but(measure_on=1), split).job.model
print(json.dumps({
    "layers": [[type(block).__name__ for block in layer] for layer in job.model.layers],
    "predictions": {name: vars(predict_config(*case, Software())) for name, case in cases.items()},
    "stage parameters": stages.sum_parameters(lambda parameter: parameter.size)[:, 0].tolist(),
    "recompute choices": KNOBS["recompute_modules"].values(job),
    "proxy": shape_changes(job.model, proxy),
    "identity of a preset": preset("deepseek-v3").model.model_dump(mode="json", exclude_defaults=True),
}))
"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Returns the folder and the environment in which `autotune` is the copy."""
    folder = tmp_path_factory.mktemp("block")
    package = shutil.copytree(ROOT / "autotune", folder / "release" / "autotune")
    for part in ("trials", "search_spaces"):
        shutil.copytree(ROOT / part, package / part)
    blocks = package / "models" / "blocks"
    shutil.copy(ROOT / "tests" / "helpers" / "convolution_block.py", blocks / "convolution.py")
    registry = (blocks / "registry.py").read_text()
    (blocks / "registry.py").write_text(
        registry.replace("_NAMES = (\n", '_NAMES = (\n"convolution:Convolution",\n')
    )
    (folder / "space.yaml").write_text(
        "knobs: {pipeline_model_parallel_size: [2, 4], micro_batch_size: auto}"
    )
    (folder / "run.txt").write_text(ARGUMENTS)
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(package.parent)}}


def succeed(place, command):
    done = autotune(*command.split(), **place)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "--conv" not in done.stderr  # No warning calls its flags unknown.
    return done.stdout


@pytest.fixture(scope="module")
def study(place):
    said = succeed(place, "--from run.txt --gpus 4 --backend predict --space space.yaml --out study")
    assert "neither priced" not in said
    return place["cwd"] / "study"


@pytest.fixture(scope="module")
def seen(place, study):
    done = subprocess.run([sys.executable, "-P", "-c", PROBE], capture_output=True, text=True, **place)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_comes_first_in_its_layers_and_may_be_their_only_block(seen):
    dense, sparse = ["Attention", "Mlp"], ["Attention", "Experts"]
    assert seen["layers"] == [*[["Convolution"]] * 2, ["Convolution", "Experts"], *[dense, sparse] * 2, dense]


def test_it_is_counted_on_the_stages_that_hold_it(seen):
    table = VOCABULARY * HIDDEN
    assert seen["stage parameters"] == [
        table + 2 * CONVOLUTION,
        CONVOLUTION + EXPERTS + ATTENTION + MLP,
        2 * ATTENTION + EXPERTS + MLP,
        2 * ATTENTION + EXPERTS + MLP + HIDDEN + table,
    ]


def test_it_is_priced(seen):
    usual, wider, recomputed, muon = seen["predictions"].values()
    more = 3 * (8192 - CHANNELS)  # channels, in all three layers
    assert (
        wider["memory_gib"]["weights"] - usual["memory_gib"]["weights"] == 2 * more * (2 * HIDDEN + 5) / 2**30
    )
    assert wider["memory_gib"]["activations"] - usual["memory_gib"]["activations"] == 4 * 2048 * more / 2**30
    assert wider["time_s"]["matrix products"] > 1.1 * usual["time_s"]["matrix products"]
    dropped = usual["memory_gib"]["activations"] - recomputed["memory_gib"]["activations"]
    assert dropped == 3 * 4 * 2048 * CHANNELS / 2**30
    assert recomputed["time_s"]["recompute"] > 0 and ["conv"] in seen["recompute choices"]
    assert muon["time_s"]["optimizer"] > usual["time_s"]["optimizer"]


def test_its_own_rule_limits_tensor_parallelism(place):
    done = autotune(*["--from", "run.txt", "--gpus", "4", "--backend", "predict", "--fix", "tp=4"], **place)
    assert done.returncode == 2
    assert f"Tensor parallelism must divide the {CHANNELS} channels." in " ".join(done.stderr.split())


def test_a_proxy_narrows_it_and_keeps_its_share_of_the_layers(seen):
    assert seen["proxy"]["conv_channels"] == CHANNELS // 2
    assert (seen["proxy"]["num_layers"], seen["proxy"]["conv_layer_freq"]) == (4, [1, 1, 0, 0])


def test_it_is_stored_and_reported(place, study):
    assert yaml.safe_load((study / "best.yaml").read_text())["job"]["model"]["conv"] == STORED
    (study / "report.html").unlink()
    succeed(place, "report study")
    assert "--conv-channels" in (study / "report.html").read_text()


def test_it_is_exported_from_the_model_alone_and_read_back(place, study):
    best = yaml.safe_load((study / "best.yaml").read_text())
    del best["user_arguments"]  # Otherwise the export would only repeat the user's own flags.
    (place["cwd"] / "best.yaml").write_text(yaml.safe_dump(best))
    succeed(place, "export best.yaml --to megatron-lm --out exported.sh")
    exported = (place["cwd"] / "exported.sh").read_text()
    assert f"--conv-channels {CHANNELS}" in exported and "--conv-kernel-size" not in exported
    predicted = json.loads(succeed(place, "predict --from exported.sh --json"))
    ends = 2 * VOCABULARY * HIDDEN + HIDDEN
    assert predicted["parameters"] == ends + 3 * CONVOLUTION + 5 * ATTENTION + 3 * MLP + 3 * EXPERTS
    assert predicted["step_time_s"] == pytest.approx(best["result"]["step_time_s"], rel=1e-3)


def test_models_without_it_keep_their_identity(seen):
    here = preset("deepseek-v3").model.model_dump(mode="json", exclude_defaults=True)
    assert seen["identity of a preset"] == here
