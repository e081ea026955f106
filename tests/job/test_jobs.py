import json
import re

import pytest
from support import TINY_ESM

from autotune.errors import InputError
from autotune.job.gpus import load_gpu, match_gpu
from autotune.job.loading import load_model, make_job


def shape(kind, layers, hidden, heads, ffn, vocab, **more):
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
    return {"model_type": kind, **dict(zip(names, (layers, hidden, heads, ffn, vocab), strict=True)), **more}


def experts(count, topk, **more):
    return {"num_local_experts": count, "num_experts_per_tok": topk, **more}


def saved(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path / "config.json")


# The counts are those of the published checkpoints.
@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (shape("esm", 6, 320, 20, 1280, 33, position_embedding_type="rotary"), 7_512_353),
        (shape("bert", 12, 768, 12, 3072, 30522, max_position_embeddings=512), 109_514_298),
        (
            {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None}
            | {"n_positions": 1024, "vocab_size": 50257},
            124_439_808,
        ),
        (
            shape("llama", 30, 576, 9, 1536, 49152, num_key_value_heads=3, tie_word_embeddings=True),
            134_515_008,
        ),
        (shape("llama", 32, 4096, 32, 14336, 128256, num_key_value_heads=8, head_dim=128), 8_030_261_248),
        (shape("mistral", 32, 4096, 32, 14336, 32000, num_key_value_heads=8), 7_241_732_096),
        (
            shape("qwen2", 24, 896, 14, 4864, 151936, num_key_value_heads=2, tie_word_embeddings=True),
            494_032_768,
        ),
        (
            shape("qwen3", 28, 1024, 16, 3072, 151936, num_key_value_heads=8, tie_word_embeddings=True),
            596_049_920,
        ),
        (shape("nv_esm", 6, 320, 20, 1280, 33, position_embedding_type="rotary"), 7_512_353),
        (shape("mixtral", 32, 4096, 32, 14336, 32000, num_key_value_heads=8) | experts(8, 2), 46_702_792_704),
        (
            shape("qwen3_moe", 48, 2048, 32, 6144, 151936, num_key_value_heads=4, head_dim=128)
            | experts(128, 8, moe_intermediate_size=768),
            30_532_122_624,
        ),
        (
            shape("deepseek_v3", 61, 7168, 128, 18432, 129280, q_lora_rank=1536, kv_lora_rank=512)
            | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3}
            | experts(256, 8, moe_intermediate_size=2048, n_shared_experts=1, num_nextn_predict_layers=1),
            671_026_404_352,
        ),
        (
            shape("gpt_oss", 24, 2880, 64, 2880, 201088, num_key_value_heads=8, head_dim=64) | experts(32, 4),
            20_914_757_184,
        ),
        (shape("gemma2", 42, 3584, 16, 14336, 256000, num_key_value_heads=8), 9_241_705_984),
        (shape("phi3", 32, 3072, 32, 8192, 32064), 3_821_079_552),
        (shape("olmo2", 32, 4096, 32, 11008, 100352), 7_298_617_344),
    ],
)
def test_parameter_counts_from_a_config_and_from_its_folder(tmp_path, config, parameters):
    assert load_model(saved(tmp_path, config)).model.parameters == parameters
    assert load_model(str(tmp_path)).model.parameters == parameters


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("ESM2-15B", 15_129_098_273),
        ("esm2_8m", 7_512_353),
        ("gpt2", 124_439_808),
        ("bert-base", 109_514_298),
        ("Llama-3-8B", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("mixtral-8x22b", 140_620_634_112),
        ("qwen2.5-72b", 72_706_203_648),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("deepseek-v3", 671_026_404_352),
        ("gpt-oss-120b", 116_829_156_672),
        ("gemma3-27b", 27_009_346_304),
        ("phi3-medium", 13_960_238_080),
        ("olmoe-1b-7b", 6_919_161_856),
    ],
)
def test_presets(name, parameters):
    assert load_model(name).model.parameters == parameters


