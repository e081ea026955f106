"""A crash, or two writers on a network disk, leave runs of NUL bytes in a log."""

import pytest

from autotune.errors import InputError
from autotune.files import MAX_FILE_BYTES
from autotune.trainers.read import read_user_run

VALUES = {
    **{"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 64, "bf16": True},
    **{"max_position_embeddings": 64, "vocab_size": 256, "micro_batch_size": 2, "global_batch_size": 4},
    **{"world_size": 2, "tensor_model_parallel_size": 2},
}
LINES = [
    "------------------------ arguments ------------------------\n",
    *(f"  {name} {'.' * 20} {value}\n" for name, value in VALUES.items()),
    "-------------------- end of arguments ---------------------\n",
]


def read(tmp_path, lines):
    (tmp_path / "train.log").write_text("".join(lines))
    return read_user_run(tmp_path / "train.log")


@pytest.mark.parametrize("size", [1, 4096, MAX_FILE_BYTES])
def test_nul_bytes_matter_only_inside_the_argument_dump(tmp_path, size):
    hole = "\0" * size
    assert read(tmp_path, [hole, *LINES, hole, "more log\n"]) == read(tmp_path, LINES)
    with pytest.raises(InputError, match="dump has NUL bytes"):
        read(tmp_path, [*LINES[:-2], hole, LINES[-1]])


def test_a_command_with_a_hole_in_it_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a text file"):
        read(tmp_path, ["pretrain_gpt.py --num-layers 2 \0\0\0 --hidden-size 64"])
