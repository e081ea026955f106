"""Finding the machine: NVML through its real binding, the stack, the host's limit, and `autotune doctor`."""

import json
import os
import subprocess
import sys

import pytest
from support import autotune, tiny_job

from autotune.cluster import selection
from autotune.cluster.host_memory import memory_limit_gib, oom_kills
from autotune.cluster.node_info import Node
from autotune.cluster.nvml import Device
from autotune.cluster.resources import Resources
from autotune.cluster.selection import select_resources
from autotune.cluster.slurm import Allocation
from autotune.errors import AutotuneError, InputError
from autotune.job.gpus import load_gpu
from autotune.knobs.config import Config
from autotune.redaction import without_secrets
from autotune.units import GIB

SELECT = """
import json, sys
from autotune.cluster.selection import select_resources
from autotune.errors import AutotuneError
try:
    m = select_resources(*json.loads(sys.argv[1]))
except AutotuneError as error:
    print(json.dumps({"error": str(error)}))
else:
    facts = {"backend": m.backend, "gpu": m.gpu.name, "memory": m.gpu.memory_gib, "slots": m.slots}
    print(json.dumps(facts | {"notes": " ".join(m.notes), "torch": "torch" in sys.modules}))
"""
VERSIONS = {"torch": "2.11.0", "megatron-core": "0.20.1", "nccl": "2.28.9", "transformer-engine": "2.9.0"}


def select(*arguments):
    """Selects resources in a new process, where the stand-in for the driver can be loaded."""
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", SELECT, json.dumps(arguments)]))


def test_auto_takes_the_gpus_with_the_memory_that_cuda_offers(fake_gpus):
    fake_gpus(0, 0, 0, 0)
    found = select("auto", 4)
    assert "Transformer Engine is not installed" in found.pop("notes")
    assert found == {"backend": "cuda", "gpu": "h100-80gb", "memory": 79.11, "slots": 1, "torch": False}


