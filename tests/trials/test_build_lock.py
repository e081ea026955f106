"""A rank that is killed as it compiles an extension must not block whoever compiles it next."""

import subprocess
import sys

RANK = """
import sys
from autotune.trials import runtime
runtime.prepare(on_gpu=True, transformer_engine=False)
from torch.utils.cpp_extension import FileBaton
baton = FileBaton(sys.argv[1])
print(builds := baton.try_acquire(), flush=True)
input() if builds else baton.wait()
"""


def rank(lock):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", RANK, lock], text=True, **pipes)


def test_one_rank_builds_and_its_death_frees_the_others_and_the_users_own_run(tmp_path):
    from torch.utils.file_baton import FileBaton

    lock = str(tmp_path / "lock")
    with rank(lock) as builder:
        assert builder.stdout.readline() == "True\n"
        with rank(lock) as waiter:
            said, waits = waiter.stdout.readline(), waiter.poll() is None
            builder.kill()
            assert (said, waits, waiter.wait(60)) == ("False\n", True, 0)
    users_own = FileBaton(lock)
    assert users_own.try_acquire()
    users_own.release()
