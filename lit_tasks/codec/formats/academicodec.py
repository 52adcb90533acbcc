"""AcademiCodec's best_N.pth, with the generator, and its latest.pth, with all that resuming needs."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import nn

from lit_tasks import recipes
from lit_tasks.checkpoint import Imported, own_entry, read_checkpoint
from lit_tasks.codec.formats import names
from lit_tasks.codec.formats.common import (
    Weights,
    bandwidths_of,
    checked,
    describe,
    imported,
    is_seanet,
    renamed,
    require,
    sizes_of,
    their_bandwidth,
)
from lit_tasks.codec.networks.architecture import Architecture, doublings
from lit_tasks.codec.networks.discriminators import DiscriminatorConfig, make_discriminators
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.codec.options import TUNING_LR, Options
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import check_outputs, is_export, sample_of
from lit_tasks.training import private
from lit_tasks.weights import bare_weights, write_export

_RECIPES = ("soundstream-24k-240d", "encodec-24k-240d", "encodec-16k-320d", "encodec-24k-32d")
# The SoundStream script ignored its flags and always trained at these; the Encodec script never built so many.
_SOUNDSTREAM_CODEBOOKS = {15: 7, 20: 10}
_LATEST = "latest.pth"
# The encodec package has the same keys as AcademiCodec, and only these tell its causal model apart.
_ENCODEC_24KHZ = {"ratios": [8, 5, 4, 2], "width": 32, "latent_size": 128, "codebook_size": 1024, "lstm_layers": 2}


class Networks(NamedTuple):
    generator: SEANet
    discriminators: nn.ModuleDict
    discriminator_config: DiscriminatorConfig


def read(
    content: dict[str, Any], path: Path, sample_rate: int | None = None, causal: bool | None = None
) -> Imported | None:
    """From a latest.pth, the codec resumes with its step, discriminators and optimizers."""
    resumable = isinstance(content.get("soundstream"), dict)
    theirs = bare_weights(content["soundstream"] if resumable else content)
    weights = {names.own_name(key): value for key, value in theirs.items()}
    if not is_seanet(weights) or not any(".model." in key for key in theirs):
        return None
    if "encoder.0.weight_v" not in weights or not any(".shortcut." in key for key in weights):
        raise UserError(
            f"{path} is an EnCodec with group norm or identity shortcuts, and does not store its settings. Import "
            "transformers' folder of it, such as facebook/encodec_48khz or facebook/encodec_32khz."
        )
    sizes, codebooks = sizes_of(weights, path)
    ours = resumable or is_export(sample_of(path))
    if causal is None and sizes == _ENCODEC_24KHZ and not ours:
        causal, sample_rate = True, sample_rate or 24000
        say(f"{path} has the sizes of the encodec package's 24 kHz model, so it is read as causal.")
    elif causal is None and (sizes["width"], sizes["latent_size"]) != (32, 512) and not ours:
        say(
            f"Warning: {path} does not have AcademiCodec's sizes, and does not store whether it is causal. It is read "
            "as not causal. If the encodec package trained it, give --causal true, or --model.causal true."
        )
    options = _recipe_options(sizes, codebooks, path, sample_rate) | {"causal": bool(causal), "padding": "reflect"}
    rates = _optimizer_options(content) if resumable else {"lr": TUNING_LR}
    found, generator = imported(options | rates, weights, path)
    if not resumable:
        describe(path, generator.shape)
        return found
    with torch.device("meta"):
        discriminators = make_discriminators(DiscriminatorConfig())
    for family, members in discriminators.items():
        found.weights |= checked(members, _family_weights(content, family, path), path, f"discriminators.{family}.")
    sides = (("optimizer_g", generator), ("optimizer_d", discriminators))
    found.optimizer_states = [_moments(content, name, part, path) for name, part in sides]
    found.epochs = int(content.get("epoch", -1)) + 1
    found.steps = max((int(state["step"]) for state in found.optimizer_states[0]["state"].values()), default=0)
    describe(path, generator.shape, f"at step {found.steps}, with the '{options['losses']}' losses")
    return found


def _family_weights(content: dict[str, Any], family: str, path: Path) -> Weights:
    if not isinstance(content.get(family), dict):
        raise UserError(f"{path} has no '{family}', which a latest.pth holds.")
    return {names.own_name(k): v for k, v in bare_weights(content[family]).items() if not k.endswith(".window")}


def _recipe_options(sizes: dict[str, Any], codebooks: int, path: Path, rate: int | None) -> dict[str, Any]:
    if rate is None:
        raise UserError(
            f"{path} does not store its sample rate, which is 16000 or 24000 in AcademiCodec's recipes. Give it as "
            "--sample_rate of `lightning import`, or as --model.sample_rate beside --model.init_from."
        )
    published = {name: yaml.safe_load(recipes.text(name))["model"]["init_args"] for name in _RECIPES}
    for options in published.values():
        given = Architecture(options["sample_rate"], options["ratios"], options["bandwidths"])
        same = (given.sample_rate, list(given.ratios), given.codebooks) == (rate, sizes["ratios"], codebooks)
        if same and options["losses"] == "encodec" and sizes["codebook_size"] == given.codebook_size:
            return options | sizes
    from_soundstream = codebooks in _SOUNDSTREAM_CODEBOOKS
    levels = {_SOUNDSTREAM_CODEBOOKS[codebooks], codebooks} if from_soundstream else doublings(codebooks)
    options = published["soundstream-24k-240d" if from_soundstream else "encodec-24k-240d"]
    return options | sizes | {"sample_rate": rate, "bandwidths": bandwidths_of(sizes, rate, levels)}


def _optimizer_options(content: dict[str, Any]) -> dict[str, Any]:
    group: dict[str, Any] = next(iter((content.get("optimizer_g") or {}).get("param_groups", [])), {})
    found = {
        "lr": group.get("initial_lr"),
        "betas": list(group.get("betas", ())) or None,
        "weight_decay": group.get("weight_decay"),
        "lr_decay": (content.get("lr_scheduler_g") or {}).get("gamma"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _moments(content: dict[str, Any], name: str, module: nn.Module, path: Path) -> dict[str, Any]:
    """Our parameters are in the same order as AcademiCodec's."""
    shapes = dict(enumerate(parameter.shape for parameter in module.parameters()))
    state = (content.get(name) or {}).get("state")
    if state is None or any(moments["exp_avg"].shape != shapes.get(place) for place, moments in state.items()):
        raise UserError(f"'{name}' is missing from {path}, or does not fit its weights.")
    return {"state": state}


