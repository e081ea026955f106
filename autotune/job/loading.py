"""Builds jobs from what users type."""

import re
from pathlib import Path

from autotune.errors import InputError, unknown_name
from autotune.job.documents import Documents
from autotune.job.gpus import DEFAULT_GPU, Gpu, load_gpu
from autotune.job.job import MAX_GPUS, PRECISIONS, Job
from autotune.job.lora import Lora
from autotune.models.huggingface import download_config, read_hf_config
from autotune.models.presets import PRESETS, Preset, preset


def load_model(name: str) -> Preset:
    """Loads a model from a preset's name, a config.json, its folder, or a Hugging Face hub id."""
    name = name.strip()
    for key in PRESETS:
        if re.sub(r"[\s_-]", "", name.lower()) == key.replace("-", ""):
            return preset(key)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return read_hf_config(path / "config.json", path.resolve().name)
    if path.is_file() or path.suffix.lower() == ".json" or name.startswith((".", "/", "~")):
        in_own_folder = path.name.lower() == "config.json"
        return read_hf_config(path, path.resolve().parent.name if in_own_folder else path.stem)
    if name.count("/") == 1:
        return read_hf_config(download_config(name), name)
    error = unknown_name("model", name, PRESETS)
    raise InputError(
        f"{error} A config.json, its folder or a hub id like facebook/esm2_t6_8M_UR50D works too."
    )


def check_gpu_count(count: int, flag: str) -> None:
    if not 0 < count <= MAX_GPUS:
        raise InputError(f"{flag} must be from 1 to the limit of {MAX_GPUS:,}, not {count:,}.")


def make_job(
    model: str | Preset,
    gpus: int,
    *,
    gpu_type: str | Gpu = DEFAULT_GPU,
    gpus_per_node: int | None = None,
    seq_length: int | None = None,
    global_batch_size: int | None = None,
    optimizer: str = "adam",
    precision: str = "bf16",
    lora: Lora | None = None,
    packed: bool = False,
    documents: Documents | None = None,
) -> Job:
    """Builds the job for a model. The sequence length and the batch default to the model's usual ones."""
    check_gpu_count(gpus, "--gpus")
    usual = load_model(model) if isinstance(model, str) else model
    if global_batch_size is None:
        # A mere multiple of the GPUs can give each a prime number of samples, and so no good micro batch.
        share = 2 ** max((usual.global_batch_size // gpus).bit_length() - 1, 0)
        multiple = gpus * min(share, 16)
        global_batch_size = -(-usual.global_batch_size // multiple) * multiple
    seq_length = usual.seq_length if seq_length is None else seq_length
    precision, _, recipe = precision.lower().partition("-")
    if recipe and precision != "fp8":
        raise unknown_name("precision", f"{precision}-{recipe}", PRECISIONS)
    return Job.parse(
        {
            "model": usual.model.at_length(seq_length),
            "gpus": gpus,
            "gpu": load_gpu(gpu_type) if isinstance(gpu_type, str) else gpu_type,
            "gpus_per_node": gpus_per_node and min(gpus_per_node, gpus),
            "seq_length": seq_length,
            "global_batch_size": global_batch_size,
            "optimizer": optimizer.lower(),
            "precision": precision,
            "fp8_recipe": recipe or "tensorwise",
            "lora": lora,
            "packed": packed,
            "documents": documents,
        }
    )
