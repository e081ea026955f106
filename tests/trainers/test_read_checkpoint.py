"""Tests which checkpoint a run would load. None is assumed only where we can see that there is none."""

import pytest
from export_cases import bridge_config

from autotune.knobs.config import Config
from autotune.options import Options
from autotune.request import resolve
from autotune.trainers.read_checkpoint import View, find_checkpoint
from autotune.trainers.values.flags import parse

# Names from the index of real checkpoints. tests/knobs/test_resuming.py reads real ones.
BUCKETS = b"optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.param"
RESHARDABLE = b"optimizer.state.exp_avg.decoder.final_layernorm.weight"


def found(flags, **view):
    checkpoint = find_checkpoint(parse(flags.split()), Config(), 8, View(**view))
    return checkpoint and checkpoint.format


def saved(folder, index=BUCKETS, step="7"):
    iteration = folder / ("release" if step == "release" else f"iter_{int(step):07}")
    iteration.mkdir(parents=True)
    (folder / "latest_checkpointed_iteration.txt").write_text(f"{step}\n")
    if index is None:
        (iteration / "mp_rank_00").mkdir()
    else:
        (iteration / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        (iteration / ".metadata").write_bytes(b"embedding.weight " + index)
    return folder


def test_there_is_none_without_a_folder_or_in_one_that_holds_only_logs(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard" / "events").touch()
    (tmp_path / "train.log").touch()
    assert found("--save /somewhere") is found(f"--load {tmp_path}") is None
    assert found("--load runs/first/checkpoints", cwd=tmp_path) is None
    assert found(f"--load {tmp_path}/next", cwd=tmp_path / "tensorboard") is None


@pytest.mark.parametrize(
    "folder", ["$CKPT", "${BASE}/c", "s3://bucket/c", "msc://profile/c", "/REDACTED/c", "/no/such/disk/c", ""]
)
def test_a_folder_out_of_sight_may_hold_one(folder, tmp_path):
    assert found(f"--load {folder}", cwd=tmp_path) == "torch_dist"


def test_so_may_one_that_only_looks_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("/no/such/disk")
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / "state.bin").touch()
    assert found("--load empty")  # a file does not say where its run starts
    assert found(f"--load {tmp_path}/missing")  # or on which machine
    assert found("--load empty", cwd=tmp_path, blind=True)
    assert found("--load link/c", cwd=tmp_path) and found("--load fork", cwd=tmp_path)
    assert found("--load empty --non-persistent-global-ckpt-dir elsewhere", cwd=tmp_path)


@pytest.mark.parametrize(
    ("step", "fills"),
    [
        ("aws s3 sync s3://bucket/run stage/ckpt/", True),
        ("cp -r /archive/run/. stage", True),
        ('rsync -a host:run "$CKPT"', True),
        ("mkdir -p stage/ckpt", False),
        ("rm -rf stage/ckpt", False),
        ("cp train.sh logs/", False),
    ],
)
def test_a_step_that_capture_skipped_may_fill_the_folder(tmp_path, step, fills):
    assert bool(found("--load stage/ckpt", cwd=tmp_path, skipped=(step,))) == fills
    assert bool(found("--save stage/ckpt", cwd=tmp_path, skipped=(step,))) == fills


def test_a_program_that_names_no_folder_may_still_fill_the_one_that_is_loaded(tmp_path):
    assert found("--load stage/ckpt", cwd=tmp_path, skipped=("python fetch.py",))


def test_a_run_with_a_log_has_saved(tmp_path):
    assert found("--save c", has_run=True) == found(f"--load {tmp_path}", has_run=True) == "torch_dist"
    assert found("--save c --no-save-optim", has_run=True) == "torch_dist weights"
    assert found("--save c --pretrained-checkpoint p", has_run=True) == "torch_dist"
    assert found("", has_run=True) is None


@pytest.mark.parametrize(
    ("flags", "format"),
    [
        ("--dist-ckpt-optim-fully-reshardable", "torch_dist reshardable"),
        ("--finetune", "torch_dist weights"),
        ("--ckpt-format torch", "torch"),
        ("--ckpt-format torch --no-load-optim", "torch weights"),
        ("--ckpt-format fsdp_dtensor", "fsdp_dtensor"),
        ("--no-save-optim --save other", "torch_dist"),
        ("--pretrained-checkpoint p", "torch_dist"),
        ("--ckpt-format torch_dcp", "unknown"),
        ("--auto-detect-ckpt-format --finetune", "unknown"),
        ("--optimizer muon", "unknown"),
    ],
)
def test_the_flags_give_the_format_of_one_out_of_sight(flags, format):
    assert found(f"--load $CKPT {flags}") == format


def test_a_log_that_only_saves_has_a_checkpoint_of_its_own_gpus_and_a_command_has_none(tmp_path):
    values = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 256}
    values |= {"seq_length": 32, "micro_batch_size": 1, "global_batch_size": 16, "save": "/far/away"}
    values["max_position_embeddings"] = 32
    dump = [f"  {name} ...... {value}" for name, value in (values | {"bf16": True, "world_size": 8}).items()]
    (tmp_path / "log").write_text(
        "\n".join(["-------- arguments --------", *dump, "-------- end of arguments --------\n"])
    )
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in values.items())
    (tmp_path / "command").write_text(f"pretrain_gpt.py --bf16 {flags}")

    def checkpoint(name):
        return resolve(Options(gpus=16, from_file=tmp_path / name, backend="predict")).checkpoint

    assert checkpoint("command") is None
    assert (checkpoint("log").folder, checkpoint("log").gpus) == ("/far/away", 8)


