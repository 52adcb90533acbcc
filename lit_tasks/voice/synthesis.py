"""Say a recording's content again in the voice of a reference clip."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torchaudio
from torch import Tensor

from lit_tasks.media.audio import fitted
from lit_tasks.voice import flow, spectra
from lit_tasks.voice.batches import Clip
from lit_tasks.voice.encoder import SpeechEncoder, at_encoder_rate, encoder_input
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.versions import MEL_BANDS, STORED_HOP, STORED_RATE

# The original appends this pause to the reference, meaning 0.3 s and getting 0.6.
_PAUSE = 9600
# Four codes make a whole number of mel frames in both versions, so passages of such blocks join without drift.
_BLOCK = 8 * STORED_HOP
# The encoders attend over a whole passage, and were trained on clips of up to 20 s.
_SHORTEST_PASSAGE, _LONGEST_PASSAGE = 62, 125
# What the speech encoder's window sees beyond its last hop.
_OVERHANG = 160


class Utterance(NamedTuple):
    """A recording at 32 kHz, and its phoneme ids."""

    wave: Tensor
    text: Tensor


class Prompt(NamedTuple):
    """A voice, and the end of a clip in it, from which the next frames are continued."""

    style: Tensor
    features: Tensor
    mel: Tensor


class Sampling(NamedTuple):
    steps: int
    guidance: float = 0.0
    speed: float = 1.0
    seed: int = 0


def prompt_from_clip(network: Synthesizer, clip: Clip) -> Prompt:
    style = network.style(clip.spectrum[None])
    features = network.utterance(network.codes(clip.speech[None]), clip.text[None], style)
    end = min(features.shape[2], clip.mel.shape[1])
    kept = slice(max(end - network.version.prompt_cap, 0), end)
    return Prompt(style, features[..., kept], clip.mel[None, :, kept])


def prompt_from_recording(network: Synthesizer, encoder: SpeechEncoder, reference: Utterance) -> Prompt:
    return prompt_from_clip(network, clip_from_recording(network, encoder, reference))


def clip_from_recording(network: Synthesizer, encoder: Callable[[np.ndarray], Tensor], reference: Utterance) -> Clip:
    """Read a reference as the original's synthesis does, which is not as its training does."""
    wave, version = reference.wave.cpu(), network.version
    speech = encoder(np.pad(at_encoder_rate(wave.numpy()), (0, _PAUSE)))
    with torch.autocast("cpu", enabled=False):
        mel = spectra.mel(torchaudio.functional.resample(wave, STORED_RATE, version.mel_rate), version)
    clip = Clip(speech, spectra.spectrum(wave / wave.abs().max().clamp(1, 2)), mel, reference.text)
    return clip.to(speech.device)


def continue_from(network: Synthesizer, prompt: Prompt, features: Tensor, sampling: Sampling) -> Tensor:
    """Return the mel [bands, frames] of any length of features, each window prompted by the one before."""
    known, generator = prompt.mel.shape[2], torch.Generator().manual_seed(sampling.seed)
    before, heard, parts = prompt.features, prompt.mel, []
    for piece in features.split(network.version.window - known, 2):
        joined = torch.cat([before, piece], 2)
        noise = torch.randn(1, MEL_BANDS, joined.shape[2], generator=generator).to(features.device)
        mel = flow.sample(network.velocity, joined, heard, noise, sampling.steps, sampling.guidance)
        parts.append(mel[..., before.shape[2] :])
        before, heard = piece[..., -known:], parts[-1][..., -known:]
    return torch.cat(parts, 2)[0]


def resynthesise(network: Synthesizer, reference: Clip, target: Clip, sampling: Sampling) -> Tensor:
    """Return the mel of one prepared clip in the voice of another."""
    prompt = prompt_from_clip(network, reference)
    features = network.utterance(network.codes(target.speech[None]), target.text[None], prompt.style)
    return continue_from(network, prompt, features, sampling)


def convert(
    network: Synthesizer, encoder: SpeechEncoder, prompt: Prompt, target: Utterance, sampling: Sampling
) -> Tensor:
    """Return the mel of a recording in the prompt's voice. At speed 1, it covers the whole recording."""
    wave = target.wave.cpu().numpy()
    samples = encoder_input(fitted(wave, -(-len(wave) // _BLOCK) * _BLOCK + _OVERHANG))
    features = [
        network.utterance(
            network.codes(encoder(samples[start // 2 : (stop + _OVERHANG) // 2])[None]),
            target.text[None],
            prompt.style,
            sampling.speed,
        )
        for start, stop in passages(wave)
    ]
    return continue_from(network, prompt, torch.cat(features, 2), sampling)


def passages(wave: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cut a recording at its quietest moments into spans of whole blocks, of at most 20 s."""
    start, blocks = 0, -(-len(wave) // _BLOCK)
    while start < blocks:
        stop = blocks
        if blocks - start > _LONGEST_PASSAGE:
            cuts = range(start + _SHORTEST_PASSAGE, min(start + _LONGEST_PASSAGE, blocks - _SHORTEST_PASSAGE) + 1)
            stop = min(cuts, key=lambda cut: float(np.square(wave[cut * _BLOCK - _BLOCK // 2 :][:_BLOCK]).sum()))
        yield start * _BLOCK, stop * _BLOCK
        start = stop
