"""The one suite that every trainer's adapter passes."""

import ast
import re

import pytest
import yaml
from export_cases import (
    DEEPSEEK,
    ESM,
    HELD,
    HELD_MOE,
    HELD_SQUARED_RELU,
    JOBS,
    LLAMA,
    PREDICTED,
    best_of,
    read,
    sample,
    sourced,
)

from autotune.errors import InputError
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import KNOBS, Config, knob_names
from autotune.space.legal import contains
from autotune.space.space import load_space
from autotune.trainers.export import export, read_baseline, target_rules
from autotune.trainers.registry import TRAINERS


def job_for(target):
    """Returns the flagship's name and job, or Llama's for a trainer that has no encoders."""
    return ("llama", LLAMA) if TRAINERS[target].refusal(ESM) else ("esm", ESM)


@pytest.mark.parametrize("target", TRAINERS)
@pytest.mark.parametrize("name", JOBS)
def test_what_it_renders_it_reads_back_as_a_baseline(target, name, tmp_path):
    job, file = JOBS[name], tmp_path / TRAINERS[target].filename
    if reason := TRAINERS[target].refusal(job):
        with pytest.raises(InputError, match=re.escape(reason)):
            export(best_of(job), target)
        return
    for config in sample(name, target, size=4):
        file.write_text(export(best_of(job, config), target).text)
        assert read_baseline(file, job) == config


def test_the_held_samples_cover_every_held_knob():
    assert {name for config in (*HELD, HELD_MOE, HELD_SQUARED_RELU) for name in config.held} == {
        n for n, knob in KNOBS.items() if knob.held
    }


@pytest.mark.parametrize("target", TRAINERS)
@pytest.mark.parametrize("config", HELD, ids=str)
def test_a_held_knob_is_kept_or_else_named_in_a_warning(target, config):
    trainer, job = TRAINERS[target], LLAMA if target != "bionemo" else ESM.but(gpus=16)
    if target == "bionemo":
        config = Config(**{name: getattr(config, name) for name in knob_names("kernels")})
    if not all(trainer.supports(KNOBS[name]) for name in config.changes().keys() - config.held.keys()):
        with pytest.raises(InputError, match="has no setting for"):
            export(best_of(job, config), target)
        return
    exported = export(best_of(job, config), target)
    again = trainer.read(exported.text, job)
    for name, value in config.held.items():
        if trainer.supports(KNOBS[name]):
            assert getattr(again, name) == value
        else:
            assert any("has no setting for" in warning and name in warning for warning in exported.warnings)


@pytest.mark.parametrize("target", ["megatron-lm", "bridge", "best"])
def test_the_held_knobs_of_experts_are_kept(target):
    assert TRAINERS[target].read(export(best_of(DEEPSEEK, HELD_MOE), target).text, DEEPSEEK) == HELD_MOE


@pytest.mark.parametrize("target", ["megatron-lm", "bridge", "best"])
def test_the_trainers_that_follow_megatron_support_every_knob(target):
    assert all(map(TRAINERS[target].supports, KNOBS.values()))


@pytest.mark.parametrize("target", TRAINERS)
def test_a_search_for_a_target_holds_exactly_what_it_exports(target):
    space, (name, job) = load_space("default"), job_for(target)
    for config in sample(name) + sample(name, target):
        lacking = [KNOBS[name] for name in config.changes() if not TRAINERS[target].supports(KNOBS[name])]
        is_spelled = config.grad_reduce_in_fp32 or config.use_precision_aware_optimizer
        if lacking and is_spelled and all(knob.speed_only for knob in lacking):  # It still fits without them.
            assert not contains(job, Software(), space, target_rules(target, job), config)
            assert any("has no setting for" in each for each in export(best_of(job, config), target).warnings)
        elif not contains(job, Software(), space, target_rules(target, job), config):
            with pytest.raises(InputError, match="has no setting for"):
                export(best_of(job, config), target)
        else:
            assert "micro_batch_size" in export(best_of(job, config), target).text.replace("-", "_")


@pytest.mark.parametrize("target", TRAINERS)
def test_each_knob_that_a_trainer_can_set_changes_its_export(target):
    def body(config):
        return export(best_of(job, config), target).text.partition("\n\n")[2]

    job = ESM if target == "bionemo" else LLAMA
    configs = set(sample("esm" if target == "bionemo" else "llama", target))
    assert len({body(config) for config in configs}) == len(configs)


@pytest.mark.parametrize("target", TRAINERS)
def test_the_text_says_what_the_evidence_is(target):
    _, job = job_for(target)
    assert "Predicted, not measured: 4,321 tokens/s/GPU" in export(best_of(job), target).text
    on_gpu = PREDICTED.but(evidence="measured", backend="cuda", device="NVIDIA H100")
    assert "Measured on NVIDIA H100" in export(best_of(job).but(result=on_gpu), target).text
    on_cpu = best_of(job, software=plain_torch("cpu")).but(result=on_gpu.but(backend="cpu", device="Xeon"))
    assert "Measured on Xeon (CPU ranks, not GPUs)" in export(on_cpu, target).text
    assert "says nothing about its speed on GPUs" in export(on_cpu, target).warnings[0]


@pytest.mark.parametrize("target", TRAINERS)
def test_users_text_stays_text(target, tmp_path):
    text = "coding: rot13 '\"$(touch ran)`touch ran`${x}\ntouch ran\r\u2028\x85model: {a: [\\"
    _, job = job_for(target)
    plain = best_of(job)
    odd = plain.but(job=job.but(model=job.model.but(name=text)), result=PREDICTED.but(device=text))
    before, after = export(plain, target).text, export(odd, target).text
    if target == "best":
        assert yaml.safe_load(after)["job"]["model"]["name"] == text
    elif target in ("bridge", "nemo1"):
        assert yaml.safe_load(after) == yaml.safe_load(before)
    elif target == "nemo2":
        assert ast.dump(ast.parse(after.encode())) == ast.dump(ast.parse(before))
    else:
        array = {"bionemo": "TRAIN_ESM2_ARGS", "ms-swift": "SWIFT_ARGS"}.get(target, "MEGATRON_ARGS")
        after = export(odd.but(env={"NOTE": text}), target).text
        assert sourced(after, array, tmp_path) == (sourced(before, array)[0], {"NOTE": text})
        assert not list(tmp_path.iterdir())
    if target == "megatron-lm":
        assert read(tmp_path, after.replace("\r", "")).model.name == text
