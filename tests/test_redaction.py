"""Secrets stay out of stored arguments, logs and messages, and nothing else is garbled."""

import json
import random
import shlex
import string
import subprocess
from urllib.parse import quote

import pytest
from support import in_process

from autotune.cluster.settings import performance_settings
from autotune.redaction import REDACTED, Redactor, redact_argument

RUN = (
    "torchrun --nproc-per-node 2 pretrain_gpt.py --num-layers 2 --hidden-size 64 --bf16 "
    "--num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 --vocab-size 256 "
    "--micro-batch-size 1 --global-batch-size 2"
)


def passwords():
    """Each has `hunter` at both ends, so that a part left showing is found."""
    draw, characters = random.Random(0), string.punctuation + " é"
    middles = [*characters, "://", *("".join(draw.choices(characters, k=6)) for _ in range(40))]
    return [f"hunter{middle}hunter" for middle in middles]


def as_programs_print(env):
    """The ways in which Python and Bash list an environment."""
    listed = subprocess.run(["/bin/bash", "--norc", "-c", "export -p; set"], env=env, capture_output=True)
    lines = [line for line in listed.stdout.decode(errors="replace").splitlines() if "hunter" in line]
    pairs = [f"{name}={value}" for name, value in env.items()]
    return [*lines, repr(env), json.dumps(env), repr(list(env.items())), *pairs, *map(shlex.quote, pairs)]


@pytest.mark.parametrize("scheme", ["s3", "https", "postgresql+psycopg2"])
def test_a_url_s_password_is_hidden_whatever_it_holds(scheme):
    for password in passwords():
        url = f"{scheme}://me:{password}@data.invalid/set/part_01"
        assert redact_argument(url) == f"{scheme}://REDACTED@data.invalid/set/part_01"
        redact = Redactor({}, ["--data-path", url])
        for text in (url, repr(url), json.dumps(url), shlex.quote(url), f"Bad login {password}"):
            assert "hunter" not in redact(text), text


@pytest.mark.parametrize("name", ["MYSQL_PWD", "NEVER_HEARD_OF"])
def test_a_variable_s_value_is_hidden_however_the_environment_is_printed(name):
    for password in passwords():
        redact = Redactor({name: password}).printed
        for line in (*as_programs_print({name: password, "LC_ALL": "C.UTF-8"}), f"Using {password}."):
            assert "hunter" not in redact(line), line


def test_a_password_is_hidden_after_a_program_has_decoded_it():
    redact = Redactor({"DATABASE": f"mysql://me:{quote('hunter/2+2', safe='')}@db.invalid"})
    assert redact("Access denied for hunter/2+2") == "Access denied for ***"


@pytest.mark.parametrize(
    ("word", "stored"),
    [
        ("https://hooks.chat.invalid/services/T0/B0/abc", "https://hooks.chat.invalid/REDACTED"),
        ("https://chat.invalid/api/webhooks/1/abc?wait=1", "https://chat.invalid/REDACTED?wait=1"),
        (
            "--ping=https://up.invalid/0b9e6a52-7c1d-4f3a-9d2e-5a6b7c8d9e0f",
            "--ping=https://up.invalid/REDACTED",
        ),
        ("https://blob.invalid/a.bin?sv=2&code=abcdef", "https://blob.invalid/a.bin?sv=2&code=REDACTED"),
        ("https://to/ken@git.invalid/a", "https://REDACTED@git.invalid/a"),
        ("redis://:1234/x@cache.invalid:6379", "redis://REDACTED@cache.invalid:6379"),
        ("Authorization: Bearer abc.def-123", "Authorization: Bearer REDACTED"),
    ],
)
def test_the_secret_part_of_an_argument_is_not_stored(word, stored):
    assert redact_argument(word) == stored == redact_argument(stored)


@pytest.mark.parametrize(
    "word",
    [
        "hf://datasets/org/name@main/train",
        "s3://bucket/3f9c0a71d2e43f9c0a71d2e4/text_document",
        "https://data.invalid:8443/pile/part_01",
        "/home/sam@lab/hooks/data",
        "See https://docs.invalid/help or write to help@docs.invalid",
    ],
)
def test_an_ordinary_address_is_stored_as_it_is(word):
    assert redact_argument(word) == word


