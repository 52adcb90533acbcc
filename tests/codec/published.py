"""Tiny models of transformers' own classes, with random weights, and what those classes compute."""

import functools

import torch
import torch.nn.functional as F
import transformers

SEANET = {"num_filters": 4, "hidden_size": 8, "codebook_size": 16, "sampling_rate": 8000}
MIMI = SEANET | {"upsampling_ratios": [5, 4, 4], "num_quantizers": 4, "codebook_dim": 4, "upsample_groups": 8}
MIMI |= {"vector_quantization_hidden_dimension": 4, "num_hidden_layers": 2, "intermediate_size": 8}
MIMI |= {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 5}
# Attention must matter to the result, which at the usual start it barely does.
MIMI |= {"layer_scale_initial_scale": 1.0, "initializer_range": 0.5}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "downsampling_ratios": [2, 5, 8], "n_codebooks": 4}
DAC |= {"codebook_size": 16, "codebook_dim": 3, "sampling_rate": 8000}
ENCODEC = SEANET | {"upsampling_ratios": [5, 4, 4], "target_bandwidths": [0.8, 1.6], "use_causal_conv": False}
CHUNKED = {
    "audio_channels": 2,
    "normalize": True,
    "norm_type": "time_group_norm",
    "chunk_length_s": 0.1,
    "overlap": 0.05,
}
SETTINGS = {
    "mimi": ("Mimi", MIMI),
    "dac": ("Dac", DAC),
    "encodec-32k": ("Encodec", ENCODEC | {"use_conv_shortcut": False}),
    "encodec-48k": ("Encodec", ENCODEC | CHUNKED),
}
# The published settings, where they are not their class's defaults.
FULL_SIZE = {
    "dac-16k": ("Dac", {"downsampling_ratios": [2, 4, 5, 8], "n_codebooks": 12}),
    "dac-44k": ("Dac", {"sampling_rate": 44100}),
    "encodec-32k": (
        "Encodec",
        {"sampling_rate": 32000, "upsampling_ratios": [8, 5, 4, 4], "num_filters": 64, "codebook_size": 2048}
        | {"target_bandwidths": [2.2], "use_causal_conv": False, "use_conv_shortcut": False},
    ),
    "encodec-48k": (
        "Encodec",
        {"sampling_rate": 48000, "target_bandwidths": [3.0, 6.0, 12.0, 24.0], "use_causal_conv": False}
        | CHUNKED
        | {"chunk_length_s": 1.0, "overlap": 0.01},
    ),
}


def noise(model, length, rows=2, seed=0):
    channels = getattr(model.config, "audio_channels", 1)
    return torch.randn(rows, channels, length, generator=torch.Generator().manual_seed(seed)) / 4


@torch.no_grad()
def randomised(title, settings):
    """Return a model whose codes vary with its input."""
    torch.manual_seed(0)
    model = getattr(transformers, f"{title}Model")(getattr(transformers, f"{title}Config")(**settings)).eval()
    for name, tensor in model.state_dict().items():
        if title == "Dac" and tensor.ndim == 3 and name.endswith("weight"):
            tensor.normal_(0, 0.7 / tensor[0].numel() ** 0.5)
        elif name.endswith("cluster_usage"):
            tensor.uniform_(0.5, 2)
        elif name.endswith(("embed_sum", "codebook.weight")):
            tensor.normal_()
    if title == "Encodec":
        latents = model.encoder(noise(model, 4000, 1) * (4 if model.config.normalize else 1))[0].T
        for place, layer in enumerate(model.quantizer.layers):
            layer.codebook.embed.normal_().mul_(latents.std(0)).add_(0 if place else latents.mean(0))
    return model


@functools.cache
def tiny_model(kind):
    return randomised(*SETTINGS[kind])


@torch.no_grad()
def coded_by(model, audio):
    """Return the class's codes [B, codebooks, frames], with all codebooks, and the audio that it makes of them."""
    length = audio.shape[-1]
    if model.config.model_type == "mimi":
        codes = model.encode(audio).audio_codes
        return codes, model.decode(codes).audio_values[..., :length]
    if model.config.model_type == "dac":
        codes = model.encode(F.pad(audio, (0, -length % model.config.hop_length))).audio_codes
        heard = model.decode(audio_codes=codes).audio_values[:, None, :length]
        return codes, F.pad(heard, (0, length - heard.shape[-1]))
    chunks, scales, padding = model.encode(audio, bandwidth=model.config.target_bandwidths[-1], return_dict=False)
    codes = torch.cat(list(chunks), -1)
    heard = model.decode(chunks, scales, last_frame_pad_length=padding).audio_values
    return codes[..., : codes.shape[-1] - padding], heard[..., :length]
