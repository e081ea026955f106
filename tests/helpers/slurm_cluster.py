"""A real two-node Slurm on loopback, with its own key, ports and files."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "salloc", "srun", "scontrol", "squeue")
NODES = ("n1", "n2")
GPUS_PER_NODE = 4  # only Slurm's bookkeeping: plain device files stand for them
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])

CONF = """\
ClusterName=autotune
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
GresTypes=gpu
ReturnToService=2
NodeName=DEFAULT CPUs=16 RealMemory=16000 Gres=gpu:4
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=60 State=UP
"""


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name, path=PATH)]


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Cluster:
    def __init__(self, root):
        self.conf = root / "slurm.conf"

    def run(self, *command, env=None, **options):
        env = os.environ | {"SLURM_CONF": str(self.conf)} | (env or {})
        return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, **options)

    def job(self, job_id):
        words = self.run("scontrol", "--oneliner", "show", "job", job_id).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_for_end(self, job_id):
        def ended():
            time.sleep(0.3)
            job = self.job(job_id)
            return job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT") and job

        return wait_until(ended, f"job {job_id} to end", 900)

    def cancel_jobs(self):
        if jobs := self.run("squeue", "--noheader", "--format=%i").stdout.split():
            self.run("scancel", *jobs)
            wait_until(lambda: not self.run("squeue", "--noheader").stdout, "cancelled jobs to end")


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def stop(daemon):
    descendants = psutil.Process(daemon.pid).children(recursive=True)
    daemon.kill()
    daemon.wait()
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def start_cluster():
    with ExitStack() as stack:
        # Not pytest's folder: a socket's path must be short.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster = Cluster(root)
        host = socket.gethostname().partition(".")[0]
        cluster.conf.write_text(
            CONF.format(root=root, host=host, user=getpass.getuser(), ports=free_ports(3))
        )
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-3] Flags=nvidia_gpu_env\n")
        for index, device in enumerate(("null", "zero", "full", "random")):
            (root / f"gpu{index}").symlink_to(f"/dev/{device}")
        (root / "key").touch(0o600)
        (root / "key").write_bytes(os.urandom(128))

        def start(program, *arguments):
            output = stack.enter_context((root / "daemons.log").open("a"))
            command = [shutil.which(program, path=PATH), *arguments]
            env = os.environ | {"SLURM_CONF": str(cluster.conf)}
            stack.callback(stop, subprocess.Popen(command, env=env, cwd=root, stdout=output, stderr=output))

        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "seed"}
        start(
            "munged", "--foreground", "--force", *(f"--{flag}={root / name}" for flag, name in files.items())
        )
        wait_until((root / "munge.socket").exists, "munged", 60)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        try:
            states = ("sinfo", "--noheader", "--Node", "--format=%t")
            wait_until(lambda: cluster.run(*states).stdout.split() == ["idle"] * len(NODES), "the nodes", 60)
        except AssertionError as error:
            raise AssertionError((root / "daemons.log").read_text()[-4000:]) from error
        stack.callback(cluster.cancel_jobs)
        yield cluster
