"""Checks the flags for LoRA and for the documents' lengths, and the files that `--data` reads."""

import gzip
import json
import random
from statistics import fmean

import pytest

from autotune.errors import InputError
from autotune.job import data_file
from autotune.job.data_file import read_documents
from autotune.job.documents import Documents
from autotune.job.job import Job
from autotune.options import Options
from autotune.request import resolve

FASTA = ">a one\nMKVLA\nAGIMK\n>b\nMKV*\n\n>c\nmkvlaag\n"


def job_of(model="llama3-8b", **flags):
    return resolve(Options(model, 8, backend="predict", **flags)).job


def test_the_flags_become_a_job_that_can_be_stored():
    job = job_of(lora_rank=8, lora_targets="linear_proj, linear_qkv", packed=True, mean_length=379.6)
    assert (job.lora.rank, job.lora.targets) == (8, ("linear_qkv", "linear_proj"))
    assert (job.mean_length, job.real_share) == (380, 1)
    assert Job.parse(job.model_dump(mode="json")) == job


def test_targets_from_python_become_one_flag():
    words = Options(lora_rank=8, lora_targets=("linear_qkv", "linear_fc1")).shortest_command_line()
    assert words == ["--lora-rank=8", "--lora-targets=linear_qkv,linear_fc1"]


def test_rows_follow_from_the_lengths():
    padded = job_of(seq_length=1000).but(documents=Documents.of([100, 700]))
    assert padded.real_share == 0.4
    assert padded.mean_over_tokens(float) == (100**2 + 700**2) / 800
    packed = padded.but(packed=True)
    assert packed.real_share == pytest.approx(0.8)  # No two of the long documents share a row.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_targets": "linear_qkv"}, "needs --lora-rank"),
        ({"lora_rank": 0}, "from 1 to"),
        ({"lora_rank": 8, "lora_targets": "linear_qvk"}, "Did you mean 'linear_qkv'"),
        ({"lora_rank": 8, "lora_targets": "q_proj"}, "q_proj is in linear_qkv"),
        ({"model": "deepseek-v3", "lora_rank": 8, "lora_targets": "linear_qkv"}, "has no linear_qkv"),
        ({"mean_length": 10**6}, "sequence length of"),
        ({"mean_length": 5, "data": "x"}, "Keep one"),
        ({"data": "absent.jsonl"}, "Cannot read absent.jsonl"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(InputError, match=message):
        job_of(**flags)


@pytest.mark.parametrize(
    "data",
    [
        FASTA.encode(),
        FASTA.replace("\n", "\r\n").encode("utf-8-sig"),
        FASTA.replace("\n", "\r").encode("utf-16"),
        gzip.compress(f"; a comment\n{FASTA}".encode()),
    ],
)
def test_fasta_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "p").write_bytes(data)
    assert read_documents(tmp_path / "p", proteins=True)[0] == Documents.of([12, 5, 9])


@pytest.mark.parametrize(
    ("record", "length", "said"),
    [
        ({"input_ids": [1, 2, 3], "text": "x" * 400}, 3, "ids in `input_ids`"),
        ({"num_tokens": 7, "text": "x" * 400}, 7, "`num_tokens`"),
        ({"input": "x" * 30, "output": "y" * 10, "id": "z" * 99}, 10, "estimated without a tokenizer"),
        ({"prompt": "x" * 40, "messages": [{"role": "user", "content": "x" * 40}]}, 10, "from `messages`"),
    ],
)
def test_jsonl_says_how_it_was_counted(tmp_path, record, length, said):
    (tmp_path / "d").write_text(json.dumps(record) + "\n")
    documents, note = read_documents(tmp_path / "d", proteins=False)
    assert set(documents.lengths) == {length}
    assert said in note


@pytest.mark.parametrize("text", ["", "a,b\n1,2\n", '{"body": "x"}', '[\n{"text": "x"}\n]', ">a\nMK{V\n"])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "d").write_text(text)
    with pytest.raises(InputError):
        read_documents(tmp_path / "d", proteins=False)


@pytest.mark.parametrize("save", [bytes, gzip.compress])
@pytest.mark.parametrize("record", [">p\n{}\n", '{{"sequence": "{}"}}\n'])
def test_a_large_file_that_is_sorted_by_length_is_sampled_fairly(tmp_path, monkeypatch, save, record):
    monkeypatch.setattr(data_file, "WHOLE_BYTES", 2**18)
    draw = random.Random(0)
    lengths = sorted((round(draw.lognormvariate(5, 0.9)) + 1 for _ in range(6000)), reverse=True)
    (tmp_path / "p").write_bytes(save("".join(record.format("M" * n) for n in lengths).encode()))
    documents, _ = read_documents(tmp_path / "p", proteins=True)
    assert fmean(documents.lengths) == pytest.approx(fmean(lengths) + 2, rel=0.05)
    if save is gzip.compress:
        monkeypatch.setattr(data_file, "MOST_UNZIPPED_BYTES", 2**19)
        with pytest.raises(InputError, match="sorted by length"):
            read_documents(tmp_path / "p", proteins=True)
