"""Synthetic tokens, and FASTA files as people save them."""

import gzip

import numpy as np
import pytest
from support import tiny_job

from autotune.cli.train import _count_proteins
from autotune.errors import InputError
from autotune.trials.builtin.data import synthetic
from autotune.trials.esm2 import esm2_data
from autotune.trials.esm2.esm2_data import (
    CLS,
    EOS,
    MASK,
    NO_LABEL,
    PAD,
    FastaError,
    masked_proteins,
    read_proteins,
)

JOB = tiny_job(seq_length=16)
PROTEINS = [b"MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ", b"GAVLIMW"]
CLEAN = ">sp|P1|ONE first\nMKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ\n>two\nGAVLIMW\n"
SAVED = {
    "clean": CLEAN.encode(),
    "wrapped": CLEAN.replace("KQRQ", "KQ\nRQ").replace("EERL", "EE\nRL").encode(),
    "lower case": CLEAN.lower().encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "joined gzips": b"".join(gzip.compress(f">{r}".encode("utf-8-sig")) for r in CLEAN.split(">")[1:]),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 name": CLEAN.replace("first", "Müller").encode("latin-1"),
    "comments": (";from a paper\n" + CLEAN).encode(),
    "stop codons": CLEAN.replace("EVQ", "EVQ*").encode(),
    "numbered": CLEAN.replace("MKTAYIAKQR", "  1 MKTAYIAKQR\n 11 ").encode(),
    "empty record": (">nothing\n" + CLEAN).encode(),
}


def read(tmp_path, data):
    (tmp_path / "proteins.fasta").write_bytes(data)
    return read_proteins(tmp_path / "proteins.fasta", 80)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == PROTEINS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no sequences"),
        (b">only a name\n", "holds no sequences"),
        (b"MKTAYIAK\n", "line 1: this is not FASTA"),
        (b"@read\nACGT\n+\nIIII\n", "line 1: this is not FASTA"),
        (bytes(range(256)), "this is not FASTA"),
        (b">one\nMKT\nAY?AK\n", r"line 3: '\?' is not an amino acid"),
        (b">gene\n" + b"ACGT" * 20, "DNA or RNA"),
        (SAVED["gzip"][:-12], "Cannot read"),
        (gzip.compress(b">endless\n" + b"M" * 2**21), "passes the limit"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(FastaError, match=message):
        read(tmp_path, data)


def test_what_is_not_a_protein_file_for_esm2_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        _count_proteins(tmp_path / "missing", JOB, 1)
    with pytest.raises(InputError, match="not a regular file"):
        _count_proteins(tmp_path, JOB, 1)
    with pytest.raises(InputError, match="synthetic tokens only"):
        _count_proteins(tmp_path, tiny_job(family="gpt"), 1)


def test_no_more_is_read_than_the_steps_use(tmp_path):
    (tmp_path / "many.fasta").write_bytes(SAVED["clean"] * 100)
    assert _count_proteins(tmp_path / "many.fasta", JOB, steps=2) == 2 * JOB.global_batch_size


def unmasked(sample):
    inputs, labels, _ = sample
    return np.where(labels == NO_LABEL, inputs, labels).tolist()


def test_a_short_protein_is_padded_under_esm2s_vocabulary():
    sample = masked_proteins([b"LAGMJ"], 16, 8, seed=0)(0, 0)
    assert unmasked(sample) == [CLS, 4, 5, 6, 20, 3, EOS] + [PAD] * 9
    assert sample[2].tolist() == [1] * 7 + [0] * 9
    assert set(np.flatnonzero(sample[1] != NO_LABEL)) <= {1, 2, 3, 4, 5}


def test_a_long_protein_gives_every_window_in_time():
    source = masked_proteins([b"LAGVSERTIDPKQNFYM"], 16, 8, seed=0)  # tokens 4 to 20
    windows = {tuple(unmasked(source(step, 0))) for step in range(40)}
    assert windows == {(CLS, *range(start, start + 14), EOS) for start in range(4, 8)}


def test_an_epoch_shows_every_protein_once():
    source = masked_proteins([bytes([letter]) for letter in b"LAGVSERT"], 16, 8, seed=0)
    epochs = [[unmasked(source(step, place))[1] for place in range(8)] for step in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(4, 12))
    assert epochs[0] != epochs[1]


def test_masking_follows_berts_recipe():
    source = masked_proteins([b"M" * 1000], 1002, 8, seed=0)
    inputs, labels, _ = np.stack([source(step, 0) for step in range(50)], 1)
    chosen = labels != NO_LABEL
    assert chosen.mean() == pytest.approx(0.15, abs=0.01)
    assert (inputs[chosen] == MASK).mean() == pytest.approx(0.8, abs=0.02)
    assert (inputs[chosen] == labels[chosen]).mean() == pytest.approx(0.105, abs=0.02)


def test_synthetic_samples_are_seeded_and_mask_unequal_numbers_of_tokens():
    source = synthetic(JOB.model, 16, seed=-1)
    assert np.array_equal(source(2, 3), synthetic(JOB.model, 16, seed=-1)(2, 3))
    assert not np.array_equal(source(2, 3), source(3, 2))
    counts = {np.count_nonzero(source(0, place)[1] != NO_LABEL) for place in range(100)}
    assert min(counts) == 1 < max(counts)


def test_a_causal_model_predicts_the_next_token():
    inputs, labels, _ = synthetic(tiny_job(family="gpt").model, 16, seed=0)(0, 0)
    assert np.array_equal(inputs[1:], labels[:-1])
    assert 0 <= labels.min() < labels.max() < 33


def test_indexing_reports_progress_so_that_waiting_ranks_do_not_time_out(tmp_path, monkeypatch):
    monkeypatch.setattr(esm2_data, "PROGRESS_EVERY", 4)
    (fasta := tmp_path / "some.fasta").write_text(">name\nMKVLEW\n" * 13)
    index, finished = tmp_path / "some.index", []
    esm2_data.write_index(fasta, index, on_progress=lambda: finished.append(index.exists()))
    assert finished == [False] * 3
    assert len(esm2_data.IndexedProteins(index)) == 13


@pytest.mark.parametrize("seed", range(20))
def test_packing_uses_every_document_once_and_leaves_no_room_for_a_later_one(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, random.integers(2, 66), size=random.integers(1, 300))
    packs = esm2_data.Packs(lengths, 64)
    rows = [packs.members(row) for row in range(len(packs))]
    assert sorted(member for row in rows for member in row) == list(range(len(lengths)))
    for number, row in enumerate(rows):
        later = [lengths[member] for other in rows[number + 1 :] for member in other]
        assert 0 <= 64 - lengths[row].sum() < min(later, default=65)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_epoch_of_packed_rows_holds_each_protein_whole_and_aligned(ranks):
    proteins = [b"L" * length for length in range(1, 41)]
    source, seen, place = esm2_data.packed_proteins(proteins, 48, 1, 0, ranks), [], 0
    while len(seen) < len(proteins):
        inputs, labels, documents = source(place, 0)
        place += 1
        assert (labels[documents == 0] == NO_LABEL).all()
        for number in range(1, documents.max() + 1):
            (own,) = np.nonzero(documents == number)
            assert (inputs[own[0]], inputs[own[-1]]) == (CLS, EOS) and (ranks == 1 or own[0] % 4 == 0)
            seen.append(len(own) - 2)
    assert sorted(seen) == list(range(1, 41))
