"""transformers' folder of a Mimi, a DAC or an EnCodec."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lit_tasks.checkpoint import Imported
from lit_tasks.codec.blueprint import blueprint_of
from lit_tasks.codec.formats import encodec, names
from lit_tasks.codec.formats.common import Weights, checked, describe, with_new_discriminators
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.codec.networks.discriminators import DiscriminatorConfig
from lit_tasks.codec.networks.published import KINDS, Encodec, PublishedNetwork
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.console import say
from lit_tasks.errors import UserError, listed
from lit_tasks.files import MARK, check_outputs, is_export, read_text, sample_of, write_bytes, write_text
from lit_tasks.weights import bare_weights

# A `MimiModel.state_dict()` has its halves' names before the published ones.
_NESTING = re.compile(r"^(?:en|de)coder\.(?=\w+_(?:seanet|transformer)\.|(?:down|up)sample\.)|_seanet(?=\.)")


def read(
    content: dict[str, Any], path: Path, sample_rate: int | None = None, causal: bool | None = None
) -> Imported | None:
    weights = bare_weights(content)
    if not {"encoder", "quantizer", "decoder"} <= {key.partition(".")[0] for key in weights}:
        return None
    settings = _settings(path)
    if encodec.fits_seanet(settings):
        found = encodec.read(weights, settings, path)
        stated = found.options
    else:
        network = KINDS[settings["model_type"]](settings)
        own = checked(network, _as_published(weights, network), path, "generator.")
        # With `init_from`, the task builds no network of its own first.
        found = with_new_discriminators({"init_from": str(path)}, own)
        found.blueprint = blueprint_of(network, DiscriminatorConfig())
        stated = {"sample_rate": network.shape.sample_rate, "causal": getattr(network.config, "use_causal_conv", False)}
        describe(path, network.shape)
    for name, given in (("sample_rate", sample_rate), ("causal", causal)):
        if given not in (None, stated[name]):
            raise UserError(f"The {name} is given as {given}, and the config.json of {path} says {stated[name]}.")
    return found


def _settings(path: Path) -> dict[str, Any]:
    beside = path.with_name("config.json")
    if not beside.is_file():
        raise UserError(
            f"{path} has no config.json beside it. Mimi, DAC and EnCodec are read from transformers' folders, such as "
            "kyutai/mimi, descript/dac_44khz and facebook/encodec_48khz."
        )
    try:
        config = dict(json.loads(read_text(beside, "config")))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{beside} is not a model's config: {error}") from error
    if (kind := config.setdefault("model_type", "encodec")) not in list(KINDS):
        raise UserError(f"{beside} describes a model of the type {kind!r}. The supported codecs are {listed(KINDS)}.")
    return config


def _as_published(weights: Weights, network: PublishedNetwork) -> Weights:
    """Undo the other ways to save the same model: by its modules' paths, and with or without weight norm folded in."""
    own, renamed = network.state_dict(), {}
    for key, value in weights.items():
        owner, _, leaf = _NESTING.sub("", key).rpartition(".")
        renamed[f"{owner}.{names.TRANSFORMERS_LEAVES.get(leaf, leaf)}"] = value.float()
    for key in own:
        parts = [f"{key.removesuffix('weight')}{names.TRANSFORMERS_LEAVES[leaf]}" for leaf in ("weight_v", "weight_g")]
        if all(part in renamed for part in parts):
            renamed[key] = torch._weight_norm(renamed.pop(parts[0]), renamed.pop(parts[1]))
    return renamed


def write(generator: CodecNetwork, output: Path, checkpoint: Path | None) -> list[Path]:
    if isinstance(generator, SEANet):
        settings, weights = encodec.described(generator)
        twin: PublishedNetwork = Encodec(settings)
    else:
        assert isinstance(generator, PublishedNetwork)
        twin, weights = generator, {key: value.detach().cpu() for key, value in generator.state_dict().items()}
    file = output if output.suffix.lower() == ".safetensors" else output / "model.safetensors"
    config = twin.settings | {"architectures": [f"{twin.title}Model"]}
    texts = {
        file.with_name("config.json"): json.dumps(config, indent=2) + "\n",
        file.with_name("preprocessor_config.json"): twin.preprocessor().to_json_string(),
    }
    check_outputs(output, [file], [checkpoint])
    check_outputs(output, texts, is_ours=lambda _: is_export(sample_of(file)))
    contiguous = {key: value.contiguous() for key, value in weights.items()}
    write_bytes(file, safetensors.torch.save(contiguous, {"format": "pt", MARK: "{}"}))
    for path, text in texts.items():
        write_text(path, text)
    if isinstance(twin, Encodec):
        top = twin.config.target_bandwidths[-1]
        say(f"EncodecModel.encode takes its lowest bandwidth by default. For all codebooks, give it bandwidth={top}.")
    return [file, *texts]