@pytest.mark.parametrize(("mask", "slots"), [("0,2", 2), (" 2 ", 1), ("GPU-2abc", 1), ("0,0", 1)])
def test_cuda_visible_devices_is_honoured(fake_gpus, monkeypatch, mask, slots):
    fake_gpus(0, "NVIDIA L40S=0", 0, "lost=0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert select("cuda", 1)["slots"] == slots


def test_without_a_gpu_auto_predicts_and_says_so_but_cuda_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    resources = select_resources("auto", 8)
    assert (resources.backend, resources.host_memory_gib) == ("predict", None)
    assert "predicted, not measured" in resources.notes[0]
    with pytest.raises(AutotuneError, match=r"No GPU is visible .*--slurm.*--backend predict"):
        select_resources("cuda", 8)


@pytest.mark.parametrize(
    ("gpus", "mask", "words"),
    [
        ((0,), None, "needs 2 GPUs, and this machine has 1. Add `--measure-on 1`"),
        ((0, 0), "1", "has 1 (CUDA_VISIBLE_DEVICES is '1')"),
        ((0, 0), "0,7", "names GPU '7'"),
        (("mismatch",), None, "version mismatch"),
        ((0, "lost=0"), None, "A GPU does not answer"),
        ((0, "NVIDIA L40S=0"), None, "different types"),
        (("Quantum Z1=0",) * 2, None, "Pass --gpu-type"),
    ],
)
def test_gpus_that_will_not_do_are_an_error_and_no_fall_back(fake_gpus, monkeypatch, gpus, mask, words):
    fake_gpus(*gpus)
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert words in select("auto", 2)["error"]


def test_an_unknown_card_takes_the_named_type_and_keeps_its_own_memory(fake_gpus):
    fake_gpus("Quantum Z1=0")
    found = select("auto", 1, "A100-40GB")
    assert (found["gpu"], found["memory"]) == ("a100-40gb", 79.11)


def test_predict_assumes_the_gpu_at_hand_and_survives_a_broken_driver(fake_gpus):
    fake_gpus("NVIDIA A100-SXM4-80GB=0")
    assert select("predict", 64)["gpu"] == "a100-80gb"
    fake_gpus("mismatch")
    assert select("predict", 64)["gpu"] == "h100-80gb"


def test_doctor_names_a_torch_without_cuda_and_half_a_transformer_engine(fake_gpus, site, plant):
    fake_gpus(0, 30_000, real_torch=True)
    (site / "transformer_engine.py").write_text("raise RuntimeError('Found empty meta package')")
    plant("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "import check")  # in case this machine has a real one
    doctor = autotune("doctor")
    text = " ".join(doctor.stdout.split())
    assert doctor.returncode == 1
    assert "2 x NVIDIA H100 80GB HBM3, 79.1 GiB, as h100-80gb" in text
    assert "GPU 1 has 29.3 GiB in use" in text
    assert "A GPU is present, but torch cannot use it" in text
    assert (
        "Transformer Engine is installed but does not import (RuntimeError: Found empty meta package)" in text
    )


def test_doctor_lists_the_knobs_that_this_stack_cannot_run(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    doctor = autotune("doctor")
    assert (doctor.returncode, doctor.stderr) == (0, "")
    versions, runs, missing = " ".join(doctor.stdout.split()).split("Knobs that ")
    assert f"torch {select_resources('cpu', 1).versions['torch']}" in versions and "NCCL" in versions
    assert "use_distributed_optimizer" in runs and "cpu_offloading_num_layers" not in runs
    assert missing.startswith("do not context_parallel_size, tp_comm_overlap, cpu_offloading_num_layers")
    assert "pip install" in missing


def test_doctor_finds_every_knob_on_a_full_stack(fake_gpus):
    fake_gpus(0, versions=VERSIONS | {"emerging-optimizers": "0.3.0"})
    doctor = autotune("doctor")
    assert "tp_comm_overlap" in doctor.stdout and "muon_ns_batch_size" in doctor.stdout
    assert "Knobs that do not" not in doctor.stdout
    assert "cuda (the default here)" in doctor.stdout


@pytest.fixture
def allocation(monkeypatch):
    """Four surveyed nodes of eight GPUs."""
    devices = tuple(Device(str(n), "NVIDIA H200", 139.8, 0, []) for n in range(8))
    nodes = [
        Node(name=f"n{n}", memory_gib=2000, cores=96, devices=devices, versions=VERSIONS) for n in range(4)
    ]
    monkeypatch.setattr(selection, "current_allocation", lambda: Allocation("7", 4, 8, (), "python"))
    monkeypatch.setattr(Allocation, "survey", lambda *_: nodes)
    return nodes


@pytest.mark.parametrize(
    ("gpus", "asked", "per_node", "slots", "host_gib"),
    [
        (32, None, 8, 1, 2000),
        (16, None, 8, 2, 2000),
        (24, None, 8, 1, 2000),
        (4, None, 4, 8, 1000),
        (8, 4, 4, 2, 2000),
    ],
)
def test_an_allocation_is_shared_out_without_overlap(allocation, gpus, asked, per_node, slots, host_gib):
    resources = select_resources("auto", gpus, None, asked)
    assert (resources.gpus_per_node, resources.slots, resources.host_memory_gib) == (
        per_node,
        slots,
        host_gib,
    )
    assert (
        len({(node, gpu) for slot in resources.places for node in slot.nodes for gpu in slot.devices})
        == gpus * slots
    )


def test_a_node_with_other_software_is_named(allocation):
    allocation[2] = allocation[2].but(versions=VERSIONS | {"torch": "2.8.0"})
    with pytest.raises(AutotuneError, match=r"On n2: torch is 2\.8\.0, but 2\.11\.0 on n0"):
        select_resources("auto", 32)


def test_fusion_needs_apexs_extension_on_every_node(allocation):
    allocation[1:] = [node.but(fusion=True) for node in allocation[1:]]
    software = select_resources("auto", 32).software
    assert software.transformer_engine and not software.gradient_accumulation_fusion
    allocation[0] = allocation[0].but(fusion=True)
    assert select_resources("auto", 32).software.gradient_accumulation_fusion


def test_cpu_ranks_that_cannot_fit_are_refused_before_they_start():
    with pytest.raises(InputError, match="CPU ranks do not fit"):
        select_resources("cpu", 2**20)
    with pytest.raises(InputError, match="need 2 nodes"):
        select_resources("cpu", 4, None, 2)


def test_muon_on_an_older_stack_says_which_versions_it_needs():
    job, versions = (
        tiny_job(optimizer="muon"),
        {"megatron-core": "0.20.1+abc", "emerging-optimizers": "0.3.0"},
    )
    Resources(backend="cpu", gpu=load_gpu("cpu"), versions=versions).check_job(job)
    older = Resources(backend="cpu", gpu=load_gpu("cpu"), versions=versions | {"megatron-core": "0.9.2"})
    with pytest.raises(InputError, match=r"megatron-core 0\.20\.1 .*Found: .*megatron-core 0\.9\.2"):
        older.check_job(job)
    with pytest.raises(InputError, match=r"Found: .*megatron-core 0\.21\.0"):
        Resources(backend="cpu", gpu=older.gpu, versions=versions | {"megatron-core": "0.21.0"}).check_job(
            job
        )


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.events": "oom 9\noom_kill 2\noom_group_kill 0\n",
            "sys/fs/cgroup/slurm/job_7/memory.max": f"{GIB}\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{GIB}\n",
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
        },
    ],
    ids=["v2 under Slurm", "v1 in a container"],
)
def test_the_hosts_budget_follows_the_cgroup(tmp_path, files):
    """verl#6193"""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (memory_limit_gib(tmp_path), oom_kills(tmp_path)) == (1, 2)


