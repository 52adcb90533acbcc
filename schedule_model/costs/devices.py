"""Accelerators, by their data sheets."""

from dataclasses import MISSING, dataclass, fields
from pathlib import Path

from schedule_model.atomic import PathLike
from schedule_model.checks import Fields, amount, count
from schedule_model.errors import UserError, listed, suggestion


@dataclass(frozen=True)
class Device:
    """One accelerator and its links. Rates are in GB/s, in one direction, for each device.

    Attributes:
        tflops: The dense 16-bit peak.
        link_bandwidth: To the other devices of its node.
        network_bandwidth: To other nodes.
        matmul_efficiency, memory_efficiency, link_efficiency: The share of each peak that is reached. The defaults
            were fitted to published A100 runs; docs/schedule.md lists them.
        latency_ms: Of a transfer or a collective.
    """

    name: str
    tflops: float
    memory_gib: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    devices_per_node: int = 8
    matmul_efficiency: float = 0.77
    memory_efficiency: float = 0.85
    link_efficiency: float = 0.83
    latency_ms: float = 0.02

    def __post_init__(self) -> None:
        for name in ("tflops", "memory_gib", "memory_bandwidth", "link_bandwidth", "network_bandwidth"):
            amount(name, getattr(self, name), least=1e-3, most=1e7)
        for name in ("matmul_efficiency", "memory_efficiency", "link_efficiency"):
            amount(name, getattr(self, name), least=1e-3, most=1)
        count("devices_per_node", self.devices_per_node, 1024)
        amount("latency_ms", self.latency_ms, most=1e6)

    @classmethod
    def load(cls, name: PathLike) -> "Device":
        """Return one of `DEVICES` by its name, or read a JSON file with this class's fields."""
        if str(name).lower() in DEVICES:
            return DEVICES[str(name).lower()]
        if not Path(name).suffix and not Path(name).exists():
            raise UserError(
                f"The device '{name}' is neither a file nor one of {listed(DEVICES)}.{suggestion(str(name), DEVICES)}"
            )
        stored = Fields.read(name, "device description")
        return cls.from_fields(Fields({"name": Path(name).stem, **stored.values}, stored.source))

    @classmethod
    def from_fields(cls, stored: Fields) -> "Device":
        stored.refuse_unknown([part.name for part in fields(cls)])
        values = {
            part.name: stored[part.name] for part in fields(cls) if part.name in stored or part.default is MISSING
        }
        values["name"] = stored.text("name")
        try:
            return cls(**values)
        except UserError as error:
            raise UserError(f"{stored.source}: {error}") from None


# The SXM modules, in NVIDIA's DGX nodes.
DEVICES = {
    device.name: device
    for device in (
        Device("a100-40gb", 312, 40, 1555, 300, 25),
        Device("a100-80gb", 312, 80, 2039, 300, 25),
        Device("h100-80gb", 989, 80, 3350, 450, 50),
        Device("h200-141gb", 989, 140, 4800, 450, 50),
    )
}
