"""How a model and a batch are spread over devices."""

from dataclasses import KW_ONLY, dataclass

from schedule_model.checks import (
    MOST_DEVICES,
    MOST_LAYERS,
    MOST_RANKS,
    MOST_SAMPLES_IN_A_BATCH,
    Integers,
    choice,
    count,
)
from schedule_model.errors import UserError
from schedule_model.orders import SCHEDULES, SPLIT, V_SHAPED, checked_chunks_per_rank, placement_of
from schedule_model.schedule import check_size
from schedule_model.zero_bubble import SEARCHED

PLANNED = (*SCHEDULES, *SEARCHED)
RECOMPUTES = ("none", "selective", "full")
PRECISIONS = ("bf16", "fp8")
GRADIENTS = ("fp32", "bf16", "sharded")


@dataclass(frozen=True)
class Layout:
    """It takes `ranks * data_parallel * tensor_parallel * context_parallel` devices.

    Attributes:
        schedule: One of `SCHEDULES`, "zb-search" or "zb-v-search".
        ranks: The pipeline's length.
        global_batch: The samples of a step, over all replicas.
        chunks_per_rank: 0 stands for the schedule's default.
        recompute: "none", "selective" (what is large and cheap to make again) or "full" (each layer from its input).
        shard_optimizer: Whether the replicas divide the optimizer's state among them.
        partition: How many layers each chunk has. If empty, `estimate` chooses.
        context_parallel: The devices that divide each sequence.
        expert_parallel: The devices of a pipeline rank that divide the routed experts. It adds none.
        precision: "fp8" is for the layers' matrix products.
        gradients: "fp32", "bf16", or "sharded": in 32 bits, and divided like the optimizer's state.
        shard_weights: FSDP, which divides weights, gradients and the optimizer's state.
        overlap: Whether traffic runs beside the arithmetic.
        recompute_layers: With "full", recompute only the first so many layers of each chunk. 0 stands for all.
    """

    schedule: str
    ranks: int
    global_batch: int
    micro_batch_size: int = 1
    chunks_per_rank: int = 0
    data_parallel: int = 1
    tensor_parallel: int = 1
    recompute: str = "none"
    sequence_parallel: bool = False
    shard_optimizer: bool = False
    partition: tuple[int, ...] = ()
    _: KW_ONLY
    context_parallel: int = 1
    expert_parallel: int = 1
    precision: str = "bf16"
    gradients: str = "fp32"
    shard_weights: bool = False
    overlap: bool = False
    recompute_layers: int = 0

    def __post_init__(self) -> None:
        choice("schedule", self.schedule, PLANNED)
        choice("recompute", self.recompute, RECOMPUTES)
        count("ranks", self.ranks, MOST_RANKS)
        count("global_batch", self.global_batch, MOST_SAMPLES_IN_A_BATCH)
        count("micro_batch_size", self.micro_batch_size, MOST_SAMPLES_IN_A_BATCH)
        count("data_parallel", self.data_parallel, MOST_DEVICES)
        count("tensor_parallel", self.tensor_parallel, 1024)
        count("context_parallel", self.context_parallel, 4096)
        count("expert_parallel", self.expert_parallel, 4096)
        choice("precision", self.precision, PRECISIONS)
        choice("gradients", self.gradients, GRADIENTS)
        if count("recompute_layers", self.recompute_layers, MOST_LAYERS, least=0) and self.recompute != "full":
            raise UserError(f"recompute_layers needs recompute to be 'full', and it is '{self.recompute}'.")
        if (stage := self.replicas * self.tensor_parallel) % self.expert_parallel:
            raise UserError(
                f"expert_parallel is {self.expert_parallel}, which does not divide the {stage} devices of a pipeline "
                "rank (tensor_parallel times context_parallel times data_parallel)."
            )
        local = checked_chunks_per_rank(self.family, self.ranks, self.chunks_per_rank or None)
        object.__setattr__(self, "chunks_per_rank", local)
        if self.global_batch % (self.micro_batch_size * self.data_parallel):
            raise UserError(
                f"global_batch is {self.global_batch}, which is not a multiple of micro_batch_size "
                f"({self.micro_batch_size}) times data_parallel ({self.data_parallel})."
            )
        check_size(self.chunks, self.microbatches, self.splits_backward)
        sizes = tuple(count(f"partition[{at}]", size, MOST_LAYERS) for at, size in enumerate(self.partition))
        if sizes and len(sizes) != self.chunks:
            raise UserError(f"partition has {len(sizes)} numbers; give one for each of the {self.chunks} chunks.")
        object.__setattr__(self, "partition", sizes)

    @property
    def family(self) -> str:
        """The named schedule that places chunks as this one does."""
        return SEARCHED.get(self.schedule, self.schedule)

    @property
    def chunks(self) -> int:
        return self.ranks * self.chunks_per_rank

    @property
    def grid(self) -> tuple[int, int, int, int]:
        return self.ranks, self.data_parallel, self.tensor_parallel, self.context_parallel

    @property
    def replicas(self) -> int:
        """How many devices have the same weights, apart from those of routed experts."""
        return self.data_parallel * self.context_parallel

    @property
    def devices(self) -> int:
        return self.ranks * self.replicas * self.tensor_parallel

    @property
    def microbatches(self) -> int:
        return self.global_batch // (self.micro_batch_size * self.data_parallel)

    @property
    def splits_backward(self) -> bool:
        return self.family in SPLIT

    @property
    def placement(self) -> Integers:
        return placement_of(self.ranks, self.chunks_per_rank, self.family in V_SHAPED)

    def paired_share(self, schedule: str, chunks_per_rank: int) -> float:
        """Return the share of actions whose all-to-all runs beside another microbatch's work, under a schedule.

        DualPipe and Megatron's combined 1F1B pair them, except while the pipeline fills and drains.
        """
        if not self.overlap or self.expert_parallel == 1:
            return 0.0
        combined = schedule.endswith("1f1b") and self.recompute != "full" and (chunks_per_rank > 1) == (self.ranks > 1)
        return max(0.0, 1 - self.ranks / self.microbatches) if combined or schedule == "dualpipe-v" else 0.0

    def refinements(self) -> list[str]:
        """Name the options in use that only a shape can cost."""
        plain = {"recompute_layers": 0, "precision": "bf16", "gradients": "fp32"}
        chosen = [f"{name} {getattr(self, name)}" for name, usual in plain.items() if getattr(self, name) != usual]
        return chosen + [name for name in ("shard_weights", "overlap") if getattr(self, name)]

    def summary(self) -> str:
        further = [name for name in ("context_parallel", "expert_parallel") if getattr(self, name) > 1]
        sizes = (
            "ranks",
            "data_parallel",
            "tensor_parallel",
            *further,
            "chunks_per_rank",
            "micro_batch_size",
            "recompute",
        )
        switches = [name for name in ("sequence_parallel", "shard_optimizer") if getattr(self, name)]
        return ", ".join(
            [self.schedule, *(f"{name} {getattr(self, name)}" for name in sizes), *self.refinements(), *switches]
        )
