"""AcademiCodec's SoundStream training step, written from a description of its procedure.

It runs the generator twice, and the discriminators twice on each signal, with PyTorch's own layers in the default
memory layout. It takes every gradient whether or not its weight is zero, and builds the mel filters at each use. Our
modules hold its weights. Only its quantizer is ours, which takes less time than the original's.
"""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.transforms import MelSpectrogram

from lit_tasks.codec.networks.discriminators import DiscriminatorOutput
from lit_tasks.codec.networks.layers import Conv, Recurrent, Residual, Up
from lit_tasks.codec.networks.seanet import SEANet


class Baseline:
    def __init__(self, generator: SEANet, families: nn.ModuleDict) -> None:
        self._generator, self._families = generator, families
        self._optimizers = [torch.optim.AdamW(part.parameters(), 3e-4, (0.5, 0.9)) for part in (generator, families)]

    def step(self, audio: Tensor, adversarial: bool) -> dict[str, float]:
        """Update both sides, and return the losses as they were before."""
        made, commit = self._generate(audio)
        terms = self._judge(audio, made) | {"reconstruction": self._reconstruction(audio, made), "commit": commit}
        total = terms["reconstruction"] + adversarial * terms["adversarial"] + terms["feature"] + 1000 * commit
        _descend(self._optimizers[0], total)

        again = self._judge(audio, self._generate(audio)[0].detach())
        _descend(self._optimizers[1], adversarial * (again["discriminator"] + 0 * again["feature"]))
        return {f"{name}_loss": term.item() for name, term in terms.items()} | {"loss": total.item()}

    def _generate(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        generator = self._generator
        quantized, commit = generator.quantizer(_through(generator.encoder, audio), generator.shape.codebooks)
        generator.quantizer.update(revive_below=0)
        return _through(generator.decoder, quantized), commit

    def _reconstruction(self, audio: Tensor, made: Tensor) -> Tensor:
        loss, rate = 100 * F.mse_loss(made, audio), self._generator.shape.sample_rate
        for window in (64, 128, 256, 512, 1024):
            with warnings.catch_warnings(action="ignore"):  # some bands are empty
                mel = MelSpectrogram(rate, max(window, 512), window, window // 4, n_mels=64).to(audio.device)
            true, fake = mel(audio), mel(made)
            distance = ((true + 1e-7).log() - (fake + 1e-7).log()).square().mean(-2).sqrt().mean()
            loss = loss + (true - fake).abs().mean() + math.sqrt(window / 2) * distance
        return loss

    def _judge(self, audio: Tensor, made: Tensor) -> dict[str, Tensor]:
        totals: dict[str, Any] = dict.fromkeys(("adversarial", "feature", "discriminator"), 0)
        for family, members in self._families.items():
            share = 1 / len(self._families) / len(members)  # type: ignore[arg-type]
            for member in members.children():
                true, fake = (_output(family, member, signal) for signal in (audio, made))
                pairs = zip(true.features, fake.features, strict=True)
                matching = torch.stack([(a - b).abs().mean() / a.abs().mean() for a, b in pairs]).mean()
                totals["adversarial"] += share * F.relu(1 - fake.logits).mean()
                totals["feature"] += share * (matching + F.mse_loss(fake.logits, true.logits))
                totals["discriminator"] += share * (F.relu(1 - true.logits).mean() + F.relu(1 + fake.logits).mean())
        return totals


def _through(layer: nn.Module, signal: Tensor) -> Tensor:
    match layer:
        case nn.Sequential():
            for part in layer:
                signal = _through(part, signal)
            return signal
        case Conv():
            return F.conv1d(F.pad(signal, (layer.left, layer.right), "reflect"), layer.weight, layer.bias, layer.stride)
        case Up():
            spread = F.conv_transpose1d(signal, layer.weight, layer.bias, layer.ratio)
            return spread[..., layer.left : layer.left + signal.shape[-1] * layer.ratio]
        case Residual():
            return _through(layer.shortcut, signal) + _through(layer.block, signal)
        case Recurrent():
            return signal + layer.lstm(signal.permute(2, 0, 1))[0].permute(1, 2, 0)
    return F.elu(signal)


def _output(family: str, member: Any, audio: Tensor) -> DiscriminatorOutput:
    if family == "stft_disc":
        size = len(member.window)
        spectrum = torch.stft(audio[:, 0], size, size // 4, window=member.window, center=False, return_complex=True)
        signal = torch.stack([spectrum.real, spectrum.imag], 1).transpose(2, 3)
    elif family == "mpd":
        signal = F.pad(audio, (0, -audio.shape[-1] % member.period), "reflect").view(len(audio), 1, -1, member.period)
    else:
        signal = audio
        for _ in range(member.halvings):
            signal = F.avg_pool1d(signal, 4, 2, 2)
    features = []
    for layer in member.convs:
        features.append(signal := F.leaky_relu(_convolved(layer, signal), 0.2))
    logits = _convolved(member.conv_post, signal)
    return DiscriminatorOutput(logits, features if family == "stft_disc" else [*features, logits])


def _convolved(layer: Any, signal: Tensor) -> Tensor:
    convolve = F.conv1d if signal.ndim == 3 else F.conv2d
    return convolve(signal, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
