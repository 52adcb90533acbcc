"""What wrapping any of transformers' codecs takes."""

import json
import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.networks import stages
from lit_tasks.codec.networks.architecture import MAX_CODEBOOKS, CodeShape, bit_rate
from lit_tasks.codec.networks.base import CodecNetwork, digest_of
from lit_tasks.codec.networks.layers import Elu, Recurrent
from lit_tasks.codec.networks.stages import Kernel, Layer
from lit_tasks.errors import UserError, listed
from lit_tasks.products import in_other_models

_MAX_CODEBOOK_SIZE = 2**15
# At the decoder's rate, Mimi's encoder leaves its codebooks behind, and PESQ falls by 0.3 in twenty steps.
_ENCODER_LR_SCALE = 0.1
# How a file was made or is to be loaded. Some of these could name code to fetch from the hub.
_NOT_SETTINGS = re.compile(r"_.*|.*dtype|.*implementation|transformers_version|auto_map|quantization_config")


@dataclass(frozen=True)
class PublishedShape(CodeShape):
    sample_rate: int
    ratios: tuple[int, ...]
    codebook_size: int
    bandwidths: tuple[float, ...]
    fixed_codebooks: int
    channels: int = 1
    chunk: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self._settle_bandwidths()


class PublishedNetwork(CodecNetwork):
    """Holds a transformers model's own modules under the names of its published file, so checkpoints have those keys.

    Attributes:
        title: What its classes in transformers start with.
        token_settings: The settings that change the tokens without changing a weight.
        settings: Its config.json.
    """

    title: ClassVar[str]
    token_settings: ClassVar[tuple[str, ...]]
    encoder: Any
    quantizer: Any
    decoder: Any

    def __init__(self, settings: dict[str, Any], bandwidths: Sequence[float] | None = None) -> None:
        """The weights are left uninitialised."""
        import transformers
        from transformers.initialization import no_init_weights

        super().__init__()
        self.settings = {name: value for name, value in settings.items() if not _NOT_SETTINGS.fullmatch(name)}
        try:
            self.config = getattr(transformers, f"{self.title}Config")(**self.settings)
            if unsupported := self._unsupported():
                raise UserError(f"This {self.title} has {listed(unsupported)}, which is not supported.")
            with no_init_weights():
                self._take_parts(getattr(transformers, f"{self.title}Model")(self.config))
        except UserError:
            raise
        except Exception as error:  # the library checks its settings in many ways
            raise UserError(
                f"transformers cannot build this {self.title}: {' '.join(str(error).split())[:300]}"
            ) from error
        for module in self.modules():
            _keep_sizes_on_the_host(module)
        sizes = self._sizes() | {"sample_rate": self.config.sampling_rate, "codebook_size": self.config.codebook_size}
        if not (1 <= sizes["fixed_codebooks"] <= MAX_CODEBOOKS and 2 <= sizes["codebook_size"] <= _MAX_CODEBOOK_SIZE):
            raise UserError(f"A codec has 1 to {MAX_CODEBOOKS} codebooks, of 2 to {_MAX_CODEBOOK_SIZE:,} entries.")
        if bandwidths is None:
            bits = bit_rate(sizes["sample_rate"], math.prod(sizes["ratios"]), sizes["codebook_size"])
            bandwidths = [bits * count / 1000 for count in self._usual_levels(sizes["fixed_codebooks"])]
        self.shape = PublishedShape(**sizes, bandwidths=tuple(bandwidths))

    @abstractmethod
    def _unsupported(self) -> list[str]:
        """Name the settings that cannot be honoured."""

    @abstractmethod
    def _sizes(self) -> dict[str, Any]:
        """Return the `ratios` and `fixed_codebooks` of its shape, and any `channels` and `chunk`."""

    @abstractmethod
    def _usual_levels(self, codebooks: int) -> Iterable[int]: ...

    @abstractmethod
    def preprocessor(self) -> Any:
        """Return the feature extractor that goes with it."""

    def _take_parts(self, model: Any) -> None:
        self.encoder, self.quantizer, self.decoder = model.encoder, model.quantizer, model.decoder

    def _encoded(self, audio: Tensor) -> Tensor:
        return self.encoder(audio)

    def _decoded(self, latents: Tensor) -> Tensor:
        return self.decoder(latents)

    def forward(self, audio: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with in_other_models(audio):
            latents = self._encoded(audio)
            with torch.autocast(audio.device.type, enabled=False):
                quantized, commit = self.quantized(latents.float(), codebooks, kept)
            return self._decoded(quantized)[..., : audio.shape[-1]].float(), commit

    def token_parts(self) -> list[nn.Module]:
        return [self.encoder, self.quantizer]

    def parameter_groups(self) -> list[dict[str, Any]]:
        encoding = [parameter for part in self.token_parts() for parameter in part.parameters()]
        known = set(encoding)
        decoding = [parameter for parameter in self.parameters() if parameter not in known]
        return [{"params": decoding}, {"params": encoding, "lr_scale": _ENCODER_LR_SCALE}]

    def fingerprint(self) -> bytes:
        parts, settings = self.token_parts(), [getattr(self.config, name) for name in self.token_settings]
        tensors = (tensor for part in parts for _, tensor in sorted(part.state_dict().items()))
        return digest_of(json.dumps([self.title, self.shape.sample_rate, *settings]), tensors)


def _keep_sizes_on_the_host(module: nn.Module) -> None:
    """These classes work out their padding from buffers, and reading one that is on a GPU would wait for it."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.ndim == 0:
            delattr(module, name)
            setattr(module, name, buffer.detach())


def straight_through(vectors: Tensor, entries: Sequence[Tensor], kept: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """Return the sum of residual codebooks' chosen entries, with the gradient of `vectors`, and each one's error."""
    stacked = torch.stack(list(entries))
    errors = [F.mse_loss(vectors, each) for each in stacked.cumsum(0)]
    if kept is not None:
        used = (torch.arange(len(stacked), device=kept.device)[:, None] < kept)[..., None, None]
        stacked, vectors = stacked * used, vectors * used[0]
    return stacked.sum(0) + (vectors - vectors.detach()), errors


def seanet_layer(module: Any) -> Layer:
    """Describe a layer of Mimi's or EnCodec's convolutional stacks."""
    conv = getattr(module, "conv", None)
    if isinstance(conv, nn.ConvTranspose1d):
        ratio = conv.stride[0]
        right = math.ceil(ratio * module.trim_right_ratio) if module.causal else ratio // 2
        return stages.transposed(Kernel(conv.weight, conv.bias, ratio, ratio - right, right, groups=conv.groups))
    if isinstance(conv, nn.Conv1d):
        total = int(module.padding_total)
        right = 0 if module.causal else total // 2
        geometry = conv.stride[0], total - right, right, module.pad_mode, conv.dilation[0]
        return stages.convolution(Kernel(conv.weight, conv.bias, *geometry))
    if hasattr(module, "shortcut"):
        return stages.residual(list(map(seanet_layer, module.block)), [seanet_layer(module.shortcut)])
    if isinstance(module, Recurrent):
        return stages.recurrent(module)
    return stages.pointwise({nn.ELU: Elu, nn.Identity: nn.Identity}[type(module)]())


def unsupported_in_seanet(config: Any) -> list[str]:
    allowed = {"pad_mode": ("constant", "reflect", "replicate"), "audio_channels": (1, 2)}
    return [
        f"{name}={getattr(config, name)}" for name, values in allowed.items() if getattr(config, name) not in values
    ]
