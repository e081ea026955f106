"""The time that one GPU takes for a kernel or a collective. Each GPU type's own figures are in gpus.yaml."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from autotune.job.job import Job
from autotune.models.block import Kernels, MicroBatch
from autotune.models.costs import (
    ATTENTION,
    Array,
    Dispatch,
    FusedAttention,
    Launches,
    Matmul,
    Operation,
    RandomDraws,
    Stream,
    Transfer,
)
from autotune.predictor.pipeline import Parts


@dataclass(frozen=True)
class Constants:
    """These are the same on every GPU. `benchmarks/calibrate.py` fits and cross-validates them."""

    memory_efficiency: float = 0.835  # the fraction of the memory bandwidth that a streaming kernel reaches
    # The same fraction in kernels that are not tuned to their shapes: unfused attention and local layers.
    untuned_efficiency: float = 0.625
    nvlink_efficiency: float = 0.645  # the fraction of the link's bandwidth that a large collective reaches
    send_efficiency: float = 0.45  # the same for a send, to which NCCL gives fewer channels
    network_efficiency: float = 0.825
    # The same fraction for a layer's own collective between nodes, which is short and waits for its slowest
    # rank.
    spanning_efficiency: float = 0.52
    # The time that a stage loses when it waits for its neighbour and its queue of kernels runs empty.
    handoff_s: float = 1.75e-3
    overlap_cost: float = 0.26  # the fraction of a hidden transfer's time that the kernels beside it lose
    operator_s: float = 38e-6  # host time to issue one operator, from Python to the launch
    engine_operator_s: float = 78e-6  # the same under Transformer Engine, whose modules do more in Python
    epilogue_cost: float = 0.5  # the fraction of a product's output writes that its arithmetic does not hide
    grouped_efficiency: float = 0.755  # the speed of the experts' products, relative to equal-sized ones
    # The fractions of NVLink's bandwidth that NCCL's all-to-all and DeepEP reach on their few
    # multiprocessors.
    all_to_all_efficiency: float = 0.59
    dispatch_efficiency: float = 0.58
    exchange_cost: float = 0.5  # `overlap_cost`, for the exchanges of expert parallelism
    # The most of a GPU's links that a ring, and an exchange of tokens, keep busy in a node without a switch.
    direct_ring_efficiency: float = 0.5
    direct_exchange_efficiency: float = 0.275
    # flash-attn 2 uses Ampere's instructions on every GPU, which limits each multiprocessor to this.
    flash_2_flops: float = 2.24e12


CONSTANTS = Constants()
KERNEL_S = 3e-6  # the shortest time for which a kernel occupies the GPU
COLLECTIVE_S = 10e-6
NVLINK_HOP_S = 1e-6
NETWORK_HOP_S = 5e-6
GLOO_HOP_S = 300e-6
HOST_LINK_EFFICIENCY = 0.8
TILE = 128 * 256  # output elements that a multiprocessor computes at once
QUERY_BLOCK = 128  # queries that a multiprocessor takes at once in fused attention
QUERY_BLOCK_OVERHEAD = 160  # the fixed cost of such a block, as a number of keys
DRAWS_PER_S = 1.2e10  # the random numbers that a multiprocessor draws for dropout, one for each score


def slower(a: Array, b: Array) -> Array:
    """Returns the time of two things that run at once. Near a tie, each sometimes waits for the other."""
    a, b = np.square(np.square(np.square(a))), np.square(np.square(np.square(b)))
    return np.sqrt(np.sqrt(np.sqrt(a + b)))


def exposed(transfer: Array, cover: Array, on_cpu: bool, overlap_cost: float) -> Array:
    """Returns the time that a transfer adds when it runs beside `cover` seconds of kernels."""
    cost = 0.9 if on_cpu else overlap_cost  # a CPU rank moves the bytes with the core that computes
    return transfer - (1 - cost) * np.minimum(transfer, cover)


class KernelTimer:
    def __init__(self, job: Job, kernels: Kernels, constants: Constants) -> None:
        self.gpu, self.constants = job.gpu, constants
        self.on_cpu = kernels.on_cpu
        self.operator_s = constants.engine_operator_s if kernels.transformer_engine else constants.operator_s
        self.flops = job.gpu.bf16_tflops * 1e12
        self.quantization = kernels.quantization
        self.domain = job.gpu.nvlink_domain or job.gpus_per_node
        self.gpus_per_node = job.gpus_per_node

    def issue(self, operators: Array) -> Array:
        return operators * self.operator_s / self.gpu.host_speed

    def stream(self, size: Array, kernels: Array = 1, untuned: bool = False) -> Array:
        """Returns the seconds of memory-bound kernels that read and write `size` bytes in all."""
        efficiency = self.constants.untuned_efficiency if untuned else self.constants.memory_efficiency
        return size / (self.gpu.memory_bandwidth * 1e9 * efficiency) + kernels * KERNEL_S

    def occupancy(self, tiles: Array) -> Array:
        """Returns the fraction of multiprocessors in use. On average, the last wave is half empty."""
        return 1 if self.on_cpu else tiles / (tiles + self.gpu.multiprocessors / 2)

    def product(self, product: Matmul) -> Array:
        m, n, k, batch, constants = product.m, product.n, product.k, product.batch, self.constants
        flops, operand_bytes = self.flops * self.gpu.matmul_efficiency, 2.0
        if product.quantized and self.quantization:
            flops = self.gpu.tflops(self.quantization.bits) * 1e12 * self.gpu.quantized_efficiency
            operand_bytes = self.quantization.element_bytes
        rate = flops * self.occupancy(batch / product.kernels * m * n / TILE)
        if product.ragged:
            rate = rate * np.where(batch > 1, constants.grouped_efficiency, 1)
        traffic = self.stream(batch * (operand_bytes * (m * k + k * n) + product.result_bytes * m * n), 0)
        epilogue = constants.epilogue_cost * self.stream(2 * batch * m * n, 0)
        return np.maximum(2 * batch * m * n * k / rate + epilogue, traffic) + KERNEL_S * product.kernels

    def attention(self, kernel: FusedAttention) -> Array:
        rate = self.flops * self.gpu.attention_efficiency
        if kernel.flash:
            rate = np.minimum(rate, self.constants.flash_2_flops * self.gpu.multiprocessors)
        narrow_heads = min(1, (kernel.head_size / 128) ** 0.25)  # The softmax's share grows as heads narrow.
        rate = rate * narrow_heads * self.occupancy(kernel.queries / QUERY_BLOCK)
        return 4 * kernel.queries * (kernel.keys + QUERY_BLOCK_OVERHEAD) * kernel.head_size / rate + KERNEL_S

    def gather(
        self, size: Array, ranks: Array, stride: Array, calls: Array = 1, in_layer: bool = False
    ) -> Array:
        """Returns the seconds of an all-gather or a reduce-scatter of `size` bytes in all.

        The group is every `stride`th rank. Its ring leaves a node through the network cards of all its
        members there.
        """
        spans, constants = ranks * stride > self.domain, self.constants
        members = np.clip(self.domain / stride, 1, ranks)
        efficiency = constants.spanning_efficiency if in_layer else constants.network_efficiency
        network = members * self.gpu.inter_node_bandwidth * 1e9 * efficiency
        nvlink = self._nvlink(members - 1, constants.nvlink_efficiency, constants.direct_ring_efficiency)
        rate = np.where(spans, np.minimum(nvlink, network), nvlink)
        hops = (ranks - 1) * NVLINK_HOP_S + np.where(spans, ranks / members * NETWORK_HOP_S, 0)
        latency = (ranks - 1) * GLOO_HOP_S if self.on_cpu else COLLECTIVE_S + hops
        return np.where(ranks > 1, size * (1 - 1 / ranks) / rate + calls * latency, 0)

    def send(self, size: Array, ranks: Array, stride: Array) -> Array:
        """Returns the seconds in which each rank of a group sends `size` bytes to the next."""
        nvlink = self._nvlink(1, self.constants.send_efficiency, self.constants.direct_ring_efficiency)
        rate = np.where(ranks * stride > self.domain, self._network, nvlink)
        return np.where(ranks > 1, size / rate + (GLOO_HOP_S if self.on_cpu else COLLECTIVE_S), 0)

    def all_to_all(self, size: Array, ranks: Array, stride: Array) -> Array:
        """Returns the seconds of an all-to-all of `size` bytes per rank, each using its own network card."""
        members = np.clip(self.domain / stride, 1, ranks)
        nearby, far = size * (members - 1) / ranks, size * (1 - members / ranks)
        nvlink = self._exchange_rate(members, self.constants.all_to_all_efficiency)
        latency = (ranks - 1) * GLOO_HOP_S if self.on_cpu else COLLECTIVE_S + ranks * NVLINK_HOP_S
        return np.where(ranks > 1, np.maximum(nearby / nvlink, far / self._network) + latency, 0)

    def dispatch(self, exchange: Dispatch, ep: Array, expert_tp: Array) -> Array:
        """A token crosses the network once for each node that it visits, and NVLink once for each rank."""
        ranks = ep * expert_tp
        nodes = np.maximum(
            ranks / np.where(exchange.across_nodes_by_nvlink, self.domain, self.gpus_per_node), 1
        )

        def visited(places: Array) -> Array:
            within_reach = np.maximum(places * exchange.reach, 1)
            return within_reach * (1 - (1 - 1 / within_reach) ** exchange.topk)

        nvlink = self._exchange_rate(ranks, self.constants.dispatch_efficiency)
        nearby = expert_tp * visited(ep) * (1 - 1 / ranks) / nvlink
        far = visited(nodes) * (1 - 1 / nodes) / self._network
        return exchange.size * np.maximum(nearby, far) + 2 * COLLECTIVE_S

    def host_copy(self, size: Array) -> Array:
        """Returns the seconds of a one-way copy to or from the host, while the node's other GPUs copy too."""
        sharing = min(self.gpu.gpus_per_host_link, self.gpus_per_node)
        return size * sharing / (self.gpu.host_bandwidth * 1e9 * HOST_LINK_EFFICIENCY)

    def exposed(self, transfer: Array, cover: Array) -> Array:
        return exposed(transfer, cover, self.on_cpu, self.constants.overlap_cost)

    def _nvlink(self, peers: Array, efficiency: float, direct_efficiency: float) -> Array:
        """Returns the bytes a second to some GPUs of the node. Without a switch, each has its own links."""
        if direct := self.gpu.direct_peers:
            efficiency = np.minimum(efficiency * np.clip(peers, 1, direct) / direct, direct_efficiency)
        return self.gpu.intra_node_bandwidth * 1e9 * efficiency

    def _exchange_rate(self, ranks: Array, efficiency: float) -> Array:
        return self._nvlink(ranks - 1, efficiency, self.constants.direct_exchange_efficiency)

    @property
    def _network(self) -> float:
        return self.gpu.inter_node_bandwidth * 1e9 * self.constants.network_efficiency


