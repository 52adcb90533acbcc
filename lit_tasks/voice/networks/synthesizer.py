"""The whole second stage: from speech features, phonemes and a voice to the features that steer the flow."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.batches import Batch
from lit_tasks.voice.networks.conditioning import Conditioner
from lit_tasks.voice.networks.content import Codebook, ContentEncoder
from lit_tasks.voice.networks.layers import conv, frame_mask, nested
from lit_tasks.voice.networks.style import StyleEncoder
from lit_tasks.voice.networks.velocity import VelocityNetwork
from lit_tasks.voice.versions import MEL_BANDS, Size, Version

_CODEBOOK = "vq.layers.0._codebook"


class Synthesizer(nn.Module):
    def __init__(self, version: Version, size: Size) -> None:
        super().__init__()
        self.version, self.size = version, size
        self.enc_p = ContentEncoder(size)
        self.ref_enc = StyleEncoder(size.style_width, size.feature_width)
        self.ssl_proj = nn.Conv1d(size.unit_width, size.unit_width, 2, stride=2)
        self.quantizer = nested(_CODEBOOK, Codebook(size.codes, size.unit_width))
        self.bridge = nn.Sequential(conv(size.content_width, size.feature_width), nn.LeakyReLU(0.01))
        self.wns1 = Conditioner(size.feature_width, size.wavenet_layers)
        self.linear_mel = conv(size.feature_width, MEL_BANDS)  # in the weight files, and never called
        self.cfm = nested("estimator", VelocityNetwork(size))

    @property
    def velocity(self) -> VelocityNetwork:
        return cast(VelocityNetwork, self.cfm[0])

    @property
    def codebook(self) -> Codebook:
        return cast(Codebook, self.quantizer.get_submodule(_CODEBOOK))

    def codes(self, speech: Tensor) -> Tensor:
        """Turn [batch, width, frames] of speech features into half as many codes."""
        with torch.autocast(speech.device.type, enabled=False), torch.no_grad():
            return self.codebook(self.ssl_proj(speech.float()).mT)

    def style(self, spectrum: Tensor, mask: Tensor | None = None) -> Tensor:
        with torch.autocast(spectrum.device.type, enabled=False):
            return self.ref_enc(spectrum, _all_of(spectrum) if mask is None else mask)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a batch's features and mel, cut to one length."""
        mask = frame_mask(batch.lengths, batch.spectrum.shape[2])
        style = self.style(batch.spectrum, mask)
        text_mask = frame_mask(batch.text_lengths, batch.text.shape[1])
        content = self._content(self.codes(batch.speech), mask, batch.text, text_mask, style)
        features = self._features(content, batch.mel_lengths, style)
        frames = min(features.shape[2], batch.mel.shape[2])
        return features[..., :frames], batch.mel[..., :frames]

    def utterance(self, codes: Tensor, text: Tensor, style: Tensor, speed: float = 1.0) -> Tensor:
        """Return the features of [1, codes] and [1, phonemes], with no padding."""
        count = codes.shape[1]
        content = self._content(codes, _all_of(codes.repeat(1, 2)), text, _all_of(text), style)
        length = int(self.version.frames_per_code * count / speed) + (speed != 1)
        if speed != 1:
            content = F.interpolate(content, int(2 * count / speed) + 1, mode="linear")
        return self._features(content, torch.full((1,), length, device=codes.device), style)

    def _content(self, codes: Tensor, mask: Tensor, text: Tensor, text_mask: Tensor, style: Tensor) -> Tensor:
        with torch.autocast(codes.device.type, enabled=False):
            units = self.codebook.embed[codes][:, :, None].expand(-1, -1, 2, -1).flatten(1, 2).mT
            return self.enc_p(units, mask, text, text_mask, style)

    def _features(self, content: Tensor, lengths: Tensor, style: Tensor) -> Tensor:
        # Given a size in the place of the factor, interpolate picks other frames.
        stretched = F.interpolate(self.bridge(content), scale_factor=self.version.stretch, mode="nearest")
        return self.wns1(stretched, frame_mask(lengths, stretched.shape[2]), style)

    @torch.no_grad()
    def start_from_nothing(self, speech: Tensor) -> None:
        """Prepare to train with no base. A unit is then a cluster of [frames, width], averaged in pairs."""
        self.ssl_proj.weight.copy_(torch.eye(self.size.unit_width)[..., None] / 2)
        nn.init.zeros_(cast(Tensor, self.ssl_proj.bias))
        self.codebook.fit(self.ssl_proj(speech.T[None])[0].T.contiguous())
        self.velocity.start_as_identity()


def _all_of(x: Tensor) -> Tensor:
    return torch.ones(len(x), 1, x.shape[-1], dtype=torch.bool, device=x.device)
