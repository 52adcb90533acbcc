"""The diffusion transformer that predicts the flow's velocity. Tensors here are [batch, frames, channels]."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_tasks.products import Linear, linear
from lit_tasks.voice.networks.layers import Dropout, conv, frame_mask, join_heads, nested, split_heads
from lit_tasks.voice.versions import MEL_BANDS, Size

# How far the two position convolutions carry a frame.
INPUT_REACH = 30
_LAST_POSITION = 4095
# The padded frames that another pass through the blocks must save to pay for itself. An accelerator needs larger work.
_WORTH_A_PASS = {"cpu": 64}
_WORTH_A_PASS_ELSEWHERE = 2048
_CONSTANT_CHANNEL = 12


class VelocityNetwork(nn.Module):
    """
    Attributes:
        recompute: Keep only each block's input for the backward pass, and compute the rest again there.
        whole_batches: Never run clips of different lengths apart, so that any batch takes the same calls.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.width
        self.time_embed, self.d_embed = _ScalarEmbedding(width), _ScalarEmbedding(width)
        self.text_embed = _FeatureEmbedding(size.feature_width, size.feature_blocks)
        self.input_embed = _InputEmbedding(2 * MEL_BANDS + size.feature_width, width)
        self.rotary_embed = _Rotary(width // size.heads)
        self.transformer_blocks = nn.ModuleList(Block(width, size.heads) for _ in range(size.blocks))
        self.norm_out = nested("linear", nn.Linear(width, 2 * width))
        self.proj_out = nn.Linear(width, MEL_BANDS)
        self.recompute = self.whole_batches = False

    def forward(
        self,
        x: Tensor,
        prompt: Tensor,
        features: Tensor,
        lengths: Tensor,
        frames: Sequence[int],
        time: Tensor,
        step: Tensor,
        reach: int = 0,
    ) -> Tensor:
        """
        Args:
            x: The noisy mel.
            prompt: The clean mel on the prompt's frames, and zero elsewhere.
            features: What `text_embed` returned, which several calls can share.
            lengths: Each item's frames.
            frames: The same on the host, so that nothing waits for the device.
            time: Each item's place in the flow.
            step: Each item's step size.
            reach: How many frames past an item's end must be right. Later ones are arbitrary.
        """
        clock = F.silu(self.time_embed(time) + self.d_embed(step))
        hidden = self.input_embed(torch.cat([x, prompt, features], 2)).float()
        modulations = [block.get_submodule("attn_norm")(clock)[:, None] for block in self.transformer_blocks]
        total, outputs = x.shape[1], []
        worth = _WORTH_A_PASS.get(x.device.type, _WORTH_A_PASS_ELSEWHERE)
        for group in [slice(None)] if self.whole_batches else similar_lengths(frames, worth):
            longest = min(max(frames[group]), total)
            part = hidden[group, : longest + reach]
            even = min(frames[group]) >= part.shape[1]
            mask = None if even else frame_mask(lengths[group], part.shape[1])
            turns = self.rotary_embed(part.shape[1])
            for block, modulation in zip(self.transformer_blocks, modulations, strict=True):
                if self.recompute and torch.is_grad_enabled():
                    part = checkpoint(block, part, modulation[group], turns, mask, use_reentrant=False)
                else:
                    part = block(part, modulation[group], turns, mask)
            outputs.append(F.pad(part, (0, 0, 0, total - part.shape[1])))
        scale, shift = self.norm_out(clock)[:, None].chunk(2, 2)
        return self.proj_out(modulated(torch.cat(outputs), shift, scale)).float()

    def start_as_identity(self) -> None:
        """Close every gate, and answer with the input negated, which is most of the right answer."""
        for name, parameter in self.named_parameters():
            if "attn_norm" in name or name.startswith(("norm_out", "proj_out", "input_embed.conv_pos_embed.conv1d.2")):
                nn.init.zeros_(parameter)
        # The input gets channels of its own. A few large constant ones keep the last norm from rescaling each frame.
        into, width = self.input_embed.proj, self.proj_out.in_features
        constants = width // 48
        for own in (slice(MEL_BANDS), slice(-constants, None)):
            into.weight[own], into.bias[own] = 0, 0
        into.weight[:MEL_BANDS, :MEL_BANDS] = torch.eye(MEL_BANDS)
        into.bias[-constants:] = _CONSTANT_CHANNEL * (-1) ** torch.arange(constants)
        spread = ((constants * _CONSTANT_CHANNEL**2 + MEL_BANDS) / width) ** 0.5
        self.proj_out.weight[:, :MEL_BANDS] = -spread * torch.eye(MEL_BANDS)


def similar_lengths(frames: Sequence[int], worth: int) -> list[slice]:
    """Cut a batch, longest first, wherever running the rest apart saves at least `worth` padded frames."""
    starts = [0]
    for item in range(1, len(frames)):
        if (frames[starts[-1]] - max(frames[item:])) * (len(frames) - item) >= worth:
            starts.append(item)
    return [slice(*ends) for ends in pairwise([*starts, len(frames)])]


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[2:], eps=1e-6), 1 + scale)


