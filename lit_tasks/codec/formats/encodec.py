"""Our SEANet as transformers' EnCodec, which has the same layers in its 24 kHz form."""

from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import Imported
from lit_tasks.codec.formats import names
from lit_tasks.codec.formats.common import (
    Weights,
    bandwidths_of,
    describe,
    imported,
    renamed,
    require,
    sizes_of,
    their_bandwidth,
    their_codebooks,
)
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.errors import UserError

_PADDINGS = {theirs: ours for ours, theirs in names.TRANSFORMERS_PADDING.items()}


def fits_seanet(settings: dict[str, Any]) -> bool:
    usual = all(settings.get(key, fixed) == fixed for key, fixed in names.TRANSFORMERS_FIXED.items())
    return settings["model_type"] == "encodec" and usual and settings.get("pad_mode", "reflect") in list(_PADDINGS)


def read(theirs: Weights, settings: dict[str, Any], path: Path) -> Imported:
    weights = {names.own_name(key): value for key, value in theirs.items()}
    (sizes, codebooks), rate = sizes_of(weights, path), settings.get("sampling_rate", 24000)
    causal, listed = settings.get("use_causal_conv", True), settings.get("target_bandwidths", [])
    if not (type(rate) is int and rate > 0 and type(causal) is bool and _are_numbers(listed)):
        raise UserError(
            f"The config.json of {path} has an impossible sampling_rate, use_causal_conv or target_bandwidths."
        )
    counts = (their_codebooks(bandwidth, rate, sizes["ratios"], sizes["codebook_size"]) for bandwidth in listed)
    bandwidths = bandwidths_of(sizes, rate, {codebooks, *(count for count in counts if count < codebooks)})
    style = {"causal": causal, "padding": _PADDINGS[settings.get("pad_mode", "reflect")]}
    found, generator = imported(sizes | style | {"sample_rate": rate, "bandwidths": bandwidths}, weights, path)
    describe(path, generator.shape)
    return found


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) in (int, float) and 0 < value < 1e6 for value in values)


def described(generator: SEANet) -> tuple[dict[str, Any], Weights]:
    """Return the config and the weights of the same model in transformers."""
    shape = generator.shape
    require(shape, "transformers", code_size=None, lstm_layers=max(shape.lstm_layers, 1))
    levels = sorted({*shape.levels, shape.codebooks})
    config = names.TRANSFORMERS_FIXED | {
        "model_type": "encodec",
        "sampling_rate": shape.sample_rate,
        "upsampling_ratios": shape.ratios,
        "target_bandwidths": [their_bandwidth(shape, count, shape.bits) for count in levels],
        "num_filters": shape.width,
        "hidden_size": shape.latent_size,
        "codebook_size": shape.codebook_size,
        "num_lstm_layers": shape.lstm_layers,
        "use_causal_conv": shape.causal,
        "pad_mode": names.TRANSFORMERS_PADDING[shape.padding],
    }
    return config, renamed(generator.state_dict(), names.transformers_names(generator))
