"""Compares predictions for LoRA with Megatron-Bridge's own LoRA, run at full size on meta tensors.

    python benchmarks/bridge_lora.py [MODEL]

It needs Bridge and the stand-ins for Transformer Engine's kernels, and no GPU.
"""

import sys
import tempfile
from pathlib import Path

from bridge_lora_rank import COUNT_FILE, LORA_FILE
from megatron_memory import modern_case, request, run_trials

from autotune.job.lora import make_lora
from autotune.job.software import Software
from autotune.predictor.predict import predict_config
from autotune.space.rules import check_config
from autotune.units import GIB

RANK = 32
EXPERTS = "alltoall grouped"
# By the model with its precision, the GPUs and the targets.
CASES = {
    ("llama3-70b", 8, None): "tp=8 sp modules=attn_proj,core_attn,qkv_linear; tp=8 sp; tp=4 uniform=1; "
    "tp=4 sp pp=2 selective=mlp",
    ("llama3-70b fp8", 8, "linear_qkv"): "tp=4 sp cp=2 fp8-params",
    ("qwen3-30b-a3b", 8, None): f"ep=8 {EXPERTS}; ep=4 uniform=1 {EXPERTS}; "
    f"tp=4 sp ep=4 etp=1 selective=moe_act,layernorm {EXPERTS}",
}


def lora_cases(table, layers=None):
    for (name, gpus, targets), listed in table.items():
        for knobs in listed.split(";"):
            job, config = modern_case(name, gpus, f"{knobs} replicated", layers)
            yield job.but(lora=make_lora(job.model, RANK, targets)), config


def trace(folder, cases):
    """Yields each case with a pipeline stage, its traced peak, and the parameters that its rank trains."""
    requests, jobs = {}, {}
    for job, config in cases:
        check_config(job, Software(), config)
        for rank in {0, job.gpus - job.gpus // config.pipeline_model_parallel_size}:
            name = str(len(requests))
            (folder / name).mkdir()
            (folder / name / LORA_FILE).write_text(job.lora.model_dump_json())
            settings = {"measure_memory": True, "meta": True, "meta_rank": rank, "software": Software()}
            settings["steps"] = int(config.fine_grained_activation_offloading)  # It first watches one step.
            jobs[name], requests[name] = job, request(job.but(lora=None), config, **settings)
    program = [str(Path(__file__).with_name("bridge_lora_rank.py"))]
    for name, (report,) in run_trials(folder, requests, program=program, timeout=3600).items():
        count = int((folder / name / COUNT_FILE).read_text())
        yield jobs[name], requests[name].config, report.pipeline_stage, report.peak_allocated_bytes, count


def main(model=""):
    errors = []
    chosen = lora_cases({case: knobs for case, knobs in CASES.items() if case[0].startswith(model)})
    with tempfile.TemporaryDirectory() as folder:
        for job, config, stage, peak, trained in trace(Path(folder), chosen):
            predicted = max(predict_config(job, config, Software()).stage_allocated_gib[stage].values())
            errors.append(predicted * GIB / peak - 1)
            name = f"{job.model.name} {job.precision}, {job.lora}: {config}, stage {stage}"
            print(f"{errors[-1]:>+7.2%}{peak / GIB:>8.1f} GiB  {name}")
            if config.tensor_model_parallel_size == config.pipeline_model_parallel_size == 1:
                print(f"{'':21}Bridge trains {trained:,} parameters. We count {job.trainable_parameters:,}.")
    print(f"{len(errors)} peaks, worst error {max(map(abs, errors)):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