def test_a_log_keeps_its_paths_numbers_and_settings(tmp_path):
    env = {
        "OUT": "/checkpoints/run_2/llama",
        "START_PWD": str(tmp_path),
        "TRAIN_TOKENS": "300000000",
        "LR": "3.0e-4",
        "USE_FLASH": "false",
        "NCCL_ALGO": "allreduce:ring",
        "IMPL": "transformer_engine",
        "FRAMEWORK": "megatron",
    }
    redact = Redactor(env, ["--transformer-impl", "transformer_engine"]).printed
    for line in (
        *(f"{name}={env[name]}" for name in list(env)[:6]),
        "transformer_impl ........ transformer_engine",
        'File "/opt/megatron/core/x.py", in megatron.core',
        "consumed tokens: 300000000 | sorted(names, key=len)",
    ):
        assert redact(line) == line


def test_text_that_is_read_again_keeps_an_unknown_variable_s_value_unless_it_looks_random():
    env = {"DTYPE": "bfloat16", "KIND": "GPTSentencePieceTokenizer", "LAYOUT": "Et*3|(tt|)*29,m|L"}
    redact = Redactor(env | {"ACME": "q7Zp2LxV9mKd41TbWs8e"})
    assert redact(json.dumps(env)) == json.dumps(env)
    assert redact("--acme=q7Zp2LxV9mKd41TbWs8e", REDACTED) == "--acme=REDACTED"


def test_a_log_hides_short_values_beside_their_names_and_secrets_that_the_script_set_itself():
    redact = Redactor({"DOOR": "sesame", "BLOB": "/q7Zp2LxV9mKd41TbWs8e+x"}).printed
    assert redact("{'DOOR': 'sesame', 'OWN_API_KEY': 'abc'}") == "{'DOOR': '***', 'OWN_API_KEY': '***'}"
    assert redact("with /q7Zp2LxV9mKd41TbWs8e+x") == "with ***"


def test_a_study_records_no_secret_among_a_library_s_settings():
    settings = {"NCCL_ALGO": "Ring", "NCCL_IB_PKEY": "2", "NCCL_MR_KEY_SIZE": "4"}
    secrets = {"NCCL_PLUGIN_TOKEN": "abc", "NCCL_PROFILER_URL": "https://me:a/b@metrics.invalid"}
    assert performance_settings(settings | secrets) == settings


SECRET_FLAGS = (
    "--data-path 's3://KEY:hunter/1+a@bucket.invalid/x' --load \"https://me:$hunter2@h.invalid/x\" "
    "--notify https://hooks.chat.invalid/T0/hunter3 --db-pwd hunter4 --slack-webhook=hunter5"
)


def test_no_file_or_output_of_a_study_holds_a_secret_of_its_arguments(tmp_path):
    (tmp_path / "run.sh").write_text(f"{RUN} {SECRET_FLAGS}")
    said = [
        in_process(*command.split(), cwd=tmp_path)
        for command in (
            "--from run.sh --backend predict --space memory --out st",
            "export st --to megatron-lm",
        )
    ]
    assert [done.returncode for done in said] == [0, 0]
    assert "s3://REDACTED@bucket.invalid/x" in said[1].stdout
    assert not [done for done in said if "hunter" in done.stdout + done.stderr]
    assert not [path for path in (tmp_path / "st").iterdir() if b"hunter" in path.read_bytes()]


@pytest.mark.parametrize(
    "flags",
    [
        "--swiglu https://me:hunter/and-a-very-long-password-indeed@h.invalid",
        "--kv-channels 16 https://me:hunter/2@h.invalid",
        "--export-kd-teacher-load https://me:hunter/and-a-very-long-password-indeed-that-goes-on@h.invalid",
        '--own-flag "https://me:$hunter@h.invalid"',
    ],
)
def test_a_refusal_does_not_quote_a_secret(tmp_path, flags):
    (tmp_path / "run.sh").write_text(f"{RUN} {flags}")
    done = in_process("predict", "--from", tmp_path / "run.sh")
    assert (done.returncode, "https://REDACTED@" in done.stderr, "hunter" in done.stderr) == (2, True, False)