def test_the_hosts_budget_follows_slurms_grant(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "256")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert select_resources("cpu", 2).host_memory_gib == 1


@pytest.mark.gpu
def test_a_real_gpu_is_found_with_the_memory_that_torch_sees():
    total = "import torch; print(torch.cuda.get_device_properties(0).total_memory)"
    seen = int(subprocess.check_output([sys.executable, "-c", total]))
    assert select_resources("cuda", 1, "h100").gpu.memory_gib == pytest.approx(seen / GIB, rel=0.01)


def test_a_megatron_that_lacks_what_the_trainer_needs_is_refused_with_the_reason(site, monkeypatch):
    core = site / "megatron/core"
    core.mkdir(parents=True)
    (core / "__init__.py").write_text("__version__ = '0.9.0'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    doctor = autotune("doctor")
    assert doctor.returncode == 1
    said = " ".join(doctor.stdout.split())
    assert "cannot run on megatron-core 0.9.0 (ImportError: cannot import name 'parallel_state'" in said


def test_only_the_built_in_trainer_is_refused_for_it(allocation):
    allocation[0] = allocation[0].but(broken={"trainer": "ImportError: No module named 'x'"})
    resources = select_resources("auto", 32)
    resources.check_job(tiny_job(), builtin_trainer=False)
    with pytest.raises(AutotuneError, match=r"needs 0\.14 to 0\.21"):
        resources.check_job(tiny_job())


@pytest.mark.parametrize(
    ("name", "pids", "allowed", "busy"),
    [
        ("NVIDIA H100", [], "", True),
        ("NVIDIA GH200 480GB", [], "", False),
        ("NVIDIA GH200 480GB", [7], "", True),
        ("NVIDIA H100", [7], "1", False),
    ],
)
def test_memory_that_the_host_has_borrowed_does_not_make_a_gpu_busy(monkeypatch, name, pids, allowed, busy):
    monkeypatch.setenv("AUTOTUNE_ALLOW_BUSY_GPUS", allowed)
    assert Device("0", name, 95, 30, pids).busy == busy


def test_a_mig_slice_gets_its_share_and_runs_alone(allocation):
    slices = tuple(Device(f"MIG-{n}", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", 39.5, 0, []) for n in range(2))
    allocation[:] = [allocation[0].but(devices=slices)]
    gpu = select_resources("cuda", 1).gpu
    assert (gpu.name, gpu.memory_gib) == ("h100-80gb-mig-3g.40gb", 39.5)
    assert gpu.bf16_tflops == pytest.approx(load_gpu("h100-80gb").bf16_tflops * 3 / 7)
    with pytest.raises(InputError, match="NCCL cannot join MIG"):
        select_resources("cuda", 2)


def test_the_device_has_the_last_word_on_multicast(allocation, nvml_folder, tmp_path, monkeypatch):
    (tmp_path / "cuda.c").write_text(
        "int cuInit(int flags) { return 0; } int cuDeviceGet(int *device, int index) { return 0; }"
        "int cuDeviceGetAttribute(int *out, int name, int device) { *out = name != 132; return 0; }"
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", tmp_path / "cuda.c"], check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    ask = "import json; from autotune.trials.survey import has_multicast as has; print(json.dumps(has()))"
    answer = json.loads(subprocess.check_output([sys.executable, "-P", "-c", ask]))

    def env():
        job = tiny_job().but(gpu=select_resources("cuda", 8).gpu)
        return Config(tp_comm_overlap=True).env(job)

    assert "UB_SKIPMC" not in env()
    allocation[0] = allocation[0].but(multicast=answer)
    assert env()["UB_SKIPMC"] == "1"


def test_a_network_plugin_s_key_size_is_no_secret():
    assert list(without_secrets({"OFI_NCCL_MR_KEY_SIZE": "4", "WANDB_API_KEY": "x"})) == [
        "OFI_NCCL_MR_KEY_SIZE"
    ]


def test_a_venv_that_hides_the_containers_transformer_engine_stops_a_gpu_study(
    tmp_path, fake_gpus, monkeypatch
):
    container = tmp_path / "container"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", container], check=True)
    (packages,) = container.glob("lib/*/site-packages")
    (packages / "transformer_engine.py").touch()
    monkeypatch.setenv("PATH", str(container / "bin"), prepend=os.pathsep)
    fake_gpus(0)
    study = ["--model=esm2-8m", "--gpus=1", "--dry-run"]
    stopped = autotune(*study, cwd=tmp_path)
    assert stopped.returncode == 2 and f"pass --python {container}/bin/python" in stopped.stderr
    assert autotune(*study, "--python", sys.executable, cwd=tmp_path).returncode == 0
