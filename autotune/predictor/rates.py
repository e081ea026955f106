"""The few rates in which a real cluster can differ from its GPU type."""

from typing import NamedTuple

from autotune.job.gpus import Gpu
from autotune.knobs.arrays import Floats
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import predict_table


class Rate(NamedTuple):
    name: str
    fields: tuple[str, ...]  # the fields of the GPU type that are proportional to the rate
    spread: float  # the standard deviation of the rate's logarithm among clusters of one GPU type


MATRIX_PRODUCTS = Rate("matrix products", ("matmul_efficiency", "quantized_efficiency"), 0.10)
RATES = (
    MATRIX_PRODUCTS,
    Rate("attention", ("attention_efficiency",), 0.15),
    Rate("GPU memory", ("memory_bandwidth",), 0.15),
    Rate("links within a node", ("intra_node_bandwidth",), 0.25),
    Rate("the network between nodes", ("inter_node_bandwidth",), 0.40),
    Rate("copies to and from the host", ("host_bandwidth",), 0.30),
    Rate("the host's launching of kernels", ("host_speed",), 0.35),
)


def slowed(gpu: Gpu, factors: Floats) -> Gpu:
    """Returns the GPU type with each rate divided by its factor."""
    pairs = zip(RATES, factors.tolist(), strict=True)
    return gpu.but(**{name: getattr(gpu, name) / factor for rate, factor in pairs for name in rate.fields})


def step_time_s(table: ConfigTable, factors: Floats) -> Floats:
    job = table.job.but(gpu=slowed(table.job.gpu, factors))
    return predict_table(ConfigTable(job, table.software, table.columns)).step_time_s
