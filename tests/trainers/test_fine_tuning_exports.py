"""Checks that an export carries a job's LoRA and packed rows, or is refused."""

import pytest
import real_bridge
from export_cases import best_of
from support import tiny_job

from autotune.errors import InputError
from autotune.job.loading import make_job
from autotune.job.lora import Lora
from autotune.knobs.config import Config
from autotune.models.presets import LLAMA, Preset
from autotune.records.result import Result
from autotune.trainers.export import export, read_baseline
from autotune.trainers.read import read_user_run

LORA = Lora(rank=8, targets=("linear_qkv", "linear_fc2"))


def exported(target, model=None, config=None, **job):
    model = model or Preset(tiny_job(**LLAMA, vocab_size=256).model, 64, 8)
    return export(best_of(make_job(model, real_bridge.GPUS, **job), config or Config()), target)


@pytest.mark.parametrize("target", ["megatron-lm", "nemo1", "nemo2"])
def test_a_trainer_without_lora_refuses_and_names_one_that_has_it(target):
    with pytest.raises(InputError, match=r"LoRA.*Bridge \(`bridge`\) or ms-swift \(`ms-swift`\) can"):
        exported(target, lora=LORA)


def test_a_traced_answer_is_not_called_predicted():
    traced = best_of().but(result=Result(evidence="traced", backend="predict", peak_memory_gib=60.0))
    assert "Traced on meta tensors, not measured: peak memory" in export(traced, "megatron-lm").text


def test_bridge_refuses_several_packed_rows():
    with pytest.raises(InputError, match="micro_batch_size=1"):
        exported("bridge", config=Config(micro_batch_size=2), packed=True)


def test_bridges_file_reads_back(tmp_path):
    config = Config(tensor_model_parallel_size=2)
    (file := tmp_path / "bridge.yaml").write_text(
        exported("bridge", config=config, lora=LORA, packed=True).text
    )
    assert read_baseline(file, make_job("llama3-8b", 4)).tensor_model_parallel_size == 2


@pytest.mark.parametrize(
    ("model", "words"), [("esm2-8m", '--packed "$@"'), (None, "\n  --dataloader-inter-document-masking\n")]
)
def test_megatron_lm_packs_and_reads_back_as_packed(tmp_path, model, words):
    for packed in (False, True):
        (file := tmp_path / "run.sh").write_text(exported("megatron-lm", model, packed=packed).text)
        assert (words in file.read_text()) == read_user_run(file).packed == packed


def test_a_run_with_sft_is_packed(tmp_path):
    text = exported("megatron-lm").text.replace("MEGATRON_ARGS=(", "MEGATRON_ARGS=(\n--sft")
    (file := tmp_path / "run.sh").write_text(text)
    assert read_user_run(file).packed
