"""The time of collectives. Devices are numbered as Megatron does: by tensor, context, data and then pipeline rank."""

from typing import Any

import numpy as np

from schedule_model.costs.devices import Device


def gather_ms(device: Device, size: Any, members: int, stride: int = 1) -> Any:
    """Return the time to gather or to reduce-scatter `size` bytes in a ring, without latency."""
    rate = device.link_bandwidth
    if members * stride > device.devices_per_node:
        # The members on a node share the crossing, each through its own network card.
        rate = min(rate, device.network_bandwidth * max(1, device.devices_per_node // stride))
    return (members - 1) / members * size / (rate * device.link_efficiency) / 1e6


def all_reduce_ms(device: Device, size: float, members: int) -> float:
    return float(device.latency_ms * (members > 1) + 2 * gather_ms(device, size, members))


def passing_ms(device: Device, size: float, members: int, stride: int) -> float:
    """Return the time for every member's `size` bytes to visit all the others, a neighbour at a time."""
    rate = device.link_bandwidth if members * stride <= device.devices_per_node else device.network_bandwidth
    return (members - 1) * (device.latency_ms + size / (rate * device.link_efficiency) / 1e6)


def all_to_all_ms(device: Device, size: float, members: int, stride: int = 1, copies: int = 1) -> float:
    """Return the time to send each row of `size` bytes to `copies` members. It crosses to another node only once."""
    if members == 1:
        return 0.0
    nodes = min(members, -(-members * stride // device.devices_per_node))
    near = members / nodes
    linked = (near - 1) / near * copies / device.link_bandwidth
    crossing = (nodes - 1) * (1 - (1 - 1 / nodes) ** copies) / device.network_bandwidth
    return device.latency_ms + size * max(linked, crossing) / device.link_efficiency / 1e6


def exposed_ms(device: Device, traffic: Any, beside: Any) -> Any:
    """Return what is left of traffic that runs beside so much arithmetic."""
    least = np.minimum if isinstance(traffic, np.ndarray) else min
    return traffic - device.overlap_efficiency * least(traffic, beside)
