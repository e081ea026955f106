"""Ordinary inputs that could be read as another run without a word, or refused for no reason."""

import json
import random
import tracemalloc

import pytest
from support import in_process

from autotune import InputError, load_best, tune
from autotune.files import parse_yaml
from autotune.records.best import CHANGED
from autotune.trainers.export import export
from autotune.trainers.read import read_user_run

RUN = (
    "torchrun --nproc-per-node 4 pretrain_gpt.py --bf16 --num-layers 6 --hidden-size 512 "
    "--num-attention-heads 8 --seq-length 256 --max-position-embeddings 256 --micro-batch-size 2 "
    "--global-batch-size 64 "
)
SIZED = RUN + "--vocab-size 4000 "
DUMP = {
    **{"bf16": True, "num_layers": 6, "hidden_size": 512, "ffn_hidden_size": 1536, "num_attention_heads": 8},
    **{"seq_length": 256, "max_position_embeddings": 256, "micro_batch_size": 2, "global_batch_size": 64},
    **{"window_size": None, "vocab_size": 4000, "recompute_granularity": "selective", "world_size": 16},
    "recompute_modules": ["core_attn", "layernorm"],
}


def read(tmp_path, text, **options):
    (tmp_path / "run.txt").write_text(text)
    return read_user_run(tmp_path / "run.txt", **options)


def dump(prefix=""):
    entries = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in DUMP.items()]
    lines = [f"{'-' * 24} arguments {'-' * 24}", *entries, f"{'-' * 20} end of arguments {'-' * 21}"]
    return [prefix + line for line in lines]


