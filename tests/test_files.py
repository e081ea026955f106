import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from support import AUTOTUNE

from autotune.errors import AutotuneError, InputError
from autotune.files import MAX_FILE_BYTES, dump_yaml, parse_yaml, read_mapping, read_text, write_atomic
from autotune.units import GIB, parse_duration, parse_size

DOCUMENT = {"name": "protéine", "sizes": [1, 2], "eps": 1e-05}
YAML = "name: protéine\nsizes: [1, 2]\neps: 1e-5\n"


@pytest.mark.parametrize("text", [YAML, json.dumps(DOCUMENT, indent="\t", ensure_ascii=False)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding, newline):
    (tmp_path / "f").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_mapping(tmp_path / "f") == DOCUMENT


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"\xef\xbb\xbf", ""),
        (b"\xe9", "é"),
        (b"\xc3\xa9", "é"),
        (b"\x80", "€"),
        (b"\xfe\xff\x00\xe9", "é"),
        (b"\xe9\x81", "é\x81"),  # Windows-1252 leaves 0x81 undefined
        (b'<?xml version="1.0" encoding="koi8-r"?>\xe9\x81', '<?xml version="1.0" encoding="koi8-r"?>é\x81'),
        (b'<meta charset="koi8-r">\xc3\xa9', '<meta charset="koi8-r">é'),
    ],
)
def test_an_encoding_is_never_guessed_or_taken_from_the_text(tmp_path, caplog, data, text):
    (tmp_path / "f").write_bytes(data)
    assert read_text(tmp_path / "f") == text
    assert not caplog.records


LAUGHS = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
WIDE = "".join(f"a{n}: &a{n} {dict.fromkeys(range(n, 10_002, 2), 0)}\n" for n in (0, 1))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is empty"),
        ("- 1\n- 2", "key: value"),
        ("a: [1, 2", "not valid YAML"),
        ("a: 1\na: 2", "appears twice"),
        ('{"a": 1, "a": 2}', "appears twice"),
        ("a: 2026-13-45", "month"),
        ("a: " + "[" * 40 + "]" * 40, "nested deeper"),
        ("[" * 100_000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        ("a: &a 1\nb: [" + "*a, " * 2000 + "]", "aliases"),
        (LAUGHS, "expands"),
        (WIDE + "b: {<<: [*a0, *a1]}", "expand a mapping"),
        ("#" * (MAX_FILE_BYTES + 1), "larger than"),
        ("\0\1\2", "not a text file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, complaint):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=complaint) as refusal:
        read_mapping(tmp_path / "bad.yaml")
    assert "bad.yaml" in str(refusal.value)


def test_tabs_and_no_break_spaces_are_spaces():
    assert parse_yaml("a:\n\tb:\xa01\n\tc: x\xa0y\n", "f") == {"a": {"b": 1, "c": "x\xa0y"}}


def test_no_tag_runs_code(tmp_path):
    with pytest.raises(InputError, match="python/object"):
        parse_yaml(f"a: !!python/object/apply:os.mkdir ['{tmp_path}/made']", "f")
    assert not (tmp_path / "made").exists()


def test_text_that_looks_like_data_is_still_text_after_a_round_trip():
    rng = random.Random(0)
    texts = ["1e5", "no", "null", "1", "a: b", "#", "*a", "2026-01-01"]
    texts += ["".join(rng.choices("e1.-:# \n'\"é", k=4)) for _ in range(200)]
    assert parse_yaml(dump_yaml({"texts": texts}), "f") == {"texts": texts}


def test_a_failed_write_leaves_no_debris(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(AutotuneError, match="Cannot write"):
        write_atomic(tmp_path / "taken", "text")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize(
    ("text", "size"),
    [("72GiB", 72 * GIB), (" 72 gb ", 72e9), ("72G", 72 * GIB), ("1.5TIB", 1536 * GIB), ("90 %", 90 * GIB)],
)
def test_sizes(text, size):
    assert parse_size(text, whole=100 * GIB) == pytest.approx(size)


@pytest.mark.parametrize("text", ["72", "", "-1GiB", "0GiB", "120%", "nan GB", "72 parsecs", "1,5GB"])
def test_bad_sizes(text):
    with pytest.raises(InputError):
        parse_size(text, whole=GIB)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30m", 1800), ("1H30M", 5400), ("1.5 hours", 5400), ("1:30:00", 5400), ("2-00:00:01", 172801)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0s", "soon", "5 fortnights", "-5m", "1:30"])
def test_bad_durations(text):
    with pytest.raises(InputError):
        parse_duration(text)


@pytest.mark.parametrize(
    "text", ["a: [" + "1, " * 200 + "'", "".join(f"k{i}: 1\n" for i in range(200)) + "'"]
)
def test_a_file_with_too_many_values_is_refused_before_its_end_is_parsed(monkeypatch, text):
    """Each text ends in a syntax error, far enough on that the scanner has not looked ahead to it."""
    monkeypatch.setattr("autotune.files.MAX_VALUES", 100)
    with pytest.raises(InputError, match="limit of 100 values"):
        parse_yaml(text.replace("'", " " * 2000 + "1\n'"), "f")


@pytest.mark.parametrize(
    ("write", "name"),
    [
        ("write_atomic(folder / 'best.yaml', 'text')", "best.yaml"),
        ("locked(folder).__enter__()", ".lock"),
        ("Journal(folder / 'journal.log', None)", "journal.log"),
    ],
)
def test_a_write_that_finds_no_room_names_its_file(tmp_path, write, name):
    """A limit on file size makes the kernel refuse writes as a full disk does, with no name in the error."""
    code = f"""
import pathlib, resource, sys
from autotune.files import write_atomic
from autotune.storage.journal import Journal
from autotune.storage.lock import locked
folder = pathlib.Path(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
{write}"""
    done = subprocess.run([sys.executable, "-P", "-c", code, tmp_path], capture_output=True, text=True)
    assert done.stderr.endswith(f"AutotuneError: Cannot write {tmp_path / name}: File too large.\n")
    assert not list(tmp_path.glob(".*.tmp"))


def test_output_that_finds_no_room_says_so():
    study = Path(__file__).with_name("stored") / "format-1"
    with Path("/dev/full").open("w") as full:
        command = [*AUTOTUNE, "export", study, "--to", "megatron-lm"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr.startswith("Error: Cannot write the output")
