"""Flow matching with shortcuts: the loss and the sampler. Mels and features are [batch, channels, frames]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.voice.networks.layers import frame_mask
from lit_tasks.voice.networks.velocity import INPUT_REACH, VelocityNetwork

SHORTCUT_SHARE = 0.3
_FINEST_HALVING = 7
# Makes the features as large as the positions that the velocity network adds to them.
_GUIDE_GAIN = 4


class Draws(NamedTuple):
    """The random numbers of one loss, for each item.

    Attributes:
        prompt: The prompt's share of the longest allowed, which is two thirds of the clip.
        halvings: For the shortcut branch, k of the step 2 ** -k. None chooses plain flow matching.
    """

    prompt: Tensor
    time: Tensor
    noise: Tensor
    halvings: Tensor | None = None


def random_draws(mel: Tensor, shortcut: bool) -> Draws:
    count, device = len(mel), mel.device
    draws = Draws(torch.rand(count, device=device), torch.rand(count, device=device), torch.randn_like(mel))
    return (
        draws._replace(halvings=torch.randint(2, _FINEST_HALVING + 1, (count,), device=device)) if shortcut else draws
    )


def fixed_draws(mel: Tensor, seed: int) -> Draws:
    """Spread the items evenly over the flow's time, with numbers that are the same on every device."""
    count, generator = len(mel), torch.Generator().manual_seed(seed)
    prompt, offset = torch.rand(2, count, generator=generator)
    parts = prompt, (torch.arange(count) + offset) / count, torch.randn(mel.shape, generator=generator)
    return Draws(*(part.to(mel.device) for part in parts))


class Attempt(NamedTuple):
    """A prediction and its target as [batch, frames, bands], and which frames count as [batch, frames, 1]."""

    prediction: Tensor
    target: Tensor
    scored: Tensor

    def loss(self) -> Tensor:
        """Items weigh the same, whatever their length."""
        errors = torch.where(self.scored, self.prediction - self.target, 0).square()
        return (errors.mean(2).sum(1) / self.scored.sum((1, 2))).mean()


def attempt(
    network: VelocityNetwork, features: Tensor, mel: Tensor, lengths: Tensor, frames: Sequence[int], draws: Draws
) -> Attempt:
    clean, noise, time = mel.mT, draws.noise.mT, draws.time
    prompted = frame_mask((draws.prompt * (2 * lengths / 3)).long(), mel.shape[2]).mT
    noisy = (noise + time[:, None, None] * (clean - noise)).masked_fill(prompted, 0)
    given = clean * prompted, network.text_embed(features.mT), lengths, frames
    if draws.halvings is None:
        target, step = clean - noise, torch.zeros_like(time)
    else:
        half = torch.exp2(-draws.halvings.float())
        told = half.masked_fill(draws.halvings == _FINEST_HALVING, 0)
        # Autocast would keep the weights that it casts here, cut off from their gradients, for the pass below.
        with torch.no_grad(), _without_cast_cache(mel.device.type):
            first = network(noisy, *given, time, told, reach=INPUT_REACH)
            second = network(noisy + half[:, None, None] * first, *given, time + half, told)
        target, step = (first + second) / 2, 2 * half
    return Attempt(network(noisy, *given, time, step), target, frame_mask(lengths, mel.shape[2]).mT & ~prompted)


def guide_loss(features: Tensor, mel: Tensor, lengths: Tensor) -> Tensor:
    """Ask the features to sketch the mel. From a random start, the flow alone is slow to notice the content."""
    sketch = F.interpolate(mel.mT, features.shape[1], mode="linear").mT
    mask = frame_mask(lengths, mel.shape[2])
    return ((features.float() / _GUIDE_GAIN - sketch).abs().mean(1, True) * mask).sum() / mask.sum()


def _without_cast_cache(device: str) -> torch.autocast:
    return torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False)


@torch.no_grad()
def sample(
    network: VelocityNetwork, features: Tensor, prompt: Tensor, noise: Tensor, steps: int, guidance: float = 0.0
) -> Tensor:
    """Carry one item's noise to a mel in Euler steps. The frames of the prompt come back as zeros."""
    frames, known = features.shape[2], prompt.shape[2]
    x, padded = noise.mT.clone(), torch.zeros_like(noise.mT)
    x[:, :known], padded[:, :known] = 0, prompt.mT
    if guidance:
        features, padded = (torch.cat([each, torch.zeros_like(each)]) for each in (features, padded))
    count, embedded = len(features), network.text_embed(features.mT)
    lengths, step = torch.full((count,), frames, device=x.device), torch.full((count,), 1 / steps, device=x.device)
    for index in range(steps):
        velocity = network(x.expand(count, -1, -1), padded, embedded, lengths, [frames] * count, index * step, step)
        x += (velocity[:1] + guidance * (velocity[:1] - velocity[-1:])) / steps
        x[:, :known] = 0
    return x.mT