class OperationTimer:
    """Prices the operations that blocks list, each once."""

    def __init__(self, timer: KernelTimer, batch: MicroBatch) -> None:
        self.timer, self._local_layers = timer, not batch.kernels.transformer_engine
        _, self._ep, self._expert_tp = batch.sharding
        self._groups = {  # each group's size, and the stride between its ranks
            "tensor": (batch.tp, 1),
            "context": (batch.cp, batch.tp),
            "expert": (self._ep, self._expert_tp),
            "expert_tensor": (self._expert_tp, 1),
            "dispatch": (self._ep * self._expert_tp, 1),
        }
        self._priced: dict[int, tuple[Operation, Array]] = {}  # holding the operation keeps its id in use

    def parts(self, operations: Iterable[Operation]) -> Parts:
        parts: Parts = {}
        for operation in operations:
            parts[operation.part] = parts.get(operation.part, 0) + self.seconds(operation)
        return parts

    def seconds(self, operation: Operation) -> Array:
        if id(operation) not in self._priced:
            self._priced[id(operation)] = operation, operation.repeats * self._once(operation)
        return self._priced[id(operation)][1]

    def _once(self, operation: Operation) -> Array:
        timer = self.timer
        match operation:
            case Matmul():
                return timer.product(operation)
            case Stream():
                untuned = self._local_layers or operation.part == ATTENTION
                return timer.stream(operation.size, operation.kernels, untuned)
            case FusedAttention():
                return timer.attention(operation)
            case RandomDraws():
                return operation.count / (DRAWS_PER_S * timer.gpu.multiprocessors)
            case Launches():
                return timer.issue(operation.count)
            case Dispatch():
                return timer.dispatch(operation, self._ep, self._expert_tp)
            case Transfer():
                return self._transfer(operation)
        raise AssertionError(f"nothing prices {operation}")

    def _transfer(self, transfer: Transfer) -> Array:
        ranks, stride = self._groups[transfer.group]
        ranks = ranks if transfer.ranks is None else transfer.ranks
        if transfer.kind == "gather":
            seconds = self.timer.gather(transfer.size, ranks, stride, transfer.calls, in_layer=True)
        elif transfer.kind == "all_to_all":
            seconds = self.timer.all_to_all(transfer.size, ranks, stride)
        else:
            seconds = self.timer.send(transfer.size, ranks, stride)
        return self.timer.exposed(seconds, transfer.overlap * sum(map(self.seconds, transfer.beside)))
