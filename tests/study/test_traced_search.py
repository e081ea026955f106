"""A model that the formulas do not know gets traces, and no figure of theirs."""

import json
import os

import pytest
from own_script import PATH, copy_project, needs_training
from support import autotune

from autotune import load_best
from autotune.knobs.config import Config, knob_names
from autotune.options import Options
from autotune.records.result import Failure, Result
from autotune.storage.study_dir import load_study
from autotune.study.plan import plan_study
from autotune.study.traced_search import next_to_trace

OWN_FLAG = """
import sys

import pretrain_tiny

def add_flags(parser):
    parser.add_argument("--widen", type=int)
    return parser

def widen(model_config):
    model_config.transformer.ffn_hidden_size *= int(sys.argv[sys.argv.index("--widen") + 1])

pretrain_tiny.main(add_flags, widen)
"""


def run(project, *arguments, script="pretrain_own_layer.py", status=0):
    env = os.environ | {"PATH": PATH, "SCRIPT": script}
    done = autotune(*arguments, cwd=project, env=env, timeout=900)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def traced(gib=None):
    failure = None if gib else Failure(cause="invalid_config", message="Megatron refused it.")
    return Result(evidence="traced", backend="predict", peak_memory_gib=gib, failure=failure)


@pytest.fixture(scope="module")
def candidates():
    return plan_study(Options("llama3-8b", 8, backend="predict", space="fp32-gradients")).candidates


def test_the_next_trace_allows_for_the_error_of_the_last(candidates):
    baseline = Config(micro_batch_size=1)
    own = candidates.including([baseline])
    chosen = next_to_trace(candidates, baseline, {baseline: traced(2 * own.memory[own.table.find(baseline)])})
    assert 2 * candidates.memory[candidates.table.find(chosen)] <= candidates.budget.memory_gib


def test_a_layout_that_was_refused_is_not_traced_again(candidates):
    baseline, layouts = Config(), []
    results = {baseline: traced(1e4)}
    for _ in range(3):
        chosen = next_to_trace(candidates, baseline, results)
        results[chosen] = traced()
        layouts.append(tuple(getattr(chosen, name) for name in knob_names("layout")))
    assert len(set(layouts)) == 3


@pytest.mark.extended
@needs_training
def test_an_unknown_layer_gets_a_traced_layout_and_no_speed_or_gpu_count(tmp_path):
    project = copy_project(tmp_path)
    command = ("--", "bash", "train.sh", "--num-layers", "8", "--hidden-size", "4096")
    own = json.loads(run(project, "predict", "--json", *command).stdout)
    assert own["evidence"] == "traced" and not own["fits"]
    assert own["step_time_s"] is own["tokens_per_s_per_gpu"] is own["parameters"] is None

    said = run(project, "--backend=predict", "--out=study", "--new-run", "--gpus=4", *command).stdout
    best = load_best(project / "study")
    assert best.result.evidence == "traced" and best.result.tokens_per_s_per_gpu is None
    assert best.config.pipeline_model_parallel_size > 1 and best.config.tensor_model_parallel_size == 1
    assert best.result.peak_memory_gib <= load_study(project / "study").setup.budget.memory_gib
    page = (project / "study" / "report.html").read_text()
    assert "Where memory and time go" not in page and "What each knob is worth" not in page
    assert "tokens/s" not in said and "predicted to fit" not in said and "faster than" not in said
    assert "cannot check that they train alike" in said

    assert "cannot predict your own layers" in run(project, "plan", *command, status=2).stderr


@pytest.mark.extended
@needs_training
@pytest.mark.parametrize(("factor", "evidence"), [("1", "predicted"), ("8", "traced")])
def test_a_flag_of_ones_own_is_trusted_only_if_a_trace_agrees(tmp_path, factor, evidence):
    project = copy_project(tmp_path)
    (project / "own_flag.py").write_text(OWN_FLAG)
    command = ("--", "bash", "train.sh", "--hidden-size", "1024", "--widen", factor)
    answer = json.loads(run(project, "predict", "--json", *command, script="own_flag.py").stdout)
    assert answer["evidence"] == evidence
