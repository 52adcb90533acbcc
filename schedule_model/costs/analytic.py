"""Costs from a transformer's shape and a device's data sheet, for 16-bit training with Adam as Megatron does it.

Every kernel takes its arithmetic at the device's matrix rate plus its traffic at the memory rate. Traffic is counted
in bytes for each element: 2 for each tensor read or written, and 1 for a dropout mask.
"""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from schedule_model.checks import Fields, Floats, Integers
from schedule_model.costs.base import GIB, Costs, LayerCost, ring_share
from schedule_model.costs.devices import Device
from schedule_model.costs.transformer import Transformer, layer_names

if TYPE_CHECKING:
    from schedule_model.planning.layout import Layout

FORMAT, VERSION = "schedule-shape", 1
# For each parameter: a 16-bit weight and a 32-bit gradient, and then Adam's 32-bit weight and two moments.
_WEIGHT_AND_GRADIENT, _ADAM_STATE = 6, 12
# Unscaling, the norm, clipping, Adam itself, the copy to 16 bits and zeroing.
_OPTIMIZER_TRAFFIC = 8 + 4 + 8 + 28 + 6 + 4


@dataclass
class ShapeCosts(Costs):
    """Costs for when there is no hardware at hand."""

    shape: Transformer
    device: Device

    def __post_init__(self) -> None:
        shape = self.shape
        self.description = (
            f"{shape.parameters / 1e9:.3g}B parameters in {shape.layers} layers, {shape.sequence_length} tokens, "
            f"{shape.attention} attention, on {self.device.name}"
        )
        self.layer_names = layer_names(shape.layers)
        self.memory_bytes = self.device.memory_gib * GIB
        self.has_ends = True

    def options(self) -> dict[str, list[Any]]:
        node = self.device.devices_per_node
        return {
            "micro_batch_size": [1, 2, 4, 8, 16],
            "tensor_parallel": [2**power for power in range(11) if node % 2**power == 0],
            "recompute": ["none", "selective", "full"] if self.shape.attention == "unfused" else ["none", "full"],
        }

    def objection(self, layout: "Layout") -> str | None:
        tensor = layout.tensor_parallel
        for name in ("heads", "kv_heads", "ffn_size", *["sequence_length"] * layout.sequence_parallel):
            if (size := getattr(self.shape, name)) % tensor:
                return f"tensor_parallel is {tensor}, which does not divide the {name} of {size}"
        if layout.recompute == "selective" and self.shape.attention == "flash":
            return "recompute is 'selective', but flash attention keeps no scores to recompute"
        return None

    def layers(self, layout: "Layout") -> list[LayerCost]:
        kernels = _Kernels(self.shape, self.device, layout)
        return [kernels.embedding(), *[kernels.layer()] * self.shape.layers, kernels.head()]

    def transfer_ms(self, size: Floats, placement: Integers, layout: "Layout") -> Floats:
        # Megatron numbers its devices by tensor rank first, then by replica, then along the pipeline.
        device, stride = self.device, layout.tensor_parallel * layout.data_parallel
        lower, upper = np.minimum(placement[:-1], placement[1:]), np.maximum(placement[:-1], placement[1:])
        near = lower * stride // device.devices_per_node == ((upper + 1) * stride - 1) // device.devices_per_node
        rate = np.where(near, device.link_bandwidth, device.network_bandwidth) * device.link_efficiency
        return device.latency_ms + size / rate / 1e6

    def reduction_ms(self, size: Floats, layout: "Layout") -> Floats:
        return np.asarray(_all_reduce(self.device, size, layout.data_parallel, stride=layout.tensor_parallel))

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "shape": asdict(self.shape), "device": asdict(self.device)}

    @classmethod
    def from_fields(cls, stored: Fields) -> "ShapeCosts":
        stored.expect_format(FORMAT, VERSION)
        return cls(Transformer.from_fields(stored.object("shape")), Device.from_fields(stored.object("device")))


