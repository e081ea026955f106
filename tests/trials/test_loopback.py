"""A job on one machine listens on loopback only, however its launcher is told to meet its ranks."""

import json
import os
import socket
import sys

import pytest
from support import autotune

pytestmark = [pytest.mark.slow, pytest.mark.extended]

# Once the ranks have met, each lists the sockets on which it and its launcher listen.
RANK = """
import json, os, pathlib, psutil, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
processes = [psutil.Process(), *([psutil.Process().parent()] if "TORCHELASTIC_RUN_ID" in os.environ else [])]
sockets = [one.laddr for process in processes for one in process.net_connections() if one.status == "LISTEN"]
found = {"sockets": sockets, "store": int(os.environ["MASTER_PORT"])}
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
"""
TORCHRUN = "$PYTHON -m torch.distributed.run --nproc-per-node 1"
LAUNCHES = {
    "static": f"{TORCHRUN} --master-port $PORT",
    "standalone": f"{TORCHRUN} --standalone",
    "c10d": f"GLOO_SOCKET_IFNAME=ib0 {TORCHRUN} --rdzv-backend c10d --rdzv-endpoint $HOSTNAME:$PORT",
    "no launcher": "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=$PORT $PYTHON",
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_simulated_job_listens_on_loopback_only(tmp_path, launch):
    (tmp_path / "rank.py").write_text(RANK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = os.environ | {"PYTHON": sys.executable, "PORT": str(free.getsockname()[1])}
    command = ["bash", "-c", f"{LAUNCHES[launch]} rank.py"]
    done = autotune("simulate", "--", *command, cwd=tmp_path, env=env, timeout=300)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "0.json").read_text())
    assert {address for address, _ in found["sockets"]} == {"127.0.0.1"}
    assert found["store"] in {port for _, port in found["sockets"]}