def _frequencies(count: int, period: int, device: torch.device | None = None) -> Tensor:
    return 10_000 ** (-torch.arange(count, device=device) / period)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_norm = nested("linear", Linear(width, 6 * width))
        self.attn = _Attention(width, heads)
        widen = nn.Sequential(Linear(width, 2 * width), nn.GELU("tanh"))
        self.ff = nested("ff", nn.Sequential(widen, Dropout(inplace=True), Linear(2 * width, width)))

    def forward(self, x: Tensor, modulation: Tensor, turns: Tensor, mask: Tensor | None) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation.chunk(6, 2)
        x = torch.addcmul(x, gate, self.attn(modulated(x, shift, scale), turns, mask))
        return torch.addcmul(x, ff_gate, self.ff(modulated(x, ff_shift, ff_scale)))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q, self.to_k, self.to_v = (Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(Linear(width, width), Dropout(inplace=True))

    def forward(self, x: Tensor, turns: Tensor, mask: Tensor | None) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # once, and not in each of six products
        rows = x.flatten(0, 1)  # changing a view in place would cost a copy in the backward pass
        queries, keys, values = (_projected(layer, rows) for layer in (self.to_q, self.to_k, self.to_v))
        turned = (_Turn.apply(queries, turns), _Turn.apply(keys, turns), values)
        queries, keys, values = (split_heads(each.view(x.shape), self.heads) for each in turned)
        mixed = F.scaled_dot_product_attention(queries, keys, values, None if mask is None else mask[:, None])
        projection, dropout = self.to_out
        output = dropout(_projected(projection, join_heads(mixed).flatten(0, 1))).view(x.shape)
        return output if mask is None else output * mask.mT


def _projected(layer: Any, rows: Tensor) -> Tensor:
    """Apply a linear layer. If peft has adapted it, add the adapter's part in place, which spares three tensors."""
    if isinstance(layer, nn.Linear) or layer.merged or layer.disable_adapters:
        return layer(rows)
    output, narrow = layer.base_layer(rows), linear(rows, layer.lora_A["default"].weight, None)
    widen = layer.lora_B["default"].weight.to(output.dtype)
    return output.addmm_(narrow, widen.T, alpha=layer.scaling["default"])


class _Rotary(nn.Module):
    inv_freq: Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        # Saved, because the published weights were trained with these values as their files round them.
        self.register_buffer("inv_freq", _frequencies(head_width // 2, head_width // 2))

    def forward(self, frames: int) -> Tensor:
        """Return what each channel of a pair takes of itself, and of the other."""
        angles = torch.arange(frames, device=self.inv_freq.device)[:, None] * self.inv_freq
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([cos, cos, -sin, sin], 2).unflatten(2, (2, 2)).movedim(2, 0).flatten(2)


class _Turn(torch.autograd.Function):
    """Rotate the first head alone, as the published weights expect. Autograd would take three times the operators."""

    @staticmethod
    def forward(context: Any, rows: Tensor, turns: Tensor) -> Tensor:
        context.save_for_backward(turns)
        context.mark_dirty(rows)
        return _turn_in_place(rows, turns, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _turn_in_place(gradient.clone(), context.saved_tensors[0], -1), None


def _turn_in_place(rows: Tensor, turns: Tensor, direction: int) -> Tensor:
    own, other = turns
    first = rows[:, : own.shape[1]].unflatten(0, (-1, len(own)))
    swapped = first.unflatten(2, (-1, 2)).flip(3).flatten(2)
    torch.add(first * own, swapped * other, alpha=direction, out=first)
    return rows


class _ScalarEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.time_mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, value: Tensor) -> Tensor:
        angles = 1000 * value[:, None] * _frequencies(128, 127, value.device)
        return self.time_mlp(torch.cat([angles.sin(), angles.cos()], 1))


class _FeatureEmbedding(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.text_blocks = nn.Sequential(*(_ConvNeXtBlock(width) for _ in range(blocks)))

    def forward(self, features: Tensor) -> Tensor:
        _, frames, width = features.shape
        positions = torch.arange(frames, device=features.device).clamp(max=_LAST_POSITION)
        angles = positions[:, None] * _frequencies(width // 2, width // 2, features.device)
        return self.text_blocks(features + torch.cat([angles.cos(), angles.sin()], 1))


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = conv(width, width, 7, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = Linear(width, 2 * width)
        self.grn = _ResponseNorm(2 * width)
        self.pwconv2 = Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.pwconv2(self.grn(F.gelu(self.pwconv1(self.norm(self.dwconv(x.mT).mT)))))


class _ResponseNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.zeros(1, 1, width)), nn.Parameter(torch.zeros(1, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        energy = torch.linalg.vector_norm(x.float(), dim=1, keepdim=True)  # over the padding too
        return torch.addcmul(self.beta, x, 1 + self.gamma * energy / (energy.mean(2, keepdim=True) + 1e-6))


class _InputEmbedding(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, width)
        first, second = (conv(width, width, INPUT_REACH + 1, groups=16) for _ in range(2))
        self.conv_pos_embed = nested("conv1d", nn.Sequential(first, nn.Mish(), second, nn.Mish()))

    def forward(self, x: Tensor) -> Tensor:
        x = self.proj(x)
        return x + self.conv_pos_embed(x.mT).mT