@pytest.mark.parametrize(("pretrained", "format"), [("p", "torch_dist"), (None, "torch_dist weights")])
def test_bridge_sets_finetune_by_itself_beside_pretrained_weights(tmp_path, pretrained, format):
    checkpoint = {"load": "c", "finetune": True, "pretrained_checkpoint": pretrained}
    (tmp_path / "run_config.yaml").write_text(bridge_config(checkpoint=checkpoint))
    request = resolve(Options(from_file=tmp_path / "run_config.yaml", backend="predict"))
    assert (request.checkpoint.format, request.checkpoint.trainer) == (format, "bridge")


def test_the_files_beat_the_flags(tmp_path):
    assert found(f"--load {saved(tmp_path / 'a')} --dist-ckpt-optim-fully-reshardable") == "torch_dist"
    assert found(f"--load {saved(tmp_path / 'b', RESHARDABLE)}") == "torch_dist reshardable"
    assert found(f"--load {saved(tmp_path / 'c', None)}") == "torch"
    assert found(f"--load {saved(tmp_path / 'd', None, 'release')}") == "torch weights"
    assert found(f"--load {saved(tmp_path / 'e', b'')}") == "torch_dist weights"
    assert found(f"--load {saved(tmp_path / 'f', b'optimizer.of.a.fork')}") == "unknown"
    (saved(tmp_path / "fsdp") / "iter_0000007/metadata.json").unlink()
    assert found(f"--load {tmp_path}/fsdp --ckpt-format fsdp_dtensor") == "fsdp_dtensor"
    assert found(f"--load {tmp_path}/fsdp") == "unknown"
    both = saved(saved(tmp_path / "g", step="3"), RESHARDABLE, step="9")
    assert found(f"--load {both} --ckpt-step 3") == "torch_dist"
    (both / "latest_checkpointed_iteration.txt").write_text("damaged")
    assert found(f"--load {both}") == "torch_dist"


def test_pretrained_weights_count_only_where_the_load_folder_has_none(tmp_path):
    pretrained = f"--pretrained-checkpoint {saved(tmp_path / 'base', None)}"
    assert found(f"--load new {pretrained}", cwd=tmp_path) == "torch weights"
    assert found(f"--load {saved(tmp_path / 'run')} {pretrained}") == "torch_dist"
