"""Every key of a config is carried into the exports, known to be irrelevant, or named in a refusal."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from export_cases import best_of, read, sourced
from model_cases import DEEPSEEK, ESM, GPT2, GPT_OSS, LENGTH, LLAMA, LLAMA3, MIXTRAL, SHAPE, YARN, job_of
from support import in_process

from autotune.api import megatron_configs
from autotune.cluster.resources import Resources
from autotune.errors import InputError
from autotune.job.gpus import load_gpu
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config
from autotune.records.best import parse_best, to_yaml
from autotune.records.study import Setup
from autotune.storage.identity import default_folder
from autotune.storage.study_dir import check_folder, load_study
from autotune.trainers.export import export, target_rules


def flags_of(job):
    return " ".join(sourced(export(best_of(job), "megatron-lm").text)[0]) + " "


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (LLAMA | {"rope_scaling": LLAMA3}, "--use-rope-scaling --rope-scaling-factor 16"),
        (LLAMA | {"rope_parameters": LLAMA3 | {"rope_theta": 7e4}}, "--rotary-base 70000"),
        (
            LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
            "--rotary-seq-len-interpolation-factor 4",
        ),
        (LLAMA | {"rope_scaling": YARN}, "--position-embedding-type yarn"),
        (LLAMA | {"initializer_range": 0.006}, "--init-method-std 0.006"),
        (MIXTRAL, "--rotary-base 1000000"),
        (
            MIXTRAL | {"model_type": "mistral", "num_local_experts": None, "num_experts_per_tok": None},
            "4095,0",
        ),
        (GPT_OSS | {"swiglu_limit": 5}, "--activation-func-clamp-value 5.0"),
        (GPT_OSS | {"router_aux_loss_coef": 0.3, "output_router_logits": True}, "--moe-aux-loss-coeff 0.3"),
        (DEEPSEEK, "--moe-router-topk-scaling-factor 2.5"),
        (DEEPSEEK | {"aux_loss_alpha": 0.003}, "--moe-aux-loss-coeff 0.003"),
        (DEEPSEEK | {"rope_scaling": YARN}, "--original-max-position-embeddings 2048"),
        (
            DEEPSEEK | {"model_type": "deepseek_v2", "scoring_func": "sigmoid", "norm_topk_prob": True},
            "sigmoid",
        ),
    ],
)
def test_a_setting_reaches_the_export_and_is_read_back(tmp_path, config, flags):
    job = job_of(tmp_path, config, seq_length=8192)
    assert f"{flags} " in flags_of(job)
    run = read(tmp_path, export(best_of(job), "megatron-lm").text)
    assert run.model == job.model.but(details=job.model.details.but(first_read=()))
    assert not run.warnings


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA | {"residual_gain": 0.5}, "residual_gain=0.5"),
        (LLAMA | {"use_new_trick": False}, "use_new_trick=false"),
        (LLAMA | {"embedding_multiplier": 12, "attention_multiplier": 0.1}, "embedding_mult.*attention_mult"),
        (LLAMA | {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        (LLAMA | {"sliding_window": 64}, "sliding_window"),
        (LLAMA | {"hidden_act": "relu"}, "hidden_act"),
        (LLAMA | {"attention_bias": True}, "attention_bias"),
        (LLAMA | {"mlp_bias": True}, "mlp_bias"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        (LLAMA | {"rope_scaling": LLAMA3 | {"high_freq_factor": 2}}, "rope_scaling.high_freq_factor=2"),
        (LLAMA | {"rope_scaling": LLAMA3 | {LENGTH: 4096}}, f"{LENGTH}=4096"),
        (LLAMA | {"rope_scaling": YARN | {"ramp": "cosine"}}, "rope_scaling.ramp"),
        (LLAMA | {"rope_scaling": YARN, "partial_rotary_factor": 0.5}, "yarn"),
        (LLAMA | {"rope_scaling": YARN, "rope_parameters": LLAMA3}, "rope_parameters"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.5}}, "factor=2.5"),
        (
            SHAPE | {"model_type": "phi3", "rope_scaling": {"type": "longrope", "long_factor": [2]}},
            "longrope",
        ),
        (SHAPE | {"model_type": "phi3", "resid_pdrop": 0.1}, "resid_pdrop"),
        (SHAPE | {"model_type": "qwen3", "layer_types": ["chunked_attention"] * 4}, "layer_types"),
        (SHAPE | {"model_type": "qwen2", "auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        (MIXTRAL | {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        (MIXTRAL | {"num_experts": 8}, "num_experts=8"),
        (GPT_OSS | {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        (DEEPSEEK | {"norm_topk_prob": False}, "norm_topk_prob"),
        (DEEPSEEK | {"topk_group": 1}, "topk_method"),
        (DEEPSEEK | {"rope_scaling": YARN | {"beta_fast": 1}}, "beta_fast=1"),
        (DEEPSEEK | {"rope_scaling": LLAMA3}, "llama3"),
        (GPT2 | {"embd_pdrop": 0.0}, "embd_pdrop"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (ESM | {"emb_layer_norm_before": True}, "emb_layer_norm_before"),
        (ESM | {"rope_theta": 50_000}, "rope_theta"),
        (
            SHAPE | {"model_type": "bert", "max_position_embeddings": 128, "type_vocab_size": 1},
            "type_vocab_size",
        ),
    ],
)
def test_what_no_flag_can_say_is_refused_by_name_and_still_predicted(tmp_path, config, named):
    job = job_of(tmp_path, config)
    assert predict_config(job, Config(), Software()).step_time_s > 0
    assert export(best_of(job), "bridge").text  # the model is the recipe's there
    with pytest.raises(InputError, match=named):
        export(best_of(job), "megatron-lm")
    with pytest.raises(InputError, match=named):
        target_rules("megatron-lm", job)


def test_keys_that_do_not_bear_on_training_change_nothing(tmp_path):
    harmless = {
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "float16",
        "use_cache": False,
        "top_p": 0.9,
    }
    harmless |= {"eos_token_id": [1, 2], "rope_scaling": None, "unheard_of": None, "hidden_act": "SiLU"}
    assert job_of(tmp_path, LLAMA | harmless) == job_of(tmp_path, LLAMA)


def test_a_secret_under_an_unknown_key_is_not_stored(tmp_path):
    secrets = {"api_key": "opensesame", "hub": {"password": "opensesame"}, "db": "s3://me:opensesame@host/x"}
    stored = to_yaml(best_of(job_of(tmp_path, LLAMA | secrets)))
    assert "api_key" in stored and "opensesame" not in stored


def test_an_absent_key_takes_the_classes_default_but_a_null_does_not(tmp_path):
    mistral = SHAPE | {"model_type": "mistral", "num_attention_heads": 16}
    absent = job_of(tmp_path, mistral, seq_length=8192).model
    null = job_of(
        tmp_path, mistral | {"sliding_window": None, "num_key_value_heads": None}, seq_length=8192
    ).model
    assert (absent.window_size, absent.num_query_groups) == (4095, 8)
    assert (null.window_size, null.num_query_groups) == (None, 16)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"token_dropout": False}, "token_dropout"),
        ({"layer_norm_eps": 1e-12}, "layernorm_epsilon"),
        ({"initializer_range": 0.01}, "initializer_range"),
        ({"unheard_of": 1}, "unheard_of"),
    ],
)
def test_bionemo_refuses_an_esm_that_is_not_its_own(tmp_path, change, named):
    assert export(best_of(job_of(tmp_path, ESM)), "bionemo").text
    with pytest.raises(InputError, match=named):
        export(best_of(job_of(tmp_path, ESM | change)), "bionemo")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama3.1-8b", "--rope-scaling-factor 8 "),
        ("llama3-405b", "--rope-scaling-factor 8 "),
        # Megatron-LM 0.19 would take the factor and scale by 8. It does not know the last flag.
        ("llama3-1b", "--rope-scaling-factor 32 --original-max-position-embeddings 8192 "),
        ("gpt-oss-20b", "--no-yarn-correction-range-round-to-int --rotary-scaling-factor 32 "),
    ],
)
def test_presets_have_their_rope_scaling(name, flags):
    assert flags in flags_of(make_job(name, 8))
    assert "rope-scaling" not in flags_of(make_job("llama3-8b", 8))


def test_the_command_refuses_at_once_for_a_target_and_for_training(tmp_path):
    job = job_of(tmp_path, LLAMA | {"residual_gain": 0.5})
    (tmp_path / "best.yaml").write_text(to_yaml(best_of(job)))
    tune = ("--model", "small.json", "--gpus", 2, "--backend", "predict", "--target", "megatron-lm")
    for words in (tune, ("train", "best.yaml", "--backend", "cpu")):
        done = in_process(*words, cwd=tmp_path)
        assert (done.returncode, "residual_gain=0.5" in done.stderr) == (2, True), done.stderr
    assert not list(tmp_path.glob("autotune-*"))


@pytest.mark.megatron
def test_the_configs_for_ones_own_loop_refuse_gemma():
    with pytest.raises(InputError, match="embeddings scaled"):
        megatron_configs(best_of(make_job("gemma-7b", 8)))


def folder_of(job):
    budget = {"memory_gib": 70}
    setup = Setup.parse({"job": job, "backend": "predict", "stack": Software(), "budget": budget})
    return default_folder(setup).name[-6:]


OLD_FOLDERS = [
    (LLAMA | {"rope_scaling": LLAMA3, "initializer_range": 0.01, "residual_gain": 2}, "27e084"),
    (LLAMA | {"rope_scaling": YARN}, "27e084"),
    (MIXTRAL, "4561f7"),
    (GPT_OSS | {"swiglu_limit": 5}, "d88f8a"),
    (DEEPSEEK | {"aux_loss_alpha": 0.003, "seq_aux": False, "rope_scaling": YARN}, "ec7ada"),
    (ESM, "59ce6e"),
    ("gpt-oss-20b", "72a580"),
    ("llama3-1b", "5d2ce0"),
]


@pytest.mark.parametrize(("model", "digest"), OLD_FOLDERS)
def test_a_study_keeps_the_folder_that_the_release_960d984_gave_it(tmp_path, model, digest):
    assert folder_of(make_job(model, 8) if isinstance(model, str) else job_of(tmp_path, model)) == digest


def test_a_job_stored_without_details_is_not_taken_for_one_that_has_none(tmp_path):
    job = job_of(tmp_path, LLAMA)
    stored = json.loads(job.model_dump_json())
    assert type(job).parse(stored).model.details.recorded
    del stored["model"]["details"]
    earlier = type(job).parse(stored)
    assert not type(job).parse(earlier.model_dump()).model.details.recorded
    assert "did not record" in export(best_of(earlier), "megatron-lm").text
    assert not export(best_of(job), "megatron-lm").warnings


def test_an_earlier_releases_journal_rebuilds_a_lost_study_file(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "960d984"
    folder = shutil.copytree(stored / "autotune-tiny-1xcpu-beaa5d", tmp_path / "study")
    study = load_study(folder)
    (folder / "study.json").unlink()
    job = study.setup.job.but(model=make_job(str(stored / "tiny.json"), 1).model)
    assert job != study.setup.job
    assert len(check_folder(folder, study.setup.but(job=job)).trials) == len(study.trials)


@pytest.mark.parametrize("drops", [True, False])
def test_the_esm_script_is_given_token_dropout_as_the_config_says(tmp_path, drops):
    job = job_of(tmp_path, ESM | {"token_dropout": drops})
    text = export(best_of(job), "megatron-lm").text
    assert ('--token-dropout "$@"' in text) == drops
    assert read(tmp_path, text).model.details == job.model.details


def test_a_prediction_names_what_it_leaves_out(tmp_path):
    job_of(tmp_path, LLAMA | {"residual_gain": 0.5})
    done = in_process("predict", "--model", "small.json", "--gpus", 2, cwd=tmp_path)
    assert (done.returncode, "residual_gain=0.5" in done.stdout + done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("release", "known"), [("2.9.0+abc", False), ("unknown", False), ("2.13.0.dev0", True)]
)
def test_the_installed_transformer_engine_decides_how_bf16_moments_are_priced(release, known):
    software = Resources(
        backend="cuda", gpu=load_gpu("h100"), versions={"transformer-engine": release}
    ).software
    assert (
        parse_best(yaml.safe_load(to_yaml(best_of(software=software))), "").stack.bf16_moments_kernel == known
    )
