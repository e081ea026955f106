"""Reading a user's Megatron-LM run as people paste and save it."""

import json
import shlex

import pytest
from export_cases import LLAMA, USER_FLAGS, read

from autotune.errors import InputError
from autotune.knobs.config import Config
from autotune.trainers.read import read_user_run

FLAGS = USER_FLAGS + "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer\n"
WORDS = FLAGS.split()
LINE = " ".join(WORDS)
PAIRS = ["--" + pair.strip() for pair in LINE.split("--")[1:]]
CONFIG = Config(
    tensor_model_parallel_size=2, sequence_parallel=True, create_attention_mask_in_dataloader=True
)
LAUNCHER = "torchrun --nproc_per_node=8 --nnodes 2 --master_addr $MASTER_ADDR pretrain_gpt.py"

FORMS = {
    "bare lines": FLAGS,
    "one line": f"{LAUNCHER} {LINE}",
    "continuations": " \\\n  ".join([LAUNCHER, *PAIRS]) + " \\\n",
    "sloppy continuations": " \\  \n  # --swiglu \\\n  ".join([LAUNCHER, *PAIRS]),
    "no continuations": "\n".join([LAUNCHER, *PAIRS]),
    "comments": "#!/bin/bash\n# it's --num-layers 2\n" + "  # why (see $X)\n".join(PAIRS),
    "equals signs": " ".join(pair.replace(" ", "=") for pair in PAIRS),
    "a word a line": "\n".join(WORDS),
    "json": json.dumps(WORDS, indent=2),
    "sys.argv": repr(["pretrain_gpt.py", *WORDS]),
    "repeats": f"--tensor-model-parallel-size 8 --num-layers 2 --sequence-parallel {LINE}",
    "array": "ARGS=(\n  # --fp16\n  " + "\n  ".join(PAIRS) + "\n)\n",
    "arrays and a command": (
        "export WANDB_API_KEY=abc\nif [ ! -d out ]; then\n  mkdir -p $OUT\nfi\nUNUSED=(--fp16)\n"
        f"DIST=(--nproc_per_node 8 --nnodes 2)\nA=({' '.join(PAIRS[:9])})\n"
        f"A+=({' '.join(map(shlex.quote, PAIRS[9:]))})\n"
        'torchrun ${DIST[@]} pretrain_gpt.py "${A[@]}" 2>&1 | tee "$LOG" &\nwait\n'
    ),
    "strings": f'A="\n {PAIRS[0]} \\\n {PAIRS[1]}"\nA="$A {" ".join(PAIRS[2:])}"\n{LAUNCHER} $A > log',
    "srun and bash -c": f'srun -l --container-image x.sqsh bash -c "python -u pretrain_gpt.py {LINE}"',
    "module": f"FOO=1 python -m torch.distributed.run --nproc-per-node 8 -m my.train {LINE}; echo done",
    "trace": f"+ mkdir -p out\n+ {LAUNCHER} {LINE}",
    "markdown": f"```bash\n{LAUNCHER} {LINE}\n```\n",
    "crlf and a byte order mark": "\ufeff" + " \\\r\n".join([LAUNCHER, *PAIRS]),
    "utf-16": FLAGS.encode("utf-16"),
    "no-break spaces and tabs": LINE.replace(" --", "\t--").replace(" ", "\u00a0"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_pasting_reads_the_same(form, tmp_path):
    run = read(tmp_path, FORMS[form])
    assert run.model == LLAMA.model.but(max_position_embeddings=8192)
    assert (run.seq_length, run.global_batch_size, run.optimizer) == (8192, 96, "adam")
    assert (run.config, run.warnings) == (CONFIG, ())
    assert " ".join(run.arguments).replace("=", " ").endswith(LINE)


@pytest.mark.parametrize(
    ("launcher", "given", "expected"),
    [
        (LAUNCHER, None, (16, 8)),
        (LAUNCHER, 64, (64, 8)),
        ("torchrun --nproc-per-node 4 t.py", 64, (64, None)),
        ("torchrun --standalone --nproc-per-node 4 t.py", None, (4, 4)),
        ("torchrun --nproc-per-node gpu t.py", None, (None, None)),
        ("torchrun --nproc-per-node 8 --nnodes $N t.py", None, (None, 8)),
        ("torchrun --nproc-per-node 4 --nnodes 1:4 t.py", 8, (8, 4)),
        ("torchrun --nproc-per-node 8 $NODE_FLAGS t.py", None, (None, 8)),
        ("", 8, (8, None)),
    ],
)
def test_the_gpus_come_from_the_launcher_unless_given(launcher, given, expected, tmp_path):
    run = read(tmp_path, f"{launcher} {LINE}", given)
    assert (run.gpus, run.gpus_per_node) == expected


def test_a_global_batch_left_out_is_one_micro_batch_on_each_of_the_runs_own_replicas(tmp_path):
    line = LINE.replace("--global-batch-size 96", "--micro-batch-size 3")
    assert read(tmp_path, line, 8).global_batch_size == 12
    assert read(tmp_path, f"{LAUNCHER} {line}", 64).global_batch_size == 24
    with pytest.raises(InputError, match="Pass --gpus"):
        read(tmp_path, line)


@pytest.mark.parametrize(
    ("extra", "changes"),
    [
        ("--recompute-activations --recompute-granularity full", {"recompute_granularity": "selective"}),
        ("--recompute-method block --recompute-num-layers 4 --recompute-modules mlp", {}),
        ("--ddp-bucket-size 1000 --muon-ns-batch-size 4 --num-experts 0 --cuda-graph-impl none", {}),
        ("--tensor-model-parallel-size 1", {"tensor_model_parallel_size": 1, "sequence_parallel": False}),
        (
            "--overlap-grad-reduce --ddp-num-buckets 4",
            {"overlap_grad_reduce": True, "bucket_size": 1003782656},
        ),
        ("--account-for-loss-in-pipeline-split --cross-entropy-fusion-impl te", {}),
        ("--cp-comm-type a2a a2a", {"cp_comm_type": "a2a"}),
        ("--transformer-impl local --use-flash-attn", {"attention_backend": "flash"}),
        ("--optimizer dist_muon --muon-ns-batch-size 4", {"muon_ns_batch_size": 4}),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 99",
            {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 32},
        ),
    ],
)
def test_flags_mean_what_megatron_makes_of_them(extra, changes, tmp_path):
    """Megatron-LM#1487 is the first case."""
    assert read(tmp_path, FLAGS + extra).config == CONFIG.but(**changes)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("TP=2\n" + FLAGS + "--tensor-model-parallel-size $TP", r"\$TP\. Scripts are never run.*echo"),
        (FLAGS + '--seq-length "${OUT:-ckpt}/a" --num-layers $((1+1))', r"\$\{OUT:-ckpt\}, \$\(\(1\+1\)\)"),
        (FLAGS + "--data-path $(touch ran) `touch ran`", "touch ran"),
        (FLAGS + "--spec /data/*.bin", r"/data/\*\.bin"),
        (f'{LAUNCHER} {LINE} "$@"', r"\$@"),
        (f"A=({LINE})\n{LAUNCHER} ${{A[@]}} ${{B[@]}}", r"\$\{B\[@\]\}"),
        (f"source args.sh\n{LAUNCHER} $ARGS", "Scripts are never run"),
        (f"A=({LINE})\nif [ $1 ]; then\nA+=(--swiglu)\nfi\n{LAUNCHER} ${{A[@]}}", "condition"),
        (f"A=({LINE})\nif [ $1 ]; then A+=(--swiglu); fi\n{LAUNCHER} ${{A[@]}}", "condition"),
        (f'A="{LINE}"\nif [ $1 ]; then A="$A --swiglu"; fi\n{LAUNCHER} $A', "condition"),
        (f"A=({LINE})\n[ $1 ] && A+=(--swiglu)\n{LAUNCHER} ${{A[@]}}", "condition"),
        (f"{LAUNCHER} {LINE}\n{LAUNCHER} {LINE} --seed 2", "2 different runs"),
        (
            FLAGS + "--hybrid-layer-pattern W-W- --use-varlen-dataset",
            r"window attention.*; packed sequences \(--use-varlen-dataset\).*-- COMMAND",
        ),
        (f"python pretrain_t5.py {LINE}", r"T5 \(pretrain_t5.py\).*-- COMMAND"),
        (f"python examples/pretrain_vlm.py {LINE}", "multimodal"),
        (FLAGS + "--lora-rank 8", "LoRA"),
        (FLAGS + "--fp8-format hybrid --fp8-recipe custom", "--fp8-recipe custom"),
        (FLAGS + "--fp8-format hybrid --fp4-format e2m1", "Keep one"),
        (FLAGS + "--num-experts 8 --moe-router-topk 9", "9 of 8 experts"),
        (FLAGS + "--num-experts 8 --moe-layer-freq '[0]*3+[1]*3'", "6 entries for 32 layers"),
        (FLAGS + "--num-experts 8 --moe-layer-freq '[1]*9999*9999*9999'", "takes a number, or a pattern"),
        (FLAGS + '--num-experts 8 --moe-layer-freq \'open("ran","w")\'', "takes a number, or a pattern"),
        (FLAGS + "--pipeline-model-parallel-layout 'Et*16|t*16'", "is no pipeline layout"),
        (FLAGS + "--pipeline-model-parallel-layout 'E(t*9999|)*9999L'", "limit"),
        (FLAGS + "--window-size wide", "like 128,0"),
        (FLAGS + "--num-experts 8 --moe-router-score-function tanh", "moe_router_score_function"),
        (FLAGS + "--optimizer sgd", "--optimizer sgd"),
        (FLAGS + "--fp16", "--bf16 together with --fp16"),
        (FLAGS + "--attention-backend flsh", "Did you mean 'flash'"),
        (FLAGS.replace("--bf16", ""), "fp32"),
        (FLAGS.replace("--hidden-size 4096", ""), "--hidden-size is missing"),
        (FLAGS.replace("--seq-length 8192", ""), "--seq-length is missing"),
        (FLAGS + "--num-layers many", "--num-layers takes a number"),
        (FLAGS + "--hidden-size nan", "--hidden-size takes a number"),
        (FLAGS + "--num-attention-heads 0", "num_attention_heads"),
        (FLAGS + "--pipeline-model-parallel-size 0", "pipeline_model_parallel_size"),
        (FLAGS + "--micro-batch-size", "takes one value"),
        (FLAGS + "--overlap-grad-reduce false", "takes no value"),
        (FLAGS + "--swiglu false", "takes no value"),
        (FLAGS + "--num-layers-per-virtual-pipeline-stage 5", "does not divide"),
        (FLAGS + "--wandb-exp-name 'open", "line 8 is never closed"),
        (FLAGS + "$MORE_FLAGS", r"\$MORE_FLAGS' stands among the flags"),
        (FLAGS + "--fim-pad-token <pad> --overlap-grad-reduce", "before --overlap-grad-reduce"),
        ("A=(" + FLAGS, "no closing bracket"),
        (FLAGS.replace("--vocab-size 128256", "--num-layers 30"), "--vocab-size"),
        ("A=(--num-layers 1)\n" + "A=(${A[@]} ${A[@]})\n" * 40, "limit"),
        ("", "no Megatron-LM arguments"),
        ("rank 3 couldn't connect\n", "the log of its rank 0"),
        ("num_layers: 4\n", "no Megatron-LM arguments"),
        ("-" * 24 + " arguments " + "-" * 24 + "\n  num_layers .. 4\n", "cut short"),
        (b"\x00\x01\x02", "not a text file"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_what_cannot_be_read_is_named_and_nothing_is_run(text, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=named) as error:
        read(tmp_path, text)
    assert "run.txt" in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == ["run.txt"]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.sh"):
        read_user_run(tmp_path / "absent.sh", None)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (FLAGS + "--pipeline-model-paralel-size 2", "Did you mean --pipeline-model-parallel-size"),
        (FLAGS + "--fp32-residual-connection", "ignore --fp32-residual-connection"),
        (FLAGS + "--cp-comm-type p2p a2a", "without --cp-comm-type"),
        (FLAGS + "--distribute-saved-activations", "without --distribute-saved-activations"),
        (FLAGS.replace("--vocab-size 128256", ""), "Assumed a vocabulary of 128,256"),
        (FLAGS.replace("--swiglu", ""), "Read as a GPT"),
        (
            USER_FLAGS + "--optimizer muon --muon-tp-mode layer_sharded --muon-no-split-qkv",
            "batched Muon needs",
        ),
        (USER_FLAGS + "--optimizer muon --use-distributed-optimizer", "Your Muon flags stay"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_is_assumed_or_skipped_gets_a_warning(text, warning, tmp_path):
    (said,) = read(tmp_path, text).warnings
    assert warning in said


def test_an_encoder_is_told_by_its_script_or_its_tokenizer(tmp_path):
    flags = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 512 --bf16"
    flags += " --max-position-embeddings 512 --micro-batch-size 4 --global-batch-size 32"
    assert read(tmp_path, f"{flags} --tokenizer-type BertWordPieceLowerCase").model.name == "bert-large"
    assert read(tmp_path, f"python examples/pretrain_bert.py {flags}").model.name == "bert-large"
    assert read(tmp_path, f"python /home/robert/pretrain_gpt.py {flags}").model.name == "gpt2-medium"
    rotary = f"{flags} --bert-no-binary-head --position-embedding-type rope --vocab-size 33"
    assert read(tmp_path, rotary).model.family == "esm2"


def test_secrets_are_not_kept(tmp_path):
    secrets = "--wandb-api-key hunter1 --hf-token=hunter2 --db-password hunter3"
    secrets += (
        f" --data-path 's3://me:hunter4@bucket/a?X-Amz-Signature=hunter5&v=1' --note hf_{'hunter6' * 5}"
    )
    run = read(tmp_path, f"HF_TOKEN=hunter7 {LAUNCHER} {LINE} {secrets} --fim-pad-token '<pad>'")
    assert "hunter" not in repr(run)
    assert "s3://REDACTED@bucket/a?X-Amz-Signature=REDACTED&v=1" in run.arguments
    assert "<pad>" in run.arguments


DUMP = {
    "accumulate_allreduce_grads_in_fp32": False,
    "add_bias_linear": True,
    "add_qkv_bias": True,
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "cp_comm_type": ["p2p"],
    "data_path": ["0.5", "/a b"],
    "fp8": None,
    "fork_only_key": "it's $odd",
    "global_batch_size": 64,
    "group_query_attention": False,
    "hidden_size": 768,
    "inference_dynamic_batching_prefix_caching_eviction_policy": "lru",
    "load": "/ckpt",
    "max_position_embeddings": 1024,
    "micro_batch_size": 4,
    "norm_epsilon": 1e-05,
    "num_attention_heads": 12,
    "num_experts": None,
    "num_layers": 12,
    "num_query_groups": 1,
    "pipeline_model_parallel_size": 2,
    "recompute_granularity": "selective",
    "recompute_modules": ["core_attn", "layernorm"],
    "seq_length": 1024,
    "tokenizer_type": "GPT2BPETokenizer",
    "use_distributed_optimizer": True,
    "virtual_pipeline_model_parallel_size": 3,
    "wandb_api_key": "hunter2",
    "wandb_project": "",
    "world_size": 8,
}


def log(prefix="", **changes):
    entries = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in (DUMP | changes).items()]
    lines = [f"{'-' * 24} arguments {'-' * 24}", *entries[:5], "NCCL INFO Init", *entries[5:]]
    lines += [f"{'-' * 20} end of arguments {'-' * 21}", " > padded vocab (size: 50257) with 47 dummy tokens"]
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    "prefix", ["", " 0: ", "[default0]:", "2026-01-02T03:04:05.6Z \x1b[36m(pid=7)\x1b[0m "]
)
def test_a_log_is_read_under_any_prefix(prefix, tmp_path):
    run = read(tmp_path, "it's starting\n" + log(prefix))
    assert (run.model.name, run.model.num_query_groups, run.gpus, run.global_batch_size) == (
        "gpt2",
        12,
        8,
        64,
    )
    label = "pp2 mbs4 vpp3 recompute:core_attn,layernorm dataloader-mask bf16-grads"
    assert run.config.label(Config()) == label
    assert "/ckpt" in run.arguments and "hunter2" not in run.arguments
    assert ["not what was typed" in warning for warning in run.warnings] == [True]


def test_the_last_whole_dump_of_a_requeued_job_is_read(tmp_path):
    run = read(tmp_path, log() + log(micro_batch_size=2) + log(micro_batch_size=8)[:900])
    assert run.config.micro_batch_size == 2
    assert "2 argument dumps" in run.warnings[0]


def test_an_old_logs_names_for_recompute_are_read(tmp_path):
    """Megatron-LM#92"""
    old = log(recompute_granularity=None, checkpoint_activations=True, checkpoint_num_layers=2)
    assert "recompute:uniform:2" in str(read(tmp_path, old).config)


def test_a_log_of_an_unmodelled_run_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"PyTorch's FSDP \(--use-torch-fsdp2\); this architecture"):
        read(tmp_path, log(use_torch_fsdp2=True, enable_mhc_connections=True))


def test_fp16_keeps_its_gradients_in_16_bits_unless_asked(tmp_path):
    flags = FLAGS.replace("--bf16", "--fp16")
    plain, asked = (read(tmp_path, flags + more) for more in ("", "--accumulate-allreduce-grads-in-fp32"))
    assert (plain.precision, plain.config.grad_reduce_in_fp32, asked.config.grad_reduce_in_fp32) == (
        "fp16",
        False,
        True,
    )


def test_a_log_gives_the_held_knobs_but_not_what_megatron_derived(tmp_path):
    held = {"attention_backend": "AttnBackend.unfused", "gradient_accumulation_fusion": False}
    derived = {
        "overlap_p2p_comm": False,
        "transformer_impl": "transformer_engine",
        "bias_dropout_fusion": True,
    }
    run = read(tmp_path, log(virtual_pipeline_model_parallel_size=None, **held, **derived))
    assert run.config.held == {
        "attention_backend": "unfused",
        "gradient_accumulation_fusion": False,
        "create_attention_mask_in_dataloader": True,
    }
    assert "--no-gradient-accumulation-fusion" in run.arguments
