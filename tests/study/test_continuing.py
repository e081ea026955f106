"""Tests what a resumed study keeps from its first command."""

from dataclasses import replace
from pathlib import Path

import pytest
from scripted import failed

from autotune.launch.node_supervisor import rank_environment
from autotune.launch.program import Program
from autotune.options import Options
from autotune.records.study import Study
from autotune.request import resolve
from autotune.search.problem import basic_setup
from autotune.storage.identity import default_folder
from autotune.storage.study_dir import load_study
from autotune.study.continuing import as_first_asked, under_first_settings

STORED = Path(__file__).parents[1] / "stored"
SCRIPT_STUDY = STORED / "960d984" / "autotune-pretrain_tiny-1xcpu-23cd4f"
NOW = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64", "NVTE_FLASH_ATTN": "0"}


@pytest.fixture(scope="module")
def request_now():
    """A script has changed one variable, added one and dropped one."""
    request = resolve(Options("gpt2", 1, backend="predict"))
    return replace(request, env=NOW, program=Program(arguments=(), env=NOW | {"OTHER": "kept"}))


def test_a_script_s_trials_and_answer_keep_exactly_the_recorded_variables(request_now, monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    stored = load_study(SCRIPT_STUDY)
    request = under_first_settings(request_now, stored)
    assert request.env == stored.setup.env != NOW
    ranks = rank_environment(request.program)
    assert ("NVTE_FLASH_ATTN" in ranks, ranks["OTHER"]) == (False, "kept")
    assert "CUDA_DEVICE_MAX_CONNECTIONS, NVTE_FLASH_ATTN, PYTORCH_CUDA_ALLOC_CONF" in request.warnings[-1]


def test_a_study_in_which_no_trial_has_worked_takes_the_variables_that_may_mend_it(request_now):
    stored = load_study(SCRIPT_STUDY)
    broken = stored.but(trials=tuple(trial.but(result=failed("environment")) for trial in stored.trials))
    assert under_first_settings(request_now, broken) == request_now


def test_a_study_that_recorded_no_environment_keeps_the_present_one_and_says_so(request_now):
    request = under_first_settings(request_now, load_study(STORED / "format-1"))
    assert (request.env, request.program) == (NOW, request_now.program)
    assert "began before autotune recorded the environment" in request.warnings[-1]


@pytest.mark.parametrize(
    ("then", "now", "continues"),
    [
        (["your own flags (--hf-token REDACTED, --wandb-key REDACTED)"], [], True),
        (["your own flags (--hf-token REDACTED, --heads 2)"], ["your own flags (--heads 2)"], True),
        (["your own flags (--hf-token REDACTED, --heads 2)"], ["your own flags (--heads 4)"], False),
        (["your own flags (--secret-layer)"], [], False),
    ],
)
def test_a_study_that_took_a_secret_for_a_setting_is_found_under_its_old_name(
    request_now, tmp_path, monkeypatch, then, now, continues
):
    monkeypatch.chdir(tmp_path)
    study = load_study(SCRIPT_STUDY)
    request = replace(request_now, script=study.setup.script.but(unmodelled=tuple(now)))
    first = basic_setup(replace(request, script=request.script.but(unmodelled=tuple(then))))
    folder = default_folder(first)
    folder.mkdir()
    (folder / "study.json").write_text(Study(setup=first).model_dump_json())
    found = basic_setup(as_first_asked(request))
    assert (default_folder(found) == folder) == continues
