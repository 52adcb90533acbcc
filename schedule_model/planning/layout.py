"""How a model and a batch are spread over devices."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Layout:
    """It takes `ranks * data_parallel * tensor_parallel` devices.

    Attributes:
        schedule: One of `SCHEDULES`, "zb-search" or "zb-v-search".
        ranks: The pipeline's length.
        global_batch: The samples of a step, over all replicas.
        chunks_per_rank: 0 stands for the schedule's default.
        recompute: "none", "selective" (attention's scores) or "full" (each layer from its input).
        shard_optimizer: Whether the replicas divide the optimizer's state among them.
        partition: How many layers each chunk has. If empty, `estimate` chooses.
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

    def __post_init__(self) -> None:
        choice("schedule", self.schedule, PLANNED)
        choice("recompute", self.recompute, RECOMPUTES)
        count("ranks", self.ranks, MOST_RANKS)
        count("global_batch", self.global_batch, MOST_SAMPLES_IN_A_BATCH)
        count("micro_batch_size", self.micro_batch_size, MOST_SAMPLES_IN_A_BATCH)
        count("data_parallel", self.data_parallel, MOST_DEVICES)
        count("tensor_parallel", self.tensor_parallel, 1024)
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
    def grid(self) -> tuple[int, int, int]:
        return self.ranks, self.data_parallel, self.tensor_parallel

    @property
    def devices(self) -> int:
        return self.ranks * self.data_parallel * self.tensor_parallel

    @property
    def microbatches(self) -> int:
        return self.global_batch // (self.micro_batch_size * self.data_parallel)

    @property
    def splits_backward(self) -> bool:
        return self.family in SPLIT

    @property
    def placement(self) -> Integers:
        return placement_of(self.ranks, self.chunks_per_rank, self.family in V_SHAPED)

    def summary(self) -> str:
        sizes = ("ranks", "data_parallel", "tensor_parallel", "chunks_per_rank", "micro_batch_size", "recompute")
        switches = [name for name in ("sequence_parallel", "shard_optimizer") if getattr(self, name)]
        return ", ".join([self.schedule, *(f"{name} {getattr(self, name)}" for name in sizes), *switches])
