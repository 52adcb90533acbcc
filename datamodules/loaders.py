"""Loaders that deal each rank its own share, and that Lightning therefore leaves as they are."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from datamodules.sampling import Position


class OwnShare(DistributedSampler[Any], SequentialSampler):
    """Lightning replaces neither of these bases: the first on several devices, the second for `overfit_batches`.

    Its own sampler would pad validation, and could not resume.
    """

    def __init__(
        self,
        deal: Callable[[int, int], Any],
        rank_of_ranks: Callable[[], tuple[int, int]],
        begin_epoch: Callable[[int], None] | None = None,
    ) -> None:
        """`deal` is asked late, since a loader may be made before the ranks have connected."""
        self._deal, self._rank_of_ranks, self._begin_epoch = deal, rank_of_ranks, begin_epoch
        self._dealt: dict[tuple[int, int], Any] = {}

    def _share(self) -> Any:
        if (place := self._rank_of_ranks()) not in self._dealt:
            self._dealt[place] = self._deal(*place)
        return self._dealt[place]

    def __len__(self) -> int:
        return len(self._share())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._share())

    def set_epoch(self, epoch: int) -> None:
        if self._begin_epoch is not None:
            self._begin_epoch(epoch)


class TrainingLoader(DataLoader[Any]):
    """Tells Lightning that it resumes, which it does, through the data module's position."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        vars(self)["sampler"] = self.batch_sampler  # torch has no use for it, and Lightning looks only there

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class FirstEpoch(Position):
    """A position that never leaves epoch 0, so that `overfit_batches` gets the same batches every time."""

    def __init__(self, position: Position) -> None:
        self._position = position

    @property
    def batch(self) -> int:  # type: ignore[override]
        return self._position.batch
