"""Measured costs, and their file."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from schedule_model.atomic import PathLike, write_text
from schedule_model.checks import MOST_LAYERS, MOST_SAMPLES_IN_A_BATCH, Fields, Floats, Integers, amount
from schedule_model.costs.base import Costs, LayerCost, ring_share
from schedule_model.errors import UserError, listed

if TYPE_CHECKING:
    from schedule_model.planning.layout import Layout

FORMAT, VERSION = "schedule-profile", 2
_STORED = (
    *("forward_ms", "backward_ms", "backward_input_ms", "backward_weight_ms", "optimizer_ms"),
    *("activation_bytes", "kept_bytes", "output_bytes", "gradient_bytes", "resident_bytes"),
)
# Version 2 added these. A profile in which all are 1 is written as version 1, which every release reads.
_LATER_SIZES = ("context_parallel", "ulysses_parallel", "expert_parallel")


@dataclass(frozen=True)
class Link:
    """The connection between two ranks. Rates are in GB/s."""

    latency_ms: float
    bandwidth: float
    reduce_bandwidth: float


@dataclass
class Profile(Costs):
    """Each layer's costs at some micro-batch sizes, from `profile`, `Profile.load` or `read_mindspeed`.

    Attributes:
        model: What was profiled, so that `lightning schedule verify` can build it again.
        run: The `device`, `threads` and `precision` that it was profiled with.
        link: None if there was no second device to measure it with.
        splits: Whether the input and weight backwards are known apart.
        ulysses_parallel: The factor of `context_parallel` that exchanges heads by all-to-all. The rest is a ring.
    """

    description: str
    layer_names: list[str]
    by_size: dict[int, list[LayerCost]]
    link: Link | None
    gap_ms: float = 0.0
    memory_bytes: float | None = None
    model: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    tensor_parallel: int = 1
    splits: bool = True
    knows_memory: bool = True
    has_ends: bool = False
    buffers_transfers: bool = True
    context_parallel: int = 1
    ulysses_parallel: int = 1
    expert_parallel: int = 1

    def with_link(self, bandwidth: float | None = None, latency_ms: float | None = None) -> "Profile":
        """Return the profile with another link, in GB/s, such as that between your nodes."""
        link = self.link
        if bandwidth is not None:
            rate = amount("bandwidth", bandwidth, least=1e-6)
            link = Link(link.latency_ms if link else 0.0, rate, rate)
        if latency_ms is not None:
            if link is None:
                raise UserError("The profile has no link, so latency needs bandwidth as well.")
            link = replace(link, latency_ms=amount("latency", latency_ms))
        return replace(self, link=link)

    def options(self) -> dict[str, list[Any]]:
        return {
            "micro_batch_size": sorted(self.by_size),
            "tensor_parallel": [self.tensor_parallel],
            "context_parallel": [self.context_parallel],
            "expert_parallel": [self.expert_parallel],
            "recompute": ["none", "full"] if self.knows_memory else ["none"],
        }

    def objection(self, layout: "Layout") -> str | None:
        if layout.micro_batch_size not in self.by_size:
            return f"micro_batch_size is {layout.micro_batch_size}, but the profile has {listed(sorted(self.by_size))}"
        for name in ("tensor_parallel", "context_parallel", "expert_parallel"):
            if getattr(layout, name) != getattr(self, name):
                return f"{name} is {getattr(layout, name)}, but the profile was taken at {getattr(self, name)}"
        if layout.replicas % layout.expert_parallel:
            return f"the profile's {layout.expert_parallel} expert ranks do not divide the data and context ranks"
        if layout.recompute == "selective" or layout.sequence_parallel or layout.shard_optimizer:
            return "selective recomputation, sequence_parallel and shard_optimizer need a shape, not a profile"
        if needing := layout.refinements():
            return f"{needing[0]} needs a shape, not a profile"
        if self.link is None and layout.ranks * layout.data_parallel > 1:
            return "the profile was taken on one device and has no link; give bandwidth"
        return self.split_objection(layout) if layout.splits_backward else None

    def split_objection(self, layout: "Layout") -> str | None:
        if not self.splits:
            return "the profile does not split the backward; give input_share"
        if layout.recompute == "full":
            return "PyTorch's split backward would recompute a layer once for each of its weights"
        return None

    def layers(self, layout: "Layout") -> list[LayerCost]:
        layers = self.by_size[layout.micro_batch_size]
        if self.link is not None and layout.replicas > 1:
            each = ring_share(layout.replicas) / self.link.reduce_bandwidth / 1e6
            layers = [replace(layer, reduce_ms=each * layer.gradient_bytes) for layer in layers]
        if layout.recompute == "none":
            return layers
        inputs = [0.0, *(layer.output_bytes for layer in layers[:-1])]
        return [
            replace(layer, recompute_ms=layer.forward_ms, activation_bytes=size, workspace_bytes=layer.activation_bytes)
            for layer, size in zip(layers, inputs, strict=True)
        ]

    def transfer_ms(self, size: Floats, placement: Integers, layout: "Layout") -> Floats:
        return np.zeros_like(size) if self.link is None else self.link.latency_ms + size / self.link.bandwidth / 1e6

    def reduction_ms(self, sending: Any, beside: Any, layout: "Layout") -> Any:
        return sending + (self.link.latency_ms if self.link is not None and layout.replicas > 1 else 0.0)

    def to_dict(self) -> dict[str, Any]:
        plain = {
            part.name: getattr(self, part.name) for part in fields(self) if part.name not in ("by_size", "layer_names")
        }
        if not (later := any(plain[name] > 1 for name in _LATER_SIZES)):
            plain = {name: value for name, value in plain.items() if name not in _LATER_SIZES}
        sizes = [
            {
                "micro_batch_size": size,
                "layers": [
                    {"name": name} | {key: getattr(layer, key) for key in _STORED}
                    for name, layer in zip(self.layer_names, layers, strict=True)
                ],
            }
            for size, layers in sorted(self.by_size.items())
        ]
        link = self.link and asdict(self.link)
        return {"format": FORMAT, "version": VERSION if later else 1, **plain, "link": link, "sizes": sizes}

    def save(self, path: PathLike) -> None:
        write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Profile":
        return cls.from_fields(Fields.read(path, "profile", megabytes=64))

    @classmethod
    def from_fields(cls, stored: Fields) -> "Profile":
        stored.expect_format(FORMAT, VERSION)
        stored.refuse_unknown(["format", "version", "sizes", *(part.name for part in fields(cls))])
        names: list[str] = []
        by_size: dict[int, list[LayerCost]] = {}
        for entry in stored.objects("sizes", 64):
            size, layers = (
                entry.count("micro_batch_size", MOST_SAMPLES_IN_A_BATCH),
                entry.objects("layers", MOST_LAYERS),
            )
            if size in by_size:
                raise UserError(f"{entry.label('micro_batch_size')} is {size} again; list each size once.")
            by_size[size] = [LayerCost(**{key: layer.amount(key) for key in _STORED}) for layer in layers]
            own = [layer.text("name") for layer in layers]
            if names and own != names:
                raise UserError(f"{entry.label('layers')} does not name the same layers as the first size.")
            names = own
        link = None
        if "link" in stored:
            entry = stored.object("link")
            rates = (amount(entry.label(key), entry[key], least=1e-6) for key in ("bandwidth", "reduce_bandwidth"))
            link = Link(entry.amount("latency_ms"), *rates)
        return cls(
            stored.text("description"),
            names,
            by_size,
            link,
            gap_ms=stored.amount("gap_ms"),
            memory_bytes=stored.amount("memory_bytes", positive=True) if "memory_bytes" in stored else None,
            model=dict(stored.object("model").values),
            run=dict(stored.object("run").values),
            tensor_parallel=stored.count("tensor_parallel", 1024),
            splits=stored.flag("splits"),
            knows_memory=stored.flag("knows_memory"),
            has_ends=stored.flag("has_ends"),
            buffers_transfers=stored.flag("buffers_transfers"),
            **{name: stored.count(name, 4096) for name in _LATER_SIZES if name in stored},
        )
