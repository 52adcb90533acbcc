"""Costs from a transformer's shape and a device's data sheet, for training with Adam as Megatron does it."""

import logging
import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from schedule_model.checks import Fields, Floats, Integers
from schedule_model.costs import traffic
from schedule_model.costs.base import GIB, Costs, LayerCost
from schedule_model.costs.devices import Device
from schedule_model.costs.kernels import Kernels, Setting, Work, kernel_ms
from schedule_model.costs.transformer import Kind, Transformer, layer_names

if TYPE_CHECKING:
    from schedule_model.planning.layout import Layout

FORMAT, VERSION = "schedule-shape", 2
# For each parameter: Adam's 32-bit weight and two moments.
_ADAM_STATE = 12
# Unscaling, the norm, clipping, Adam itself, the copy to 16 bits and zeroing.
_OPTIMIZER_TRAFFIC = 8 + 4 + 8 + 28 + 6 + 4
# A search leaves a context rank at least so many tokens, which is half the fewest of any run that was fitted.
_FEWEST_TOKENS = 2048


@dataclass
class ShapeCosts(Costs):
    """Costs for when there is no hardware at hand."""

    shape: Transformer
    device: Device

    def __post_init__(self) -> None:
        shape = self.shape
        self.description = f"{_described(shape)}, on {self.device.name}"
        self.layer_names = layer_names(shape.layers)
        self.memory_bytes = self.device.memory_gib * GIB
        # PyTorch reserved up to 9% more than it allocated in the published runs, and the driver and NCCL come on top.
        self.usable_share = 0.9
        self.has_ends = True
        self._works: dict[Setting, tuple[Work, dict[Kind, Work], Work]] = {}
        if caveat := self.device.caveat:
            logging.getLogger(__name__).warning(f"warning: {caveat}")

    def options(self) -> dict[str, list[Any]]:
        shape, node = self.shape, self.device.devices_per_node
        longest = shape.sequence_length // _FEWEST_TOKENS if shape.attention == "flash" else 1
        return {
            "micro_batch_size": [1, 2, 4, 8, 16],
            "tensor_parallel": [2**power for power in range(11) if node % 2**power == 0],
            "context_parallel": [2**power for power in range(max(longest, 1).bit_length())],
            "expert_parallel": [size for size in range(1, min(self._experts, 4096) + 1) if self._experts % size == 0],
            "recompute": ["none", "selective", "full"] if self._can_select else ["none", "full"],
        }

    @property
    def _experts(self) -> int:
        return self.shape.experts if len(self.shape.dense_layers) < self.shape.layers and self.shape.experts else 1

    @property
    def _can_select(self) -> bool:
        return self.shape.attention == "unfused" or self._experts > 1 or self.shape.kv_rank > 0

    def objection(self, layout: "Layout") -> str | None:
        shape, tensor, context = self.shape, layout.tensor_parallel, layout.context_parallel
        divided = {
            "heads": shape.heads,
            "kv_heads": shape.kv_heads if tensor % shape.kv_heads else 0,
            "ffn_size": shape.ffn_size if self._experts == 1 or shape.dense_layers else 0,
            "shared_expert_size": shape.shared_expert_size,
            "sequence_length": shape.sequence_length * layout.sequence_parallel,
        }
        for name, size in divided.items():
            if size % tensor:
                return f"tensor_parallel is {tensor}, which does not divide the {name} of {size}"
        pieces = context * math.lcm(2, tensor if layout.sequence_parallel else 1)
        if context > 1 and shape.sequence_length % pieces:
            return f"context_parallel is {context}, which needs a sequence_length that {pieces} divides"
        if context > 1 and shape.attention == "unfused":
            return "context_parallel needs flash attention"
        if self._experts % (group := layout.expert_parallel):
            fault = f"which does not divide the {shape.experts}" if self._experts > 1 else "but the model has no"
            return f"expert_parallel is {group}, {fault} experts"
        if layout.precision == "fp8" and not self.device.fp8_tflops:
            return f"precision is 'fp8', but {self.device.name} has no 8-bit products (no fp8_tflops)"
        if layout.recompute == "selective" and not self._can_select:
            return "recompute is 'selective', but flash attention keeps no scores to recompute"
        return None

    def layers(self, layout: "Layout") -> list[LayerCost]:
        shape, setting = self.shape, Setting.of(layout)
        if setting not in self._works:
            kernels = Kernels(shape, self.device, setting)
            body = {kind: kernels.layer(kind) for kind in set(shape.kinds)}
            self._works[setting] = kernels.embedding(), body, kernels.head()
        embedding, body, head = self._works[setting]
        # The last rank of a pipeline needs its own copy of an embedding that it uses.
        embeds = shape.tied_embeddings or shape.multi_token_layers > 0
        copies = (not shape.tied_embeddings) + (embeds and layout.ranks > 1)
        head += Work(parameters=copies * embedding.parameters)
        placed = {kind: self._placed(work, layout) for kind, work in body.items()}
        return [self._placed(embedding, layout), *map(placed.__getitem__, shape.kinds), self._placed(head, layout)]

    def _placed(self, work: Work, layout: "Layout") -> LayerCost:
        """Add what the replicas hold and send of a layer's weights."""
        device, tensor, group = self.device, layout.tensor_parallel, layout.expert_parallel
        replicas, expert_replicas = layout.replicas, layout.replicas * tensor // group
        parameters, share = work.parameters + work.routed, work.parameters / replicas + work.routed / expert_replicas
        # The time to gather or to scatter one byte of each parameter.
        each = traffic.gather_ms(device, work.parameters, replicas, tensor)
        each += traffic.gather_ms(device, work.routed, expert_replicas, group)
        gradient = 2 if layout.gradients == "bf16" else 4
        scattered = layout.shard_weights or layout.gradients == "sharded"
        updated = share if scattered or layout.shard_optimizer else parameters
        resident = 2 * (share if layout.shard_weights else parameters) + gradient * (share if scattered else parameters)

        # What is sent beside each forward and backward, and once a step; and what is whole only for a while.
        before, after, workspace, accumulating = 0.0, 0.0, work.workspace, 0.0
        if layout.shard_weights:
            before, after, once = 2 * each, (2 + gradient) * each, 0.0
            workspace += (4 + gradient) * parameters * (each > 0)
        elif scattered:
            # A chunk adds up the gradients of a round of microbatches before it scatters them.
            after, once = gradient * each / min(layout.ranks, layout.microbatches), 2 * each
            if layout.ranks == 1:
                workspace += gradient * parameters
            else:
                accumulating = gradient * parameters
        else:
            once = (gradient + 2 if layout.shard_optimizer else 4 if self.reduces_in_16_bits(layout) else 8) * each
            resident += 2 * parameters * (layout.precision == "fp8" and not layout.shard_optimizer)  # 8-bit copies
        if layout.overlap:
            before = traffic.exposed_ms(device, before, work.forward)
            after = traffic.exposed_ms(device, after, work.again + work.inputs + work.weights)
        tokens = layout.micro_batch_size * self.shape.sequence_length / layout.context_parallel
        arithmetic = (work.forward + work.inputs + work.weights) / 2 - work.all_to_all
        return LayerCost(
            forward_ms=work.forward + before,
            backward_ms=work.inputs + work.weights + after,
            backward_input_ms=work.inputs + before,
            backward_weight_ms=work.weights + max(after - before, 0.0),
            recompute_ms=work.again,
            optimizer_ms=kernel_ms(device, moved=_OPTIMIZER_TRAFFIC * updated),
            activation_bytes=work.held - work.spared,
            kept_bytes=work.kept,
            workspace_bytes=workspace,
            # Each tensor rank sends its own slice.
            output_bytes=2 * tokens * self.shape.hidden_size / tensor,
            resident_bytes=resident + _ADAM_STATE * updated,
            reduce_ms=once,
            hidden_ms=work.all_to_all - traffic.exposed_ms(device, work.all_to_all, arithmetic),
            spared_bytes=work.spared,
            accumulating_bytes=accumulating,
        )

    def reduces_in_16_bits(self, layout: "Layout") -> bool:
        """Unfused attention with a whole optimizer stands for the Megatron of 2021, which sent 16-bit gradients."""
        whole = not (layout.shard_optimizer or layout.shard_weights or layout.gradients == "sharded")
        return layout.gradients == "bf16" or (whole and self.shape.attention == "unfused" and layout.replicas > 1)

    def transfer_ms(self, size: Floats, placement: Integers, layout: "Layout") -> Floats:
        device, stride = self.device, layout.devices // layout.ranks
        lower, upper = np.minimum(placement[:-1], placement[1:]), np.maximum(placement[:-1], placement[1:])
        near = lower * stride // device.devices_per_node == ((upper + 1) * stride - 1) // device.devices_per_node
        rate = np.where(near, device.link_bandwidth, device.network_bandwidth) * device.link_efficiency
        return device.latency_ms + size / rate / 1e6

    def reduction_ms(self, sending: Any, beside: Any, layout: "Layout") -> Any:
        left = traffic.exposed_ms(self.device, sending, beside) if layout.overlap else sending
        return self.device.latency_ms * (layout.replicas > 1) + left

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "shape": asdict(self.shape), "device": asdict(self.device)}

    @classmethod
    def from_fields(cls, stored: Fields) -> "ShapeCosts":
        stored.expect_format(FORMAT, VERSION)
        device = stored.object("device")
        if stored["version"] == 1:
            # What version 1 assumed of every device, so that its plans keep their predictions.
            assumed = {"launch_ms": 0, "attention_efficiency": device.amount("matmul_efficiency") / 1.5}
            device = device.holding(assumed | dict(device.values))
        return cls(Transformer.from_fields(stored.object("shape")), Device.from_fields(device))


def _described(shape: Transformer) -> str:
    billions = float(f"{shape.parameters / 1e9:.3g}")
    parts = [f"{billions:g}B parameters in {shape.layers} layers"]
    if shape.experts:
        parts.append(f"{shape.experts_per_token} of {shape.experts} experts a token")
    if shape.multi_token_layers:
        parts.append(f"{shape.multi_token_layers} multi-token layer{'s' * (shape.multi_token_layers > 1)} besides")
    parts += [f"{shape.sequence_length} tokens", f"{shape.attention}{' latent' * (shape.kv_rank > 0)} attention"]
    if windowed := sum(kind.windowed for kind in shape.kinds):
        parts.append(f"a window of {shape.window} in {windowed} layers")
    return f"{shape.name}: " * bool(shape.name) + ", ".join(parts)
