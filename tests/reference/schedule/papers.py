"""Figures from three papers, all on A100 80GB GPUs.

[1] Qi, Wan, Huang and Lin, Zero Bubble Pipeline Parallelism, arXiv:2401.10241: profiled times and computed bubble
    rates, from the authors' repository (sail-sg/zero-bubble-pipeline-parallelism) and a transcription of the paper.
[2] Korthikanti et al., Reducing Activation Recomputation in Large Transformer Models, arXiv:2205.05198, as recorded in
    Calculon (calculon-ai/calculon).
[3] Narayanan et al., Efficient Large-Scale Language Model Training on GPU Clusters, arXiv:2104.04473, Table 1, through
    transcriptions, with the layouts of Megatron-LM's examples/sc21/run_table_1.sh.
"""

from typing import Any, NamedTuple

from schedule_model import (
    Device,
    Layout,
    Plan,
    Result,
    ShapeCosts,
    Transformer,
    estimate,
    make_schedule,
    search_schedule,
    simulate,
)


class Profiled(NamedTuple):
    """A row of [1]. `named` has the rates of 1F1B, ZB-H1 and ZB-H2, and `searched` of ZB-1p and ZB-2p, or ZB-V."""

    hidden: int
    heads: int
    ranks: int
    microbatches: int
    forward: float
    backward_input: float
    backward_weight: float
    comm: float
    named: tuple[float, ...]
    searched: tuple[float, ...]

    def times(self, chunks: int = 1) -> dict[str, Any]:
        parts = {name: chunks * getattr(self, name) for name in ("forward", "backward_input", "backward_weight")}
        return parts | {"comm": self.comm}

    def named_rates(self, chunks: int) -> tuple[float, ...]:
        orders = [
            make_schedule(name, self.ranks, microbatches=self.microbatches) for name in ("1f1b", "zb-h1", "zb-h2")
        ]
        return tuple(round(simulate(order, **self.times(chunks)).span_bubble_rate, 4) for order in orders)

    def search(self, name: str, in_flight: int) -> tuple[Result, int]:
        """Return the result of our search, and its limit: the activations of `in_flight` forwards a rank."""
        sizes: dict[str, Any] = {
            "activation": 34 * self.hidden + 5 * self.heads * 1024,
            "activation_kept": 32 * self.hidden,
        }
        limit, given = in_flight * self.ranks * sizes["activation"], self.times() | sizes
        order = search_schedule(
            name, self.ranks, microbatches=self.microbatches, memory=limit, objective="longest_span", **given
        )
        return simulate(order, **given), limit


# Times are a rank's.
ZERO_BUBBLE = [
    Profiled(2304, 24, 8, 24, 18.522, 18.086, 9.337, 0.601, (0.2431, 0.1585, 0.1083), (0.1585, 0.0433)),
    Profiled(2304, 24, 8, 32, 18.513, 18.086, 9.331, 0.626, (0.1985, 0.1242, 0.0837), (0.1242, 0.0039)),
    Profiled(2304, 24, 8, 64, 18.546, 18.097, 9.321, 0.762, (0.124, 0.0674, 0.0444), (0.0674, 0.0026)),
    Profiled(4096, 32, 8, 24, 29.718, 29.444, 19.927, 0.527, (0.2347, 0.1323, 0.0698), (0.1323, 0.0029)),
    Profiled(4096, 32, 8, 32, 29.802, 29.428, 19.53, 0.577, (0.1898, 0.1045, 0.0559), (0.1045, 0.0022)),
    Profiled(4096, 32, 8, 64, 29.935, 29.621, 19.388, 0.535, (0.1091, 0.0554, 0.0294), (0.0554, 0.001)),
    Profiled(6144, 48, 32, 96, 10.419, 10.207, 7.715, 0.408, (0.2646, 0.1421, 0.0641), (0.1421, 0.0038)),
    Profiled(6144, 48, 32, 256, 10.402, 10.248, 7.698, 0.46, (0.1352, 0.0594, 0.0257), (0.0594, 0.0018)),
]
# Times are a chunk's, of which a rank has two.
ZERO_BUBBLE_V = [
    Profiled(4096, 32, 16, 48, 14.407, 14.38, 9.676, 1.61, (0.2668, 0.1536, 0.0823), (0.0697,)),
    Profiled(4096, 32, 16, 64, 14.412, 14.393, 9.688, 1.621, (0.2206, 0.1198, 0.063), (0.0533,)),
    Profiled(4096, 32, 16, 128, 14.316, 14.306, 9.639, 1.619, (0.139, 0.0637, 0.0325), (0.0274,)),
    Profiled(6144, 48, 32, 96, 9.458, 9.748, 7.288, 0.879, (0.2676, 0.1429, 0.0629), (0.0593,)),
    Profiled(6144, 48, 32, 128, 9.469, 9.744, 7.306, 0.892, (0.2204, 0.1111, 0.0478), (0.0451,)),
    Profiled(6144, 48, 32, 256, 9.447, 9.644, 7.193, 0.887, (0.1362, 0.0593, 0.0251), (0.0236,)),
]