@pytest.mark.parametrize("prefix", ["", "[default0]:"])
def test_a_log_whose_lines_srun_tore_anywhere_reads_as_the_whole_one(tmp_path, prefix):
    first, *entries, last = dump(prefix)
    whole, draw = read(tmp_path, "\n".join(dump())), random.Random(0)
    for _ in range(60):
        lines = [f" 0: {first}"]
        for entry in entries:
            cut = draw.randrange(1, len(entry)) if draw.random() < 0.3 else len(entry)
            lines += [f" 0: {entry[:cut]}", "13: 42", *([f" 0: {entry[cut:]}"] if entry[cut:] else [])]
        assert read(tmp_path, "\n".join([*lines, f" 0: {last}\n"])) == whole, lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_log_is_read_as_a_stream(tmp_path, encoding):
    whole = read(tmp_path, "\n".join(dump()))
    text = "\n".join(dump()) + "\n\N{ROCKET}\n" + f"iteration 1 | {'lm loss: 2.5 | ' * 60}\n" * 20_000
    (tmp_path / "run.txt").write_text(text, encoding)
    tracemalloc.start()
    run, peak = read_user_run(tmp_path / "run.txt"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run == whole and peak < len(text) / 4


@pytest.mark.parametrize(
    ("theirs", "megatrons"),
    [
        ("--num-key-value-heads 2", "--group-query-attention --num-query-groups 2"),
        ("--deepspeed --zero-stage 1", "--use-distributed-optimizer"),
        (
            "--normalization rmsnorm --intermediate-size 1024",
            "--normalization RMSNorm --ffn-hidden-size 1024",
        ),
        ("--lr 1 \N{EM DASH}tensor-model-parallel-size 2", "--tensor-model-parallel-size 2"),
        ("--lr 1 \N{EN DASH}use-distributed-optimizer", "--use-distributed-optimizer"),
        ('--data-path $CORPUS --save="${OUT:-a}/b" --lr $((1+1))', ""),
    ],
)
def test_other_spellings_give_the_same_run(tmp_path, theirs, megatrons):
    ours, plain = read(tmp_path, SIZED + theirs), read(tmp_path, SIZED + megatrons)
    assert (ours.model, ours.config) == (plain.model, plain.config)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--deepspeed --zero-stage 2", "DeepSpeed's sharding.*--zero-stage 2.*-- COMMAND"),
        ("--lr 1 -tensor-model-parallel-size 2", "starts with one dash"),
        ("--save $OUT $MORE_FLAGS", r"\$MORE_FLAGS.*-- bash train.sh"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, flags, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, SIZED + flags)


def test_a_flag_that_nothing_reads_is_named_and_an_ordinary_one_is_not(tmp_path):
    ordinary = "--lr 1 --min-lr 0 --save a --no-load-rng --data-path b --log-interval 1 --seed 3 "
    (said,) = read(tmp_path, SIZED + ordinary + "--parallel-attn --sandwich-norm 2").warnings
    assert "ignore them: --parallel-attn, --sandwich-norm." in said


@pytest.mark.parametrize(("nodes", "gpus"), [("", 12), ("--nnodes $SLURM_NNODES", 12), ("--nnodes 2", 8)])
def test_the_nodes_that_sbatch_asks_for_are_said(tmp_path, nodes, gpus):
    run = read(tmp_path, "#SBATCH -J a -N 3\nsrun " + SIZED.replace("torchrun", f"torchrun {nodes}"))
    assert run.gpus == gpus and "#SBATCH asks for 3 nodes" in run.warnings[0]


def test_the_tokenizer_gives_the_vocabulary_and_the_user_has_the_last_word(tmp_path):
    def size(flags, **options):
        return read(tmp_path, SIZED + flags, **options).model.vocab_size

    (tmp_path / "vocab.json").write_text(json.dumps(dict.fromkeys("abcde", 0)))
    (tmp_path / "vocab.txt").write_text("a\nb\nc\n")
    tokenizer = {"model": {"vocab": {"a": 0, "b": 1}}, "added_tokens": [{"id": 1}, {"id": 6}]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert size("--tokenizer-type NullTokenizer") == 4000
    assert size("--tokenizer-type GPT2BPETokenizer") == 50257
    assert size("--tokenizer-type GPT2BPETokenizer", vocab_size=77) == 77
    assert size(f"--tokenizer-type GPT2BPETokenizer --vocab-file {tmp_path}/vocab.json") == 5
    assert size(f"--tokenizer-type BertWordPieceCase --vocab-file {tmp_path}/vocab.txt") == 3
    assert size(f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}") == 7


def test_the_advice_on_a_missing_vocabulary_works_for_a_log(tmp_path):
    log = "\n".join(line for line in dump() if "vocab" not in line)
    with pytest.raises(InputError, match="Pass --vocab-size N to autotune"):
        read(tmp_path, log)
    assert in_process("predict", "--from", tmp_path / "run.txt", "--vocab-size", 900).returncode == 0
    assert read(tmp_path, log + "\n--vocab-size 900\n").model.vocab_size == 900


def test_names_that_only_look_like_secrets_are_kept(tmp_path):
    flags = "--load /models/hf_mistral_7b_converted_for_megatron --json-key text --service-key hunter22"
    assert read(tmp_path, SIZED + flags).arguments[-6:] == (*flags.split()[:-1], "REDACTED")


def test_the_spellings_of_our_own_output_are_taken():
    short = ("--seq-length", "1k", "--optimizer", "AdamW")
    done = in_process(
        *["predict", "--json", "--model", "gpt2", "--gpus", "4", "--fix", "tp=2", "--fix", "MBS=4"], *short
    )
    config = json.loads(done.stdout)["config"]
    assert (config["tensor_model_parallel_size"], config["micro_batch_size"]) == (2, 4)
    assert "1024" in done.stdout


def test_commas_in_a_number_are_named():
    with pytest.raises(InputError, match=r"25,000 is two values.*commas"):
        parse_yaml("bucket_size: [25,000,000]", "space.yaml")
    assert parse_yaml("[128,256,512]", "space.yaml") == [128, 256, 512]


def test_a_changed_best_yaml_shows_no_figure_of_the_study(tmp_path):
    best = tune("esm2-8m", 2, backend="predict", out=tmp_path)
    text, size = (tmp_path / "best.yaml").read_text(), best.config.micro_batch_size
    assert load_best(tmp_path) == best
    (tmp_path / "best.yaml").write_bytes(f"# A note\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_best(tmp_path) == best

    for changed in (
        text.replace(f"micro_batch_size: {size}", f"micro_batch_size: {size // 2}"),
        text.replace("gpus: 2", "gpus: 4"),
        text[: text.index("  step_time_s")],
    ):
        (tmp_path / "best.yaml").write_text(changed)
        exported = export(load_best(tmp_path), "megatron-lm")
        assert CHANGED in exported.warnings and "tokens/s" not in exported.text
