"""Compares predicted peak memory with real Megatron-Core's, with no GPU.

    python benchmarks/megatron_memory.py meta    # ESM-2 15B and Llama 3 8B on 8 ranks, on meta tensors
    python benchmarks/megatron_memory.py cpu     # small models on two gloo ranks
    python benchmarks/megatron_memory.py muon    # both kinds, under Muon (Python 3.12)
    python benchmarks/megatron_memory.py te      # full size, with Transformer Engine's layers (`simulate`)
    python benchmarks/megatron_memory.py modern  # the same for Mixtral, DeepSeek-V3 and fp8
    python benchmarks/megatron_memory.py packed  # the same for Llama 3 8B with packed rows
    python benchmarks/megatron_memory.py hybrids [MODEL]  # the same for Mamba, DeltaNet and sparse attention

All count the bytes of live tensors. The first three run Megatron's local layers with PyTorch's CPU operators.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from trial_runs import request, run_trials

from autotune.job.documents import Documents
from autotune.job.job import Job
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.presets import preset
from autotune.predictor.predict import predict_config
from autotune.space.rules import check_config
from autotune.space.space import parse_fixes
from autotune.units import GIB, MIB

SHORT = {
    "tp": "tensor_model_parallel_size={}",
    "pp": "pipeline_model_parallel_size={}",
    "vpp": "virtual_pipeline_model_parallel_size={}",
    "mbs": "micro_batch_size={}",
    "sp": "sequence_parallel=true",
    "bf16": "grad_reduce_in_fp32=false",
    "replicated": "use_distributed_optimizer=false",
    "overlap": "overlap_grad_reduce=true overlap_param_gather=true",
    "block": "recompute_granularity=full recompute_method=block recompute_num_layers={}",
    "uniform": "recompute_granularity=full recompute_method=uniform recompute_num_layers={}",
    "selective": "recompute_granularity=selective recompute_modules={}",
    "offload": "cpu_offloading_num_layers={}",
    "modules": "fine_grained_activation_offloading=true offload_modules={}",
    "cp": "context_parallel_size={}",
    "ep": "expert_model_parallel_size={}",
    "etp": "expert_tensor_parallel_size={}",
    "alltoall": "moe_token_dispatcher_type=alltoall",
    "grouped": "moe_grouped_gemm=true moe_permute_fusion=true",
    "layout": "pipeline_model_parallel_layout={}",
    "fp8-params": "fp8_param_gather=true",
    "aware": "use_precision_aware_optimizer=true",
    "host": "optimizer_cpu_offload=true optimizer_offload_fraction={}",
    "batch": "muon_ns_batch_size={}",
}
FULL_SIZE = {
    "esm2-15b": "mbs=2; mbs=1 bf16; mbs=4 bf16 block=24; mbs=8 uniform=1; mbs=8 bf16 uniform=4; tp=2 mbs=2; "
    "tp=2 mbs=4 sp bf16 overlap; tp=4 mbs=8 block=12; tp=8 mbs=16 sp; tp=2 bf16 replicated; pp=2 mbs=4; "
    "pp=4 mbs=2 bf16 block=6; tp=2 pp=2 vpp=4 mbs=4 sp; tp=2 pp=4 mbs=8 bf16 uniform=2",
    "llama3-8b": "mbs=1; bf16 block=16; uniform=1; bf16 uniform=1 overlap; tp=2 selective=mlp; "
    "tp=4 mbs=2 sp bf16; tp=8 mbs=4 uniform=4; pp=4; pp=2 bf16 block=8; tp=2 pp=2 vpp=2 sp bf16; "
    "pp=4 vpp=2 uniform=1",
}
WITH_TE = {
    "esm2-15b": "mbs=2; mbs=2 offload=1; mbs=4 offload=12; mbs=4 offload=24; mbs=8 offload=46; "
    "mbs=8 offload=47; tp=2 mbs=8 sp offload=24; mbs=4 block=24; mbs=8 uniform=1; mbs=8 uniform=4; "
    "pp=8 mbs=4; tp=2 pp=2 vpp=4 mbs=4 sp",
    "llama3-8b": "mbs=1; offload=1; offload=8; offload=16; offload=30; offload=31; tp=2 sp offload=16; "
    "selective=mlp; block=16; uniform=1; uniform=4; cp=2; tp=2 cp=2 sp offload=8; pp=4 block=4",
}
# By the model with its precision, and the GPUs.
MODERN = {
    ("mixtral-8x7b", 64): "pp=4 ep=8 alltoall grouped; "
    "tp=2 sp pp=4 vpp=2 ep=8 etp=1 alltoall grouped selective=moe",
    ("deepseek-v3", 1024): "pp=16 layout=Et*3|(t*4|)*14ttmL ep=64 alltoall grouped "
    "selective=mla_up_proj,moe_act",
    ("llama3-8b fp8", 8): "mbs=1; tp=2 sp fp8-params aware bf16; aware host=0.5 block=16",
    ("llama3-70b fp8-delayed", 64): "tp=4 sp pp=4 fp8-params",
}
_EXPERTS = "etp=1 alltoall grouped"
HYBRIDS = {
    ("nemotron-h-8b", 8): "tp=2 sp; uniform=1; tp=4 sp mbs=2 uniform=4; tp=2 sp block=20; "
    "tp=2 sp cp=2 selective=mlp; pp=4 layout=Et*14|t*13|t*14|t*11L; tp=2 sp pp=2 vpp=2",
    ("qwen3-next-80b-a3b", 128): f"pp=4 ep=32 {_EXPERTS}; ep=64 uniform=1 {_EXPERTS}; "
    f"tp=2 sp pp=4 vpp=3 ep=16 selective=gdn_norm_out,layernorm,moe_act {_EXPERTS}; "
    f"cp=2 pp=8 ep=16 mbs=2 block=3 {_EXPERTS}",
    (
        "deepseek-v3.2",
        1024,
    ): f"pp=16 layout=Et*3|(t*4|)*14ttmL ep=64 selective=mla_up_proj,moe_act {_EXPERTS}; "
    f"tp=2 sp pp=16 layout=Et*3|(t*4|)*14ttmL ep=64 {_EXPERTS}; "
    f"pp=8 layout=Et*7|(t*8|)*6t*6mL ep=64 uniform=1 {_EXPERTS}",
    ("nemotron-3-super", 128): f"tp=2 sp pp=4 ep=32 {_EXPERTS}",
}
PACKED = "tp=2 sp; uniform=1; tp=2 cp=2 sp selective=mlp; pp=2 block=8"
SMALL = {
    "esm2-8m": "mbs=1; mbs=8; mbs=1 bf16 replicated; mbs=4 bf16 overlap; mbs=8 block=2; mbs=8 uniform=2; "
    "mbs=2 uniform=1; uniform=1 bf16; tp=2 mbs=4; tp=2 mbs=8 sp; pp=2 mbs=4; pp=2 vpp=2 mbs=4; "
    "pp=2 mbs=4 bf16 block=1",
    "llama3-1b": "mbs=1 bf16; mbs=4; mbs=4 selective=mlp; mbs=8 uniform=1; tp=2 mbs=4 sp; "
    "tp=2 mbs=8 block=3; pp=2 mbs=4; pp=2 vpp=2 mbs=2",
    "gpt2": "mbs=4; mbs=4 selective=core_attn; mbs=4 uniform=1; tp=2 mbs=4 sp; pp=2 mbs=2 bf16",
    "bert-base": "mbs=4; tp=2 mbs=4 block=2; pp=2 vpp=2 mbs=2",
}
MUON = "mbs=1; bf16; batch=2; batch=4 bf16 overlap; tp=2; tp=2 batch=2 bf16; pp=2 batch=2"
SMALL_SHAPE = {"num_layers": 4, "hidden_size": 128, "ffn_hidden_size": 512, "num_attention_heads": 4}


class Case(NamedTuple):
    job: Job
    config: Config


class Comparison(NamedTuple):
    name: str
    predicted_bytes: float
    measured_bytes: int

    @property
    def error(self):
        return self.predicted_bytes / self.measured_bytes - 1


def case(name, knobs, small=False, optimizer="adam"):
    """A preset on 8 ranks, or a small model like it on two, with just enough samples to fill the pipeline."""
    model, seq_length, _ = preset(name)
    if small:
        groups = 4 if model.num_query_groups == model.num_attention_heads else 2
        vocabulary = min(model.vocab_size, 1000)
        model = model.but(**SMALL_SHAPE, num_query_groups=groups, kv_channels=32, vocab_size=vocabulary)
    job = Job(
        model=model,
        gpus=2 if small else 8,
        gpu_type="cpu" if small else "h100-80gb",
        seq_length=128 if small else seq_length,
        global_batch_size=1,
        optimizer=optimizer,
    )
    return _filled(job, knobs)


def modern_case(name, gpus, knobs, layers=None):
    name, _, precision = name.partition(" ")
    job = make_job(name, gpus, precision=precision or "bf16")
    if layers:
        moe = job.model.moe and job.model.moe.but(
            moe_layer_freq=(0,) + (1,) * (layers - 1) if job.model.mla else 1
        )
        job = job.but(model=job.model.but(num_layers=layers, moe=moe))
    return _filled(job, knobs)


def _filled(job, knobs):
    words = [word.partition("=") for word in knobs.split()]
    config = Config(**parse_fixes(" ".join(SHORT[short].format(value) for short, _, value in words).split()))
    stages = config.pipeline_model_parallel_size
    micro_batches = (
        1 if stages == 1 else 2 * stages if config.virtual_pipeline_model_parallel_size else stages + 1
    )
    samples = micro_batches * config.micro_batch_size * config.data_parallel_size(job)
    return Case(job.but(global_batch_size=samples), config)


def cases(table, **options):
    return [case(name, knobs, **options) for name, listed in table.items() for knobs in listed.split(";")]


def compare(folder, chosen, meta, **settings):
    """The peak of each end of the pipeline on meta tensors, or of each stage's worst rank on the CPU."""
    requests = {}
    for job, config in chosen:
        stages = config.pipeline_model_parallel_size
        for rank in {0, job.gpus - job.gpus // stages} if meta else {0}:
            one = request(job, config, steps=0, measure_memory=True, meta=meta, meta_rank=rank, **settings)
            check_config(job, one.software, config)
            requests[str(len(requests))] = one
    comparisons = []
    for key, reports in run_trials(folder, requests, timeout=3600).items():
        one = requests[key]
        predicted = predict_config(one.job, one.config, one.software).stage_allocated_gib
        for stage in sorted({report.pipeline_stage for report in reports}):
            measured = max(
                report.peak_allocated_bytes for report in reports if report.pipeline_stage == stage
            )
            model = one.job.model.name if meta else f"small {one.job.model.family}"
            name = f"{model} {one.config}, stage {stage}"
            comparisons.append(Comparison(name, max(predicted[stage].values()) * GIB, measured))
    return comparisons


def main(kind, only=""):
    muon = dict.fromkeys(FULL_SIZE, MUON)
    modern = [modern_case(*job, knobs) for job, listed in MODERN.items() for knobs in listed.split(";")]
    hybrids = [modern_case(*job, knobs) for job, listed in HYBRIDS.items() for knobs in listed.split(";")]
    rows = {"packed": True, "documents": Documents(lengths=(400,))}
    packed = [Case(job.but(**rows), config) for job, config in cases({"llama3-8b": PACKED})]
    sweeps = {
        "meta": [(cases(FULL_SIZE), True)],
        "cpu": [(cases(SMALL, small=True), False)],
        "te": [(cases(WITH_TE), True)],
        "modern": [(modern, True)],
        "hybrids": [([one for one in hybrids if one.job.model.name.startswith(only)], True)],
        "packed": [(packed, True)],
        "muon": [(cases(muon, small=True, optimizer="muon"), False), (cases(muon, optimizer="muon"), True)],
    }
    settings = {"software": Software()} if kind in ("te", "modern", "packed", "hybrids") else {}
    for chosen, meta in sweeps[kind]:
        with tempfile.TemporaryDirectory() as folder:
            comparisons = compare(Path(folder), chosen, meta, **settings)
        for one in comparisons:
            print(f"{one.error:>+7.2%}{one.measured_bytes / MIB:>12,.1f} MiB  {one.name}")
        print(
            f"{len(comparisons)} peaks, worst error {max(abs(one.error) for one in comparisons):.2%}\n",
            flush=True,
        )


if __name__ == "__main__":
    kinds = ("meta", "cpu", "muon", "te", "modern", "packed", "hybrids")
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in kinds:
        sys.exit(__doc__)
    main(*sys.argv[1:])
