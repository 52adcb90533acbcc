"""Measure a model's layers and the link between ranks."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import torch

from schedule_model.checks import MOST_RANKS, count
from schedule_model.costs.measured import Profile
from schedule_model.errors import UserError
from schedule_model.running.launch import launched_ranks, run_ranks
from schedule_model.running.layer_timing import time_layers
from schedule_model.running.layered import Builder, Setting, build_model
from schedule_model.running.link_timing import time_link


def profile(
    build: Builder,
    micro_batch_sizes: Sequence[int] = (1,),
    *,
    device: str | None = None,
    ranks: int | None = None,
    threads: int | None = None,
    precision: str = "32-true",
    rounds: int = 10,
) -> Profile:
    """Measure each layer on all ranks at once, since they compete for the machine as they will in training.

    Args:
        build: Takes a micro-batch size and returns a `LayeredModel`. With several ranks it must be importable.
        micro_batch_sizes: The sizes that `plan` may choose from.
        device: "cpu" or "cuda"; by default CUDA if there is one.
        ranks: Processes to measure with: by default two, or one if there is only one GPU. One measures no link.
        threads: For each rank; by default an equal share of the cores.
        precision: "32-true", "bf16-mixed" or "bf16-true".
        rounds: How often to time each layer.
    """
    count("The number of micro_batch_sizes", len(micro_batch_sizes), 64)
    sizes = sorted({count("micro_batch_size", size, 2**16) for size in micro_batch_sizes})
    if ranks is None:
        ranks = launched_ranks() or (1 if device != "cpu" and torch.cuda.device_count() == 1 else 2)
    setting = Setting.checked(device, threads, precision, count("ranks", ranks, MOST_RANKS))
    return run_ranks(partial(_measure, build, sizes, setting, count("rounds", rounds, 1000)), ranks, setting)


def _measure(build: Builder, sizes: list[int], setting: Setting, rounds: int, device: torch.device) -> Profile:
    by_size, names, gap, link = {}, list[str](), 0.0, None
    for size in sizes:
        model = build_model(build, size)
        if names and names != list(model.layers):
            raise UserError(f"The model has other layers at micro-batch size {size} than at {sizes[0]}.")
        names = list(model.layers)
        by_size[size], inputs = time_layers(model, setting, device, rounds)
        if size == sizes[0]:
            gap, link = time_link(model, by_size[size], inputs, setting, device, rounds)
    parameters = {id(weight): weight.numel() for layer in model.layers.values() for weight in layer.parameters()}
    cuda = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    hardware = cuda.name if cuda else f"{platform.machine()} CPU with {setting.threads} thread(s) a rank"
    description = (
        f"{sum(parameters.values()) / 1e6:,.1f}M parameters in {len(names)} layers, "
        f"measured in {setting.precision} on {hardware}, torch {torch.__version__}"
    )
    return Profile(description, names, by_size, link, gap, cuda.total_memory if cuda else None, run=asdict(setting))