def _all_reduce(device: Device, size: Any, members: int, stride: int = 1) -> Any:
    rate = device.link_bandwidth
    if members * stride > device.devices_per_node:
        # The members on a node share the crossing, each through its own network card.
        rate = min(rate, device.network_bandwidth * max(1, device.devices_per_node // stride))
    return device.latency_ms * (members > 1) + ring_share(members) * size / (rate * device.link_efficiency) / 1e6


class _Kernels:
    """One microbatch on one tensor rank."""

    def __init__(self, shape: Transformer, device: Device, layout: "Layout") -> None:
        self.shape, self.device, self.layout = shape, device, layout
        self.tensor = layout.tensor_parallel
        self.tokens = layout.micro_batch_size * shape.sequence_length
        self.stream = self.tokens * shape.hidden_size
        # What lies between the sharded products is whole on every tensor rank, unless the sequence is sharded too.
        self.outside = self.stream / (self.tensor if layout.sequence_parallel else 1)
        self.exchange = float(_all_reduce(device, 2 * self.stream, self.tensor))

    def time(self, flops: float = 0.0, traffic: float = 0.0) -> float:
        device = self.device
        arithmetic = flops / (device.tflops * device.matmul_efficiency * 1e9)
        return arithmetic + traffic / (device.memory_bandwidth * device.memory_efficiency * 1e6)

    def product(self, rows: float, columns: float) -> float:
        """The time of tokens times a weight matrix, and equally of each of its two gradients."""
        return self.time(2 * self.tokens * rows * columns, 2 * (self.tokens * (rows + columns) + rows * columns))

    def attention(self) -> tuple[float, float, float]:
        """Return the forward and backward time of the scores and their use, and the bytes that they hold."""
        shape = self.shape
        scores = self.tokens * shape.sequence_length * shape.heads / self.tensor
        flops, vectors = 4 * scores * shape.head_size, 8 * self.tokens * shape.heads * shape.head_size / self.tensor
        if shape.attention == "flash":
            # It skips the masked half, reaches about two thirds of a plain product's rate, and redoes the scores.
            forward = self.time(flops / 2 * 1.5, vectors)
            return forward, 2.5 * forward, 0.0
        dropout = 5 * shape.dropout
        forward = self.time(flops, vectors + scores * (8 + dropout))
        backward = self.time(2 * flops, 2 * vectors + scores * (14 + dropout))
        return forward, backward, scores * (5 if shape.dropout else 2)

    def layer(self) -> LayerCost:
        shape, tensor, recompute = self.shape, self.tensor, self.layout.recompute
        (hidden, qkv), (queries, _), (_, expanded), (inner, _) = shape.matrices
        sharded = [
            (hidden, qkv / tensor),
            (queries / tensor, hidden),
            (hidden, expanded / tensor),
            (inner / tensor, hidden),
        ]
        products = sum(self.product(*matrix) for matrix in sharded)
        parameters = sum(rows * columns for rows, columns in sharded)
        attention, attention_backward, scores = self.attention()
        inside = self.tokens / tensor

        # Twice a norm and a residual sum with dropout, and once the feed-forward's activation.
        traffic = 2 * (10 + shape.dropout) * self.outside + 2 * (expanded + inner) * inside
        forward = products + attention + self.time(traffic=traffic) + 2 * self.exchange
        traffic = 2 * (16 + 5 * shape.dropout) * self.outside + 2 * (2 * expanded + inner) * inside
        inputs = products + attention_backward + self.time(traffic=traffic) + 2 * self.exchange

        held = (8 + 2 * shape.dropout) * self.outside + 2 * (qkv + queries + expanded + inner) * inside
        kept = 8 * self.outside + 2 * (qkv + queries + expanded + inner) * inside
        again, activation = {
            "none": (0.0, held + scores),
            "selective": (attention, held),
            "full": (forward, 2 * self.outside),
        }[recompute]
        return self._cost(forward, inputs, products, parameters, again, activation, kept, held + scores - activation)

    def embedding(self) -> LayerCost:
        parameters = self.shape.vocab_size * self.shape.hidden_size / self.tensor
        forward, weights = self.time(traffic=10 * self.stream), self.time(traffic=10 * self.stream + 2 * parameters)
        mask = self.outside * self.shape.dropout
        return self._cost(forward + self.exchange, 0.0, weights, parameters, 0.0, mask, 2 * self.outside, 0.0)

    def head(self) -> LayerCost:
        shape = self.shape
        words = shape.vocab_size / self.tensor
        product, logits = self.product(shape.hidden_size, words), self.tokens * words
        # The loss makes the logits 32-bit, and passes over them for their maximum, exponent, sum and quotient.
        forward = product + self.time(traffic=4 * self.outside + 38 * logits)
        inputs = product + self.time(traffic=10 * self.outside + 14 * logits) + self.exchange
        parameters = 0.0 if shape.tied_embeddings and self.layout.chunks == 1 else shape.hidden_size * words
        held, kept = 4 * self.outside + 4 * logits, 2 * self.outside + 2 * logits
        return self._cost(forward, inputs, product, parameters, 0.0, held, kept, 2 * logits)

    def _cost(
        self,
        forward: float,
        inputs: float,
        weights: float,
        parameters: float,
        again: float,
        activation: float,
        kept: float,
        workspace: float,
    ) -> LayerCost:
        shards = self.layout.data_parallel if self.layout.shard_optimizer else 1
        return LayerCost(
            forward_ms=forward,
            backward_ms=inputs + weights,
            backward_input_ms=inputs,
            backward_weight_ms=weights,
            recompute_ms=again,
            optimizer_ms=self.time(traffic=_OPTIMIZER_TRAFFIC * parameters / shards),
            activation_bytes=activation,
            kept_bytes=kept,
            workspace_bytes=workspace,
            # Each tensor rank sends its own slice.
            output_bytes=2 * self.stream / self.tensor,
            gradient_bytes=2 * parameters,
            resident_bytes=parameters * (_WEIGHT_AND_GRADIENT + _ADAM_STATE / shards),
        )
