"""The sizes that fix a codec's weights, and the bit rates that follow from them."""

import math
from dataclasses import dataclass

from lit_tasks.console import say
from lit_tasks.errors import UserError, check_choice, check_range

MAX_CODEBOOKS = 255
_MAX_HOP = 8192
_MAX_CHANNELS = 4096
# A bandwidth must not lose a codebook to binary fractions, or to being printed with six digits.
_SLACK = 1 + 1e-5


def bit_rate(sample_rate: int, hop: int, codebook_size: int) -> float:
    """Return the bits a second of one codebook."""
    return (codebook_size - 1).bit_length() * sample_rate / hop


def doublings(codebooks: int, fewest: int = 1) -> set[int]:
    """Return the usual numbers of codebooks to train at."""
    return {codebooks, *(fewest << power for power in range((codebooks // fewest).bit_length()))}


class CodeShape:
    """What any codec's codes are like, and the bit rates that follow.

    Attributes:
        bandwidths: The kbit/s that it is trained and scored at, rising.
        fixed_codebooks: Their number, unless the highest bandwidth sets it.
        chunk: The length and the stride in samples, for a model that codes overlapping chunks one by one.
    """

    sample_rate: int
    ratios: tuple[int, ...]
    codebook_size: int
    bandwidths: tuple[float, ...]
    fixed_codebooks: int | None
    channels: int = 1
    chunk: tuple[int, int] | None = None

    def _settle_bandwidths(self) -> None:
        object.__setattr__(self, "bandwidths", tuple(sorted(set(map(float, self.bandwidths)))))
        if not self.bandwidths:
            raise UserError("--model.bandwidths is empty. List some in kbit/s, such as [1.5,3,6].")
        for bandwidth in self.bandwidths:
            check_range("model.bandwidths", bandwidth, 0, self.kbps(MAX_CODEBOOKS), "(]")
        if self.bandwidths[-1] * _SLACK < self.kbps(1):
            raise UserError(f"--model.bandwidths must reach {self.kbps(1):g} kbit/s, which one codebook takes.")
        if self.levels[-1] > self.codebooks:
            raise UserError(
                f"--model.bandwidths reaches {self.bandwidths[-1]:g} kbit/s, and this model's {self.codebooks} "
                f"codebooks take {self.kbps(self.codebooks):g}."
            )

    @property
    def hop(self) -> int:
        """The samples in a frame."""
        return math.prod(self.ratios)

    @property
    def bits(self) -> int:
        return (self.codebook_size - 1).bit_length()

    @property
    def codebooks(self) -> int:
        return self.fixed_codebooks or self.levels[-1]

    @property
    def levels(self) -> list[int]:
        """The different numbers of codebooks that the listed bandwidths use."""
        return sorted(set(map(self._fitting_in, self.bandwidths)))

    def chunks(self, length: int) -> list[int]:
        """Return the length of each chunk of so many samples; none, if the model does not code in chunks."""
        return [min(self.chunk[0], length - at) for at in range(0, length, self.chunk[1])] if self.chunk else []

    def frames(self, length: int) -> int:
        return sum(-(-part // self.hop) for part in self.chunks(length) or [length])

    def kbps(self, codebooks: int) -> float:
        return bit_rate(self.sample_rate, self.hop, self.codebook_size) * codebooks / 1000

    def codebooks_at(self, bandwidth: float | None) -> int:
        """Return how many codebooks fit in a bandwidth: at least one, and all for None, 0 or too high a one."""
        check_range("bandwidth", bandwidth, 0)
        count = self._fitting_in(bandwidth) if bandwidth else self.codebooks
        if count > self.codebooks:
            say(f"Warning: {bandwidth:g} kbit/s is capped at this model's {self.kbps(self.codebooks):g}.")
        return min(count, self.codebooks)

    def _fitting_in(self, bandwidth: float) -> int:
        return max(1, math.floor(bandwidth / self.kbps(1) * _SLACK))


@dataclass(frozen=True)
class Architecture(CodeShape):
    """The options of the same names in `Codec`, with their defaults. `ratios` are in the decoder's order."""

    sample_rate: int = 24000
    ratios: tuple[int, ...] = (8, 5, 4, 2)
    bandwidths: tuple[float, ...] = (1.5, 3, 6, 12)
    width: int = 32
    latent_size: int = 512
    codebook_size: int = 1024
    code_size: int | None = None
    lstm_layers: int = 2
    causal: bool = False
    padding: str = "reflect"
    fixed_codebooks: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratios", tuple(self.ratios))
        check_range("model.sample_rate", self.sample_rate, 4000, 192_000)
        check_range("model.width", self.width, 2)
        check_range("model.latent_size", self.latent_size, 1, _MAX_CHANNELS)
        check_range("model.codebook_size", self.codebook_size, 2, 2**15)
        check_range("model.code_size", self.code_size, 1, self.latent_size)
        check_range("model.lstm_layers", self.lstm_layers, 0, 8)
        check_choice("model.padding", self.padding, ("reflect", "zeros"))
        if not self.ratios or min(self.ratios) < 1 or self.hop > _MAX_HOP:
            raise UserError(f"--model.ratios must be whole numbers from 1 up, whose product is at most {_MAX_HOP}.")
        if self.width << len(self.ratios) > _MAX_CHANNELS:
            raise UserError(f"--model.width doubles with each of --model.ratios, past {_MAX_CHANNELS} channels.")
        if self.codebook_size != 1 << self.bits:
            raise UserError(f"--model.codebook_size is {self.codebook_size}; it must be a power of two.")
        self._settle_bandwidths()
