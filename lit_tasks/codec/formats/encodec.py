"""transformers' EnCodec folder."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch

from lit_tasks.checkpoint import Imported
from lit_tasks.codec.formats import names
from lit_tasks.codec.formats.seanet_files import (
    bandwidths_of,
    describe,
    imported,
    is_seanet,
    renamed,
    require,
    sizes_of,
)
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.errors import UserError, listed
from lit_tasks.files import MARK, check_outputs, is_export, read_text, sample_of, write_bytes, write_text
from lit_tasks.weights import bare_weights


def read(content: dict[str, Any], path: Path, sample_rate: int | None = None) -> Imported | None:
    weights = {names.own_name(key): value for key, value in bare_weights(content).items()}
    if not is_seanet(weights):
        return None
    found, generator = imported(_options(*sizes_of(weights, path), path, sample_rate), weights, path)
    describe(path, generator.shape)
    return found


def _options(sizes: dict[str, Any], codebooks: int, path: Path, rate: int | None) -> dict[str, Any]:
    beside = path.with_name("config.json")
    if not beside.is_file():
        raise UserError(f"{path} needs the config.json that was saved beside it, which says whether it is causal.")
    try:
        config = dict(json.loads(read_text(beside, "config")))
    except (json.JSONDecodeError, TypeError) as error:
        raise UserError(f"{beside} is not a model's config: {error}") from error
    paddings = {theirs: ours for ours, theirs in names.TRANSFORMERS_PADDING.items()}
    unsupported = [
        f"{key}={config[key]}" for key, fixed in names.TRANSFORMERS_FIXED.items() if config.get(key, fixed) != fixed
    ]
    if (padding := config.get("pad_mode", "reflect")) not in paddings:
        unsupported.append(f"pad_mode={padding}")
    if unsupported:
        raise UserError(
            f"{beside} has {listed(unsupported)}. Only models like the 24 kHz mono EnCodec can be imported."
        )
    own_rate = config.get("sampling_rate", 24000)
    if rate not in (None, own_rate):
        raise UserError(f"The sample rate is given as {rate}, and {beside} says {own_rate}.")
    (top,) = bandwidths_of(sizes, own_rate, {codebooks})
    bandwidths = [bandwidth for bandwidth in config.get("target_bandwidths", []) if bandwidth < top]
    style = {"causal": config.get("use_causal_conv", True), "padding": paddings[padding]}
    return sizes | style | {"sample_rate": own_rate, "bandwidths": [*bandwidths, top]}


def write(generator: SEANet, output: Path, checkpoint: Path | None) -> list[Path]:
    shape = generator.shape
    require(shape, "transformers", code_size=None, lstm_layers=max(shape.lstm_layers, 1))
    file = output if output.suffix.lower() == ".safetensors" else output / "model.safetensors"
    beside = file.with_name("config.json")
    check_outputs(output, [file], [checkpoint])
    check_outputs(output, [beside], is_ours=lambda _: is_export(sample_of(file)))
    config = names.TRANSFORMERS_FIXED | {
        "model_type": "encodec",
        "architectures": ["EncodecModel"],
        "sampling_rate": shape.sample_rate,
        "upsampling_ratios": shape.ratios,
        "target_bandwidths": [shape.kbps(count) for count in shape.levels],
        "num_filters": shape.width,
        "hidden_size": shape.latent_size,
        "codebook_size": shape.codebook_size,
        "num_lstm_layers": shape.lstm_layers,
        "use_causal_conv": shape.causal,
        "pad_mode": names.TRANSFORMERS_PADDING[shape.padding],
    }
    weights = renamed(generator.state_dict(), names.transformers_names(generator))
    write_bytes(file, safetensors.torch.save(weights, {"format": "pt", MARK: "{}"}))
    write_text(beside, json.dumps(config, indent=2) + "\n")
    return [file, beside]
