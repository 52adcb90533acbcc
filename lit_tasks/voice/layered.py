"""The voice network as a chain of layers, for `lightning schedule`: a step of plain flow matching on unpadded clips."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.batches import Batch
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.networks.velocity import Block, VelocityNetwork, modulated
from lit_tasks.voice.versions import MEL_BANDS, SPECTRUM_BINS, SYMBOL_COUNT
from schedule_model import LayeredModel

# Five seconds at 50 Hz, and about as many phonemes as are spoken in them.
_FRAMES, _FRAMES_A_PHONEME = 250, 4


def layered(network: Synthesizer, count: int, length: int | None) -> LayeredModel:
    frames, velocity = 2 * (((length or _FRAMES) + 1) // 2), network.train().velocity
    speech, spectrum = (torch.rand(count, width, frames) for width in (network.size.unit_width, SPECTRUM_BINS))
    mel = torch.randn(count, MEL_BANDS, int(frames * network.version.stretch))
    text = torch.randint(SYMBOL_COUNT, (count, 1 + frames // _FRAMES_A_PHONEME))
    layers: dict[str, nn.Module] = {"conditioning": _Conditioning(network), "embedding": _Embedding(velocity)}
    for number, block in enumerate(velocity.transformer_blocks):
        assert isinstance(block, Block)
        layers[f"block.{number}"] = _Block(block, copy.deepcopy(velocity.rotary_embed))
    return LayeredModel(layers | {"head": _Head(velocity)}, (speech, spectrum, mel, text), mel.mT, _loss)


class _Conditioning(nn.Module):
    def __init__(self, network: Synthesizer) -> None:
        super().__init__()
        # A copy that shares every weight, and lacks the velocity network.
        shared = {id(each): each for each in (*network.children(), *network.parameters(recurse=False))}
        self.network = copy.deepcopy(network, shared)
        del self.network.cfm
        self.time, self.step = network.velocity.time_embed, network.velocity.d_embed

    def forward(self, speech: Tensor, spectrum: Tensor, mel: Tensor, text: Tensor) -> tuple[Tensor, ...]:
        lengths, mel_lengths, text_lengths = (text.new_full((len(text),), x.shape[-1]) for x in (speech, mel, text))
        frames = [mel.shape[2]] * len(mel)
        features, mel = self.network(Batch(speech, spectrum, mel, text, lengths, mel_lengths, text_lengths, frames))
        time = mel.new_full((len(mel),), 0.5)
        return features, mel, F.silu(self.time(time) + self.step(torch.zeros_like(time)))


class _Embedding(nn.Module):
    def __init__(self, velocity: VelocityNetwork) -> None:
        super().__init__()
        self.features, self.inputs = velocity.text_embed, velocity.input_embed

    def forward(self, features: Tensor, mel: Tensor, clock: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.inputs(torch.cat([mel.mT, mel.mT, self.features(features.mT)], 2)).float()
        return hidden, clock.clone()


class _Block(nn.Module):
    def __init__(self, block: Block, rotary: nn.Module) -> None:
        super().__init__()
        self.block, self.rotary = block, rotary

    def forward(self, hidden: Tensor, clock: Tensor) -> tuple[Tensor, Tensor]:
        modulation = self.block.attn_norm(clock)[:, None]
        return self.block(hidden, modulation, self.rotary(hidden.shape[1]), None), clock.clone()


class _Head(nn.Module):
    def __init__(self, velocity: VelocityNetwork) -> None:
        super().__init__()
        self.norm, self.projection = velocity.norm_out, velocity.proj_out

    def forward(self, hidden: Tensor, clock: Tensor) -> Tensor:
        scale, shift = self.norm(clock)[:, None].chunk(2, 2)
        return self.projection(modulated(hidden, shift, scale))


def _loss(velocity: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(velocity.float(), target.float())
