"""AcademiCodec's SoundStream training step, written from a description of its procedure.

It runs the generator twice, and the discriminators twice on each signal, in the default memory layout. It takes every
gradient whether or not its weight is zero, and builds the mel filters at each use. The generator and its codebook
update are ours, which take less time than the original's.
"""

import copy
import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.transforms import MelSpectrogram

from lit_tasks import Codec
from lit_tasks.codec.discriminators import Verdict


class Baseline:
    """Trains its own copy of a codec's networks."""

    def __init__(self, codec: Codec) -> None:
        self._generator, self._families = copy.deepcopy(codec.generator), copy.deepcopy(codec.discriminators)
        for layer in self._generator.modules():
            if isinstance(layer, torch.nn.LSTM):
                layer.flatten_parameters()  # a copy's lie apart, which would slow cuDNN
        self._optimizers = [
            torch.optim.AdamW(part.parameters(), 3e-4, (0.5, 0.9)) for part in (self._generator, self._families)
        ]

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
        result = self._generator(audio, self._generator.shape.codebooks)
        self._generator.quantizer.update(revive_below=0)
        return result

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
                true, fake = (_verdict(family, member, signal) for signal in (audio, made))
                pairs = zip(true.features, fake.features, strict=True)
                matching = torch.stack([(a - b).abs().mean() / a.abs().mean() for a, b in pairs]).mean()
                totals["adversarial"] += share * F.relu(1 - fake.logits).mean()
                totals["feature"] += share * (matching + F.mse_loss(fake.logits, true.logits))
                totals["discriminator"] += share * (F.relu(1 - true.logits).mean() + F.relu(1 + fake.logits).mean())
        return totals


def _verdict(family: str, member: Any, audio: Tensor) -> Verdict:
    if family == "stft_disc":
        size = len(member.window)
        spectrum = torch.stft(audio[:, 0], size, size // 4, window=member.window, center=False, return_complex=True)
        return member.judge(torch.stack([spectrum.real, spectrum.imag], 1).transpose(2, 3), False)
    if family == "mpd":
        padded = F.pad(audio, (0, -audio.shape[-1] % member.period), "reflect")
        return member.judge(padded.view(len(audio), 1, -1, member.period), True)
    return member(audio)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
