"""GPT-SoVITS's v3 LoRA training step, written from a description of its procedure.

Every padded frame goes through every layer, with PyTorch's own dropout and convolutions and peft's own layers. The
style encoder and the shortcut's targets build graphs that are thrown away, each pass embeds the features anew, and the
gradient's norm is read tensor by tensor. Our modules hold its weights. Only the small frozen encoders and the
embeddings run as ours do, which takes less time than the original's.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.adapters import add_lora
from lit_tasks.voice.batches import Batch
from lit_tasks.voice.flow import Draws
from lit_tasks.voice.networks.layers import frame_mask
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.versions import Size, Version

_DROPOUT = 0.1


class Baseline:
    def __init__(self, base: Path, version: Version, size: Size, device: str) -> None:
        self.network: Any = Synthesizer(version, size)
        self.network.load_state_dict(torch.load(base, weights_only=True)["weight"])
        for layer in self.network.modules():
            if isinstance(layer, nn.Linear):
                layer.__class__ = nn.Linear  # PyTorch's own product
        add_lora(self.network, 32)
        self.network.to(device).ref_enc.requires_grad_()
        trained = [each for each in self.network.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, 1e-4, (0.8, 0.99), 1e-9)
        self._device, self._scaler = device, torch.GradScaler(device, enabled=device == "cuda")

    def step(self, batch: Batch, draws: Draws) -> None:
        with torch.autocast(self._device, enabled=self._device == "cuda"):
            loss = self.loss(batch, draws)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        self.norm = sum(each.grad.norm().item() ** 2 for each in self.network.parameters() if each.grad is not None)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def loss(self, batch: Batch, draws: Draws) -> Tensor:
        features = self._features(batch)
        frames, lengths, time = min(features.shape[2], batch.mel.shape[2]), batch.mel_lengths, draws.time
        features, clean, noise = (each[..., :frames].mT for each in (features, batch.mel, draws.noise))
        starts = (draws.prompt * (2 * lengths / 3)).long()
        prompted = frame_mask(starts, frames).mT
        noisy = (noise + time[:, None, None] * (clean - noise)) * ~prompted
        given = clean * prompted, features, frame_mask(lengths, frames)
        target, step = clean - noise, torch.zeros_like(time)
        if draws.halvings is not None:
            half = torch.exp2(-draws.halvings.float())
            told = half * (draws.halvings < 7)
            first = self._velocity(noisy, *given, time, told).detach()
            second = self._velocity(noisy + half[:, None, None] * first, *given, time + half, told).detach()
            target, step = (first + second) / 2, 2 * half
        items = zip(self._velocity(noisy, *given, time, step), target, starts, lengths, strict=True)
        return torch.stack([F.mse_loss(made[start:end], true[start:end]) for made, true, start, end in items]).mean()

    def _features(self, batch: Batch) -> Tensor:
        network, mask = self.network, frame_mask(batch.lengths, batch.spectrum.shape[2])
        style = network.style(batch.spectrum, mask).detach()
        with torch.autocast(self._device, enabled=False):
            units = network.codebook.embed[network.codes(batch.speech)].repeat_interleave(2, 1).mT
            content = network.enc_p(units, mask, batch.text, frame_mask(batch.text_lengths, batch.text.shape[1]), style)
        x = F.interpolate(network.bridge(content), scale_factor=network.version.stretch, mode="nearest")
        mask, wavenet, width = frame_mask(batch.mel_lengths, x.shape[2]), network.wns1.enc, x.shape[1]
        x, styles = network.wns1.pre(x) * mask, _normed(wavenet.cond_layer, style).split(2 * width, 1)
        total = torch.zeros_like(x)
        for widen, mix, offset in zip(wavenet.in_layers, wavenet.res_skip_layers, styles, strict=True):
            signal, gate = (_normed(widen, x) + offset).chunk(2, 1)
            mixed = _normed(mix, signal.tanh() * gate.sigmoid())
            total = total + mixed[:, -width:]
            if mixed.shape[1] > width:
                x = (x + mixed[:, :width]) * mask
        return network.wns1.proj(total * mask) * mask

    def _velocity(
        self, x: Tensor, prompt: Tensor, features: Tensor, mask: Tensor, time: Tensor, step: Tensor
    ) -> Tensor:
        network = self.network.velocity
        clock = network.time_embed(time) + network.d_embed(step)
        x = network.input_embed(torch.cat([x, prompt, network.text_embed(features)], 2))
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * network.rotary_embed.inv_freq
        for block in network.transformer_blocks:
            x = _block(block, x, clock, angles.repeat_interleave(2, 1), mask)
        scale, shift = network.norm_out(F.silu(clock))[:, None].chunk(2, 2)
        return network.proj_out(_modulated(x, shift, scale))


def _normed(layer: Any, x: Tensor) -> Tensor:
    weight = torch._weight_norm(layer.weight_v, layer.weight_g)
    return F.conv1d(x, weight, layer.bias, padding=weight.shape[2] // 2)


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale) + shift


def _block(block: Any, x: Tensor, clock: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
    shift, scale, gate, ff_shift, ff_scale, ff_gate = block.attn_norm(F.silu(clock))[:, None].chunk(6, 2)
    attention, normed = block.attn, _modulated(x, shift, scale)
    queries, keys, values = attention.to_q(normed), attention.to_k(normed), attention.to_v(normed)
    turned = _rotated(queries, angles), _rotated(keys, angles), values
    queries, keys, values = (each.unflatten(2, (attention.heads, -1)).transpose(1, 2) for each in turned)
    allowed = mask[:, None].expand(-1, attention.heads, x.shape[1], -1)
    mixed = F.scaled_dot_product_attention(queries, keys, values, allowed).transpose(1, 2).flatten(2)
    x = x + gate * F.dropout(attention.to_out[0](mixed), _DROPOUT, block.training).masked_fill(~mask.mT, 0)
    widen, _, narrow = block.ff.ff
    return x + ff_gate * narrow(F.dropout(widen(_modulated(x, ff_shift, ff_scale)), _DROPOUT, block.training))


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, others = x[..., : angles.shape[1]], x[..., angles.shape[1] :]
    quarter_turn = torch.stack([-first[..., 1::2], first[..., ::2]], 3).flatten(2)
    return torch.cat([first * angles.cos() + quarter_turn * angles.sin(), others], 2).to(x.dtype)
