"""A study extrapolates from short steps in reused processes. Production runs whole steps in new ones."""

import json
from pathlib import Path

import pytest
from support import needs_te_standin
from trial_runs import run_trials

from autotune.cluster.resources import Resources
from autotune.errors import InputError
from autotune.job.gpus import load_gpu
from autotune.knobs.config import KNOBS
from autotune.records.result import Budget
from autotune.records.study import Setup
from autotune.selftest.cases import cases, tiny_job
from autotune.space.rules import violations
from autotune.study.trial_spec import TrialSpec, request_for
from autotune.trainers.builtin import settings as builtin_settings
from autotune.trainers.builtin.adapter import trial_rules

pytestmark = [pytest.mark.megatron, pytest.mark.slow, pytest.mark.extended, needs_te_standin]
PROGRAM = str(Path(__file__).parents[1] / "helpers" / "counted_trials.py")
CPU = Resources(backend="cpu", gpu=load_gpu("cpu"), standin_kernels=True)
MICRO_BATCHES = 8
NEED_A_GPU = {"tp_comm_overlap", "moe_permute_fusion", "moe_flex_dispatcher_backend", "fp4_param_gather"}
NEED_A_GPU |= {"cuda_graph_impl", "cuda_graph_modules"}


def requests():
    """Returns two trials for each of the self-test's cases: the search's own, and one of whole steps."""
    found = {}
    for number, case in enumerate(cases(CPU)):
        # Transformer Engine offloads only tensors of 2^18 elements, and Megatron's limit is lowered below.
        size = min(case.on.micro_batch_size, 32 if case.on.cpu_offloading_num_layers else 4)
        config = case.on if case.name in case.on.changes() else case.off  # the one that is not the default
        config, job = config.but(micro_batch_size=size), tiny_job(case.job, CPU, 2)
        job = job.but(global_batch_size=MICRO_BATCHES * size * config.data_parallel_size(job))
        try:
            CPU.check_job(job.but(optimizer="adam"))
        except InputError:
            continue
        if not violations(job, CPU.software, config, trial_rules()):
            setup = Setup(job=job, backend="cpu", software=CPU.software, budget=Budget(memory_gib=8))
            asked = request_for(setup, TrialSpec(config, "search")).but(profile=False)
            least = asked.warmup_steps[0]
            short = asked.but(warmup_steps=(least,), timed_steps=(min(least + 2, MICRO_BATCHES),))
            found[f"{number} {case.name}"] = short, asked.but(warmup_steps=(), timed_steps=(MICRO_BATCHES,))
    return found


def peaks(reports):
    """Experts' ranks trade tokens, and other steps route them otherwise, so only their sum can agree."""
    each = [report.peak_allocated_bytes for report in reports]
    return [sum(each)] if reports[0].effective_config["expert_model_parallel_size"] > 1 else each


def extrapolated(counts):
    """Returns the collectives and the offloaded tensors of a whole step, from one or two step lengths."""
    (few, first), *_, (many, last) = sorted([(int(length), each) for length, each in counts.items()] * 2)
    slopes = [(b - a) / max(many - few, 1) for a, b in zip(first, last, strict=True)]
    return [count + slope * (MICRO_BATCHES - many) for count, slope in zip(last, slopes, strict=True)]


@pytest.mark.parametrize("older_offload", [False, True], ids=["most knobs", "fine-grained offload"])
def test_short_steps_in_reused_processes_do_what_whole_steps_in_new_ones_do(
    tmp_path, monkeypatch, older_offload
):
    usual, small = builtin_settings._transformer, {"min_offloaded_tensor_size": 2**10}
    monkeypatch.setattr(builtin_settings, "_transformer", lambda *given: usual(*given) | small)
    monkeypatch.setenv("NVTE_CPU_OFFLOAD_V1", str(int(older_offload)))  # which is read once in a process
    pairs = requests()
    tried = {name for short, _ in pairs.values() for name in short.config.changes()}
    assert {name for name, knob in KNOBS.items() if not knob.held} - tried == NEED_A_GPU
    pairs = {
        n: p for n, p in pairs.items() if p[0].config.fine_grained_activation_offloading == older_offload
    }
    pairs = {"first": next(iter(pairs.values()))} | pairs  # so that every case follows another

    seen = {}
    for side, how in enumerate(("reused", "new")):
        asked = {name: pair[side] for name, pair in pairs.items()}
        runs = run_trials(tmp_path / how, asked, program=[PROGRAM, how], timeout=1200)
        seen[how] = {
            name: {
                "counts": extrapolated(json.loads((tmp_path / how / name / "counts.json").read_text())),
                "peaks": peaks(reports),
                "on the host": [report.peak_offloaded_bytes for report in reports],
            }
            for name, reports in runs.items()
        }
    for name, whole in seen["new"].items():
        # A longer step keeps a few more losses.
        assert seen["reused"][name] == whole | {"peaks": pytest.approx(whole["peaks"], rel=0.005)}, name
        assert whole["counts"][0] > 0 and (whole["counts"][1] > 0 or "offload" not in name), name