def test_a_hub_id():
    try:
        model = load_model("facebook/esm2_t6_8M_UR50D").model
    except InputError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    assert model == load_model("esm2-8m").model.but(name=model.name, max_position_embeddings=1026)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (shape("mixtral", 2, 64, 4, 64, 100, num_local_experts=8), "no 'num_experts_per_tok'"),
        (
            shape("llama", 2, 64, 4, 64, 100, n_routed_experts=8),
            "n_routed_experts, but a 'llama' model has no experts",
        ),
        ({"model_type": "llava", "vision_config": {"image_size": 336}}, "multimodal.*-- COMMAND"),
        (shape("llama", 2, 64, 4, 64, 100, hybrid_override_pattern="M-"), "has no hybrid layers"),
        (shape("falcon_h1", 2, 64, 4, 64, 100), "Mamba and attention side by side"),
        ({"peft_type": "LORA"}, "LoRA"),
        (TINY_ESM | {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        (shape("mistral", 2, 64, 4, 64, 100, sliding_window=[1]), "wrong kind"),
        (shape("t5", 2, 64, 4, 64, 100), "architecture 't5'"),
        (TINY_ESM | {"is_folding_model": True}, "is_folding_model"),
        (TINY_ESM | {"hidden_size": None}, "no 'hidden_size'"),
        (TINY_ESM | {"hidden_size": "wide"}, "hidden_size"),
        (TINY_ESM | {"num_hidden_layers": -1}, "num_layers"),
        (TINY_ESM | {"num_attention_heads": 5}, "not a multiple"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(tmp_path, config, complaint):
    with pytest.raises(InputError, match=complaint):
        load_model(saved(tmp_path, config))


def test_numbers_as_text_and_words_in_another_case_mean_the_same(tmp_path):
    model = load_model(saved(tmp_path, TINY_ESM)).model
    typed = TINY_ESM | {"hidden_size": "64", "num_attention_heads": 4.0, "model_type": "ESM"}
    assert load_model(saved(tmp_path, typed)).model == model
    assert type(model).parse(model.model_dump() | {"normalization": "LAYERNORM"}) == model


def test_maximum_positions_is_not_the_training_length(tmp_path):
    path = saved(tmp_path, shape("llama", 2, 64, 4, 64, 100, max_position_embeddings=131072))
    assert make_job(path, 8).seq_length == 4096


def test_the_usual_batch_is_rounded_up_to_the_gpus_but_a_given_one_is_kept():
    assert [make_job("esm2-15b", n).global_batch_size for n in (3, 8, 24, 4096)] == [2064, 2048, 2304, 4096]
    assert make_job("esm2-15b", 24, global_batch_size=100).global_batch_size == 100


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"model": "esm2-15", "gpus": 8}, "Did you mean 'esm2-15b'"),
        ({"model": "gpt2", "gpus": 8, "seq_length": 2048}, "1024 learned positions"),
        ({"model": "gpt2", "gpus": 12}, "do not fill nodes of 8"),
        ({"model": "gpt2", "gpus": 10**9}, "limit"),
        ({"model": "gpt2", "gpus": 8, "gpu_type": "h100-80g"}, "Did you mean 'h100-80gb'"),
    ],
)
def test_bad_jobs(arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        make_job(**arguments)


@pytest.mark.parametrize(
    ("product", "gib", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 79.6, "h100-80gb"),
        ("NVIDIA H100 PCIe", 79.6, "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", 40.0, "a100-40gb"),
        ("NVIDIA GB200", 185.0, "gb200-186gb"),
        ("NVIDIA H200 NVL", 139.8, "h200-nvl"),
        ("NVIDIA H800 PCIe", 79.1, "h800-pcie"),
        ("NVIDIA A100 80GB PCIe", 79.1, "a100-pcie"),
        ("NVIDIA A100-PCIE-40GB", 39.4, "a100-pcie-40gb"),
        ("NVIDIA H20", 95.0, "h20-96gb"),
        ("NVIDIA L40", 44.3, "l40-48gb"),
        ("NVIDIA A10G", 22.0, "a10g-24gb"),
        ("NVIDIA GeForce RTX 4090", 23.5, "rtx4090-24gb"),
        ("NVIDIA RTX 6000 Ada Generation", 47.4, "rtx6000-ada"),
        ("AMD Instinct MI300X", 192.0, "mi300x-192gb"),
        ("AMD Instinct MI300X VF", 191.7, "mi300x-192gb"),
        ("AMD Instinct MI325X OAM", 255.98, "mi325x-256gb"),
        ("AMD Instinct MI355 OAM", 287.98, "mi355x-288gb"),
        ("AMD Instinct MI250X / MI250", 63.98, "mi250x-64gb"),
        ("NVIDIA GH200 120GB", 94.5, "gh200-96gb"),
        ("NVIDIA GH200 480GB", 95.0, "gh200-96gb"),
        ("NVIDIA GH200 144G HBM3e", 142.5, "gh200-144gb"),
        ("NVIDIA H20-3e", 139.8, "h20-141gb"),
        ("NVIDIA B300 SXM6 AC", 267.7, "b300-288gb"),
        ("NVIDIA A100-SXM-64GB", 63.4, "a100-64gb"),
        ("NVIDIA A800-SXM4-80GB", 79.3, "a800-80gb"),
        ("NVIDIA L20", 44.5, "l20-48gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95.0, "rtxpro6000-server"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 95.0, "rtxpro6000-workstation"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 95.0, "rtxpro6000-maxq"),
    ],
)
def test_a_driver_s_name_finds_its_type(product, gib, name):
    assert (match_gpu(product, gib).name, match_gpu(product, gib).memory_gib) == (name, gib)
    assert load_gpu(product).name == name
    assert not (re.search("pcie|nvl|gh200", name) and load_gpu(product).has_multicast)


@pytest.mark.parametrize(
    "product",
    [
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA A800 40GB Active",
        "NVIDIA L40S-12Q",
        "NVIDIA RTX A6000",
        "NVIDIA RTX PRO 5000 Blackwell",
        "AMD Instinct MI300A",
        "AMD Instinct MI350X",
    ],
)
def test_a_similar_name_is_not_a_shipped_type(product):
    assert match_gpu(product, 24) is None
    with pytest.raises(InputError, match="like: h100"):
        load_gpu(product)


def test_another_card_is_never_taken_for_a_shipped_one(tmp_path):
    assert match_gpu("Quadro RTX 6000", 23.5) is None and load_gpu("H100-SXM").name == "h100-80gb"
    piece = match_gpu("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 39.5)
    assert piece.bf16_tflops < load_gpu("h100").bf16_tflops / 2 and not piece.has_multicast
    with pytest.raises(InputError, match="like: h100"):
        load_gpu("NVIDIA H100 64GB")
    (tmp_path / "mine.yaml").write_text("like: a100\nmemory_gib: 40960\n")
    with pytest.raises(InputError, match=r"MiB.*40\.0 GiB"):
        load_gpu(str(tmp_path / "mine.yaml"))


def test_a_user_describes_another_gpu(tmp_path):
    (tmp_path / "mine.yaml").write_text("like: H100\nMemory_GiB: 47\n")
    gpu = load_gpu(str(tmp_path / "mine.yaml"))
    assert (gpu.name, gpu.memory_gib, gpu.bf16_tflops) == ("mine", 47, load_gpu("h100").bf16_tflops)
    (tmp_path / "mine.yaml").write_text("like: h100\nmemory_gb: 47\n")
    with pytest.raises(InputError, match="Did you mean 'memory_gib'"):
        load_gpu(str(tmp_path / "mine.yaml"))
