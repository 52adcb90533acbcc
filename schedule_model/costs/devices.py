"""Accelerators, by their data sheets and by the share of those that each generation reaches."""

import json
from dataclasses import KW_ONLY, MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from schedule_model.atomic import PathLike, write_text
from schedule_model.checks import Fields, amount, choice, count
from schedule_model.errors import UserError, listed, suggestion

EFFICIENCIES = (
    "matmul_efficiency",
    "attention_efficiency",
    "memory_efficiency",
    "link_efficiency",
    "overlap_efficiency",
)
OVERHEADS = ("launch_ms", "routing_ms")
# What differs from the defaults of `Device`. benchmarks/schedule_modern.py fits both.
GENERATIONS: dict[str, dict[str, Any]] = {
    "ampere": {},
    "hopper": {"matmul_efficiency": 0.675},
    "blackwell": {"matmul_efficiency": 0.467, "attention_efficiency": 0.398},
}


@dataclass(frozen=True)
class Device:
    """One accelerator and its links. Rates are in GB/s, in one direction, for each device.

    The defaults are an A100's, fitted to published runs; docs/planner.md lists them.

    Attributes:
        tflops, fp8_tflops: The dense 16-bit peak, and the 8-bit one if it has any.
        link_bandwidth: To the other devices of its node.
        network_bandwidth: To other nodes.
        matmul_efficiency, memory_efficiency, link_efficiency: The share of each peak that is reached.
        latency_ms: Of a transfer or a collective.
        generation: Whose efficiencies it has, or started from.
        attention_efficiency: The share of the 16-bit peak that flash attention reaches.
        overlap_efficiency: The share of traffic that is hidden when it runs beside enough arithmetic.
        launch_ms: The host's time to start the kernels of a layer's forward and backward.
        routing_ms: What the small kernels and waits for 128 experts add to a layer's forward, and to its backward.
            It goes with the root of their number.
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
    _: KW_ONLY
    generation: str = "ampere"
    fp8_tflops: float = 0.0
    attention_efficiency: float = 0.316
    overlap_efficiency: float = 0.9
    launch_ms: float = 4.4
    routing_ms: float = 1.74

    def __post_init__(self) -> None:
        for name in ("tflops", "memory_gib", "memory_bandwidth", "link_bandwidth", "network_bandwidth"):
            amount(name, getattr(self, name), least=1e-3, most=1e7)
        amount("fp8_tflops", self.fp8_tflops, least=1e-3 if self.fp8_tflops else 0, most=1e7)
        for name in EFFICIENCIES:
            amount(name, getattr(self, name), least=1e-3, most=1)
        for name in ("latency_ms", *OVERHEADS):
            amount(name, getattr(self, name), most=1e6)
        count("devices_per_node", self.devices_per_node, 1024)
        choice("generation", self.generation, GENERATIONS)

    @property
    def caveat(self) -> str | None:
        """Say so if the device has the efficiencies of a generation whose peak it does not have."""
        kin = [device for device in DEVICES.values() if device.generation == self.generation]
        if self.matmul_efficiency != kin[0].matmul_efficiency or any(
            abs(self.tflops / device.tflops - 1) < 0.002 for device in kin
        ):
            return None
        return (
            f"{self.name} has a peak of {self.tflops:g} TFLOP/s, but the efficiencies of another device, the "
            f"{kin[0].name.partition('-')[0].upper()}, so its steps may be far off. Set its 'generation' to the "
            f"nearest of {listed(GENERATIONS)}, or fit it to steps of your own with `lightning schedule calibrate`."
        )

    def save(self, path: PathLike) -> None:
        write_text(path, json.dumps({"format": "schedule-device", "version": 1} | asdict(self), indent=1) + "\n")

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
        if "format" in stored:
            stored.expect_format("schedule-device", 1)
        own = {key: value for key, value in stored.values.items() if key not in ("format", "version")}
        return cls.from_fields(stored.holding({"name": Path(name).stem} | own))

    @classmethod
    def from_fields(cls, stored: Fields) -> "Device":
        stored.refuse_unknown([part.name for part in fields(cls)])
        values = {
            part.name: stored[part.name] for part in fields(cls) if part.name in stored or part.default is MISSING
        }
        values["name"] = stored.text("name")
        try:
            return cls(**GENERATIONS[choice("generation", values.get("generation", "ampere"), GENERATIONS)] | values)
        except UserError as error:
            raise UserError(f"{stored.source}: {error}") from None


def _of(generation: str, fp8_tflops: float) -> dict[str, Any]:
    return {"generation": generation, "fp8_tflops": fp8_tflops} | GENERATIONS[generation]


# The SXM modules, in NVIDIA's DGX nodes. A GB200 rack links 72 devices, of which groups of powers of two use 64.
DEVICES = {
    device.name: device
    for device in (
        Device("a100-40gb", 312, 40, 1555, 300, 25),
        Device("a100-80gb", 312, 80, 2039, 300, 25),
        Device("h100-80gb", 989, 80, 3350, 450, 50, **_of("hopper", 1979)),
        Device("h200-141gb", 989, 140, 4800, 450, 50, **_of("hopper", 1979)),
        Device("h800-80gb", 989, 80, 3350, 200, 50, **_of("hopper", 1979)),
        Device("b200-180gb", 2250, 180, 7700, 900, 50, **_of("blackwell", 4500)),
        Device("gb200-186gb", 2500, 185, 8000, 900, 50, 64, **_of("blackwell", 5000)),
    )
}