class Run(NamedTuple):
    """A row of [2], with its measured `seconds`, or of [3], with its measured `tflops` a GPU."""

    name: str
    layers: int
    hidden: int
    heads: int
    tensor: int
    ranks: int
    data: int
    chunks: int
    batch: int
    micro: int
    recompute: str = "full"
    seconds: float = 0.0
    tflops: float = 0.0

    @property
    def measured_seconds(self) -> float:
        tokens = self.batch * 2048
        flops = tokens * self.hidden * (4 * self.layers * (24 * self.hidden + 4 * 2048) + 6 * 51_200)
        return self.seconds or flops / (self.tflops * 1e12 * self.tensor * self.ranks * self.data)

    def plan(self, device: Device | None = None) -> Plan:
        costs = ShapeCosts(Transformer(self.layers, self.hidden, self.heads, 2048), device or Device.load("a100-80gb"))
        sizes = (self.ranks, self.batch, self.micro, self.chunks, self.data, self.tensor)
        name = "interleaved-1f1b" if self.chunks > 1 else "1f1b"
        return estimate(costs, Layout(name, *sizes, self.recompute, sequence_parallel=self.recompute == "selective"))

    def error(self, device: Device | None = None) -> float:
        return self.plan(device).step_ms / 1000 / self.measured_seconds - 1


# The device's three efficiencies were fitted on these rows.
FITTED = [
    Run("[2] 22B", 48, 6144, 64, 8, 1, 1, 1, 4, 4, "full", seconds=1.42),
    Run("[2] 22B", 48, 6144, 64, 8, 1, 1, 1, 4, 4, "selective", seconds=1.1),
    Run("[2] 175B", 96, 12288, 96, 8, 8, 1, 3, 64, 1, "full", seconds=18.13),
    Run("[2] 175B", 96, 12288, 96, 8, 8, 1, 3, 64, 1, "selective", seconds=13.75),
    Run("[2] 1T", 128, 25600, 160, 8, 64, 1, 1, 512, 1, "selective", seconds=71.49),
    Run("[3] 1.7B", 24, 2304, 24, 1, 1, 32, 1, 512, 16, tflops=137),
    Run("[3] 3.6B", 30, 3072, 32, 2, 1, 32, 1, 512, 16, tflops=138),
    Run("[3] 18.4B", 40, 6144, 48, 8, 1, 32, 1, 1024, 8, tflops=135),
    Run("[3] 39.1B", 48, 8192, 64, 8, 2, 32, 1, 1536, 4, tflops=138),
    Run("[3] 145.6B", 80, 12288, 96, 8, 8, 24, 2, 2304, 2, tflops=148),
    Run("[3] 529.6B", 105, 20480, 128, 8, 35, 9, 3, 2520, 1, tflops=163),
    Run("[3] 1008B", 128, 25600, 160, 8, 64, 6, 1, 3072, 1, tflops=163),
]
# The other rows of the same two tables, which the fit has not seen.
HELD_OUT = [
    Run("[2] 530B", 105, 20480, 128, 8, 35, 1, 3, 280, 1, "full", seconds=49.05),
    Run("[2] 530B", 105, 20480, 128, 8, 35, 1, 3, 280, 1, "selective", seconds=37.83),
    Run("[2] 1T", 128, 25600, 160, 8, 64, 1, 1, 512, 1, "full", seconds=94.42),
    Run("[3] 7.5B", 36, 4096, 32, 4, 1, 32, 1, 512, 16, tflops=142),
    Run("[3] 76.1B", 60, 10240, 80, 8, 4, 32, 3, 1792, 2, tflops=140),
    Run("[3] 310.1B", 96, 16384, 128, 8, 16, 15, 2, 2160, 1, tflops=155),
]
