"""The job: model shapes, hardware, batch and software stack."""

from autotune.job.hardware import DEFAULT_GPU, Gpu, load_gpu, match_gpu
from autotune.job.job import Job
from autotune.job.loading import load_model, make_job
from autotune.job.model import Model
from autotune.job.stack import Stack, local_stack

__all__ = [
    "DEFAULT_GPU",
    "Gpu",
    "Job",
    "Model",
    "Stack",
    "load_gpu",
    "load_model",
    "local_stack",
    "make_job",
    "match_gpu",
]