def write(networks: Networks, options: Options, output: Path, checkpoint: Path | None, plain_keys: bool) -> list[Path]:
    generator = networks.generator
    require(generator.shape, "AcademiCodec", code_size=None, causal=False, padding="reflect", lstm_layers=2)
    prefix, saved = "" if plain_keys else "module.", None if checkpoint is None else read_checkpoint(checkpoint)
    weights = renamed(generator.state_dict(), names.academicodec_names(generator), prefix)
    target = output / f"best_{saved['epoch'] if saved else 0}.pth" if output.is_dir() or not output.suffix else output
    check_outputs(output, [target], [checkpoint])
    write_export(target, _latest(networks, options, saved, prefix) if target.name == _LATEST else weights)
    _say_how_to_load(generator.shape)
    return [target]


def _say_how_to_load(shape: Architecture) -> None:
    # AcademiCodec builds its codebooks at ten bits a code, whatever their size, and encodes at the true number.
    built, used = (their_bandwidth(shape, shape.codebooks, bits) for bits in (10, shape.bits))
    sizes = f"--sr {shape.sample_rate} --ratios {' '.join(map(str, shape.ratios))}"
    say(f"AcademiCodec loads it with: {sizes} --target_bandwidths {built:.9g} --target_bw {used:.9g}")
    if (shape.width, shape.latent_size, shape.codebook_size) != (32, 512, 1024):
        sizes = f"n_filters={shape.width}, D={shape.latent_size}, bins={shape.codebook_size}"
        say(f"Warning: its scripts fix the full size. Give its SoundStream class {sizes}.")


def _latest(networks: Networks, options: Options, saved: dict[str, Any] | None, prefix: str) -> dict[str, Any]:
    if saved is None or len(saved.get("optimizer_states", ())) != 2:
        raise UserError(f"{_LATEST} holds both optimizers too, so it is exported from a whole training checkpoint.")
    if networks.discriminator_config != DiscriminatorConfig():
        raise UserError(f"{_LATEST} needs AcademiCodec's own discriminators. Another name exports the generator alone.")
    # The optimizers belong with the weights that were being trained, not with their average.
    trained = saved["state_dict"] | own_entry(saved).get("shadows", {}).get("weights", {}).get("training", {})
    renaming = {f"generator.{ours}": theirs for ours, theirs in names.academicodec_names(networks.generator).items()}
    epochs = private.epochs_finished(saved)
    content: dict[str, Any] = {"soundstream": renamed(trained, renaming, prefix), "epoch": max(epochs - 1, 0)}
    for family, members in networks.discriminators.items():
        own = members.state_dict()
        content[family] = renamed(own, {key: names.academicodec_discriminator_name(key) for key in own}, prefix)
    for place, size in enumerate(networks.discriminator_config.stft_sizes):
        content["stft_disc"][f"{prefix}discriminators.{place}.spec_transform.window"] = torch.hann_window(size)
    first, second = options.betas
    for side, part, state in zip(
        "gd", (networks.generator, networks.discriminators), saved["optimizer_states"], strict=True
    ):
        optimizer = torch.optim.AdamW(part.parameters(), options.lr, (first, second), weight_decay=options.weight_decay)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, options.lr_decay)
        optimizer.param_groups[0]["lr"] = rate = options.lr * options.lr_decay**epochs
        content[f"optimizer_{side}"] = optimizer.state_dict() | {"state": state["state"]}
        progress = {"last_epoch": epochs, "_step_count": epochs + 1, "_last_lr": [rate]}
        content[f"lr_scheduler_{side}"] = scheduler.state_dict() | progress
    return content
