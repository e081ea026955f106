"""The bytes that the forward and backward passes hold, on top of the model's state."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from autotune.models.block import MicroBatch
from autotune.models.blocks.dispatcher import buffer_factor
from autotune.models.blocks.experts import EARLY_SPREAD
from autotune.models.costs import Array, Peak, saved_bytes
from autotune.predictor.block_costs import BlockCosts, LayerBytes
from autotune.predictor.lora import as_trained
from autotune.predictor.pipeline import Parts, Passes, total
from autotune.units import MIB


class ActivationMemory:
    def __init__(self, p: Passes, costs: BlockCosts) -> None:
        self.p, self.costs, self.kinds = p, costs, costs.layer_bytes
        self.batch = MicroBatch(p.table, p.kernels)
        self.layers = p.layers_in_flight.sum(0)
        self.chunk_layers = self.layers / p.in_flight  # the mean per chunk
        self.recomputed, self.recompute_group = p.recomputed(self.chunk_layers)

    def moments(self) -> dict[str, list[Parts]]:
        """Returns what is allocated at each moment at which the forward or the backward pass may peak."""
        p, model, batch = self.p, self.p.model, self.batch
        checkpoints = (
            np.ceil(self.recomputed / np.maximum(self.recompute_group, 1) - 1e-9) * batch.hidden_bytes
        )
        plain = (self.chunk_layers - self.recomputed) * self._mean(lambda kind: kind.kept)
        plain = plain - p.offloaded * self._mean(lambda kind: kind.layer_offload)
        # Under fine-grained offload, one layer's tensors are always in transit. Overlapped expert exchanges
        # keep one more layer's tensors alive.
        in_transit = p.max_layers([kind.module_offload for kind in self.kinds])
        other_chunks = (p.in_flight - 1) * (checkpoints + plain) + self._inputs() + in_transit
        largest_layer = p.max_layers([kind.kept for kind in self.kinds])
        neighbour = np.where(p.overlaps_experts & (p.micro_batches > 1), largest_layer, 0)
        held = other_chunks + checkpoints + plain
        if model.mtp_num_layers:
            held = held + p.depths * saved_bytes(model.next_token_input.saved_tensors(batch))
        with_head = held + np.where(
            p.last, saved_bytes(as_trained(model.head, p.job).saved_tensors(batch)), 0
        )
        waiting = self._deferred_bytes()
        earlier_logits = model.mtp_num_layers * model.head.waiting_logit_bytes(batch)

        def moment(activations: Array, peak: Peak, on: Array = True) -> Parts:
            """`on` says which stages have the block."""
            logits, temporaries = np.where(on, peak.logits, 0), np.where(on, peak.temporaries, 0)
            return {
                "activations": activations,
                "logits and loss": logits + waiting,
                "temporaries": temporaries,
            }

        def in_head(peak: Peak) -> Parts:
            return moment(with_head, Peak(peak.temporaries, peak.logits + earlier_logits), p.last)

        forward = [in_head(peak) for peak in model.head.forward_peaks(batch)]
        backward = [in_head(peak) for peak in model.head.backward_peaks(batch)]
        for number, (kind, layers) in enumerate(zip(self.kinds, p.kind_layers, strict=True)):
            here = layers > 0
            upto = held + neighbour - np.minimum(self._kept_after(number), plain)
            # The layer that is running holds all its tensors, whether or not it will keep them.
            running = kind.forward_peak + kind.whole - np.where(plain > 0, kind.kept, 0)
            rebuilt = self.recompute_group * np.where(here, kind.whole, 0)
            if model.mixes_layers:  # The group's other layers are of all kinds.
                others = np.maximum(self.recompute_group - 1, 0)
                rebuilt = rebuilt + np.where(here, others * (self._mean(lambda k: k.whole) - kind.whole), 0)
            rebuilt = rebuilt + (batch.hidden_bytes if model.head.composite_norm(batch) else 0)
            forward.insert(0, moment(upto, Peak(running), here))
            backward.append(moment(upto, Peak(kind.backward_peak), here & (plain > 0)))
            backward.append(moment(other_chunks + checkpoints + rebuilt, Peak(kind.rebuilt_peak), here))
        backward += [moment(other_chunks, peak, p.first) for peak in model.embedding.backward_peaks(batch)]
        return {"forward": forward, "backward": backward}

    def imbalance_margin(self) -> Array:
        """Returns the memory that uneven routing adds on the busiest rank.

        Each layer favours different experts, so the excess partly evens out over the layers' saved tensors.
        It does not even out in the running layer and its gradients.
        """
        p, experts = self.p, self.p.model.moe
        if experts is None:
            return 0
        plain_share = 1 - self.recomputed / np.maximum(self.chunk_layers, 1e-9)
        layers = p.sum_layers([experts in layer for layer in p.kinds])
        kept = (
            plain_share
            * self.layers
            * self._mean(lambda kind: kind.routed_kept)
            / np.sqrt(np.maximum(layers, 1))
        )
        running = 2 * p.max_layers([kind.routed for kind in self.kinds])
        margin = (experts.imbalance(p.sharding, EARLY_SPREAD) - 1) * (kept + running)
        return np.where((layers > 0) & (buffer_factor(self.batch) == 0), margin, 0)

    def pinned_bytes(self) -> Array:
        """Returns the pinned host memory of the stage that offloads the most."""
        by_layer = self.p.offloaded * self._mean(lambda kind: kind.layer_pinned)
        by_module = (self.layers - self.p.in_flight * self.recomputed) * self._mean(
            lambda kind: kind.module_pinned
        )
        return (by_layer + by_module).max(axis=0)

    def workspaces(self) -> Array:
        """Returns the bytes of the buffers that libraries allocate once and never free."""
        p, kernels, batch = self.p, self.p.kernels, self.batch
        sizes = [self.costs.workspace_bytes]
        # Megatron's own linear layers, the output layer among them, gather their input into one buffer.
        has_own_linears = (p.last | (not kernels.transformer_engine)) & (not batch.frozen)
        sizes.append(np.where(batch.sequence_parallel & has_own_linears, batch.gathered_bytes, 0))
        from_hopper = p.job.gpu.compute_capability >= 9
        if not kernels.on_cpu:
            # PyTorch keeps a cuBLAS workspace for the forward thread and one for the backward thread.
            sizes.append(2 * (32 if from_hopper or kernels.deterministic else 8.125) * MIB)
        if kernels.transformer_engine and not kernels.on_cpu:
            # Transformer Engine has one too, plus three for overlap and four for grouped products.
            streams = (
                1 + np.where(p.table["tp_comm_overlap"], 3, 0) + np.where(p.table["moe_grouped_gemm"], 4, 0)
            )
            sizes.append((32 if from_hopper else 4) * MIB * streams)
        # It also keeps a dummy gradient for each shape of weight that is trained.
        if kernels.accumulation_fusion and kernels.transformer_engine and not batch.frozen:
            shapes = sum(m.outputs * m.inputs for own, _ in p.layer_parameters for m in own if m.quantized)
            sizes.append(2 * (shapes + np.where(p.last, p.output_layer.size, 0)))
        return sum(sizes)

    def _kept_after(self, kind: int) -> Array:
        """Returns what a chunk keeps in the kinds of layer that all come after the last layer of this kind.

        Those hold nothing of a micro batch while this kind runs, as when dense layers precede experts.
        """
        p, order = self.p, self.p.model.kind_of_layer + self.p.model.kind_of_mtp_layer
        later = [other for other in range(len(self.kinds)) if kind not in order[order.index(other) :]]
        return sum(p.kind_layers[other] / p.vpp * self.kinds[other].kept for other in later)

    def _mean(self, of: Callable[[LayerBytes], Array]) -> Array:
        """Returns the mean of a figure over the layers whose activations a stage holds."""
        if len(self.kinds) == 1:  # This is faster, and most models have one kind of layer.
            return of(*self.kinds) + np.zeros_like(self.layers)
        amounts = (
            layers * of(kind) for kind, layers in zip(self.kinds, self.p.layers_in_flight, strict=True)
        )
        return sum(amounts) / np.maximum(self.layers, 1)

    def _inputs(self) -> Array:
        """Returns the bytes of a stage's masks, embedding outputs and received inputs."""
        p, batch, embedding = self.p, self.batch, self.p.model.embedding
        # Under context parallelism the whole mask comes to the GPU, where the rank's rows are cut from it.
        rows = batch.tokens * np.where(batch.cp > 1, 1 + batch.cp, 1)
        mask = np.where(p.table["create_attention_mask_in_dataloader"], rows * batch.seq_length, 0)
        # Interleaved, up to two rounds of micro batches have passed the embedding.
        past_embedding = np.where(p.first, np.minimum(p.in_flight, np.minimum(2 * p.pp, p.micro_batches)), 0)
        received = np.select([p.vpp > 1, p.pp > 1], [3, 1], 0)
        # A composite norm saves a copy of its input, while the schedule still holds the original.
        if embedding.composite_norm(batch):
            received = received + np.where(p.first | (self.recomputed > 0), 0, p.in_flight)
        return (
            mask
            + past_embedding * saved_bytes(embedding.saved_tensors(batch))
            + received * batch.hidden_bytes
        )

    def _deferred_bytes(self) -> Array:
        """Returns the bytes that the output layer holds until it computes its deferred weight gradients."""
        p, limit = self.p, self.p.table["wgrad_deferral_limit"]
        waiting = np.minimum(np.where(limit > 0, limit, p.micro_batches), p.micro_batches - 1)
        each = 2 * p.model.head.logits(self.batch) + self.batch.gathered_bytes
        return np.where(p.table["defer_embedding_wgrad_compute"] & p.last, waiting * each, 0)


def fullest(moments: list[Parts]) -> Parts:
    def fuller(a: Parts, b: Parts) -> Parts:
        keep = total(a) >= total(b)
        return {label: np.where(keep, a[label], b[label]) for label in a}

    return reduce(fuller, moments)
