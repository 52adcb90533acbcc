"""Convert AcademiCodec's files and transformers' EnCodec weights to our checkpoints."""

import json
import math
import re
from pathlib import Path
from typing import Any

import lightning
import torch
import yaml
from torch import Tensor, nn

from lit_tasks import recipes
from lit_tasks.checkpoint import ENTRY
from lit_tasks.codec import names
from lit_tasks.codec.networks.architecture import Architecture, bit_rate
from lit_tasks.codec.training import Codec
from lit_tasks.console import say
from lit_tasks.errors import UserError, listed
from lit_tasks.files import read_text
from lit_tasks.loading import task_from
from lit_tasks.training import private
from lit_tasks.weights import bare_weights, read_tensors, weights_file

Weights = dict[str, Tensor]
_RECIPES = ("soundstream-24k-240d", "encodec-24k-240d", "encodec-16k-320d", "encodec-24k-32d")
_FIRST_CODEBOOK = "quantizer.layers.0.embed"
# The SoundStream script ignored its flags and always trained at these; the Encodec script never built so many.
_SOUNDSTREAM_CODEBOOKS = {15: 7, 20: 10}


def recognises(content: dict[str, Any]) -> bool:
    return _FIRST_CODEBOOK in _generator_weights(content)


def open_any(source: str, sample_rate: int | None) -> Codec:
    """Open one of our codec checkpoints, or another program's codec."""
    path = weights_file(source, ("config.json",))
    content = read_tensors(path)
    if ENTRY not in content and not recognises(content):
        raise UserError(f"{source} is neither a lit-tasks checkpoint nor a codec of AcademiCodec or transformers.")
    task = task_from(content if ENTRY in content else convert(content, path, sample_rate))
    if not isinstance(task, Codec):
        raise UserError(f"{source} holds a {type(task).__name__}, not a Codec.")
    return task


def convert(content: dict[str, Any], path: Path, sample_rate: int | None = None) -> dict[str, Any]:
    """Return a checkpoint that codes as the file does. From a latest.pth, it resumes with its step and optimizers."""
    weights = _generator_weights(content)
    shape, codebooks = _sizes(weights, path)
    if any(".model." in key for key in _wrapped_generator(content)):
        options = _academicodec_options(shape, codebooks, path, sample_rate)
    else:
        options = _transformers_options(shape, codebooks, path, sample_rate)
    resumable = "soundstream" in content
    if resumable:
        options |= _optimizer_options(content)
    task = Codec(**options)
    _fill(task.generator, weights, path)
    task.trained_on = torch.empty(0, dtype=torch.int64)
    epochs, steps = 0, 0
    states: list[dict[str, Any]] = [{"state": {}}, {"state": {}}]
    if resumable:
        for family, members in task.discriminators.items():
            _fill(members, _family_weights(content, family, path), path)
        states = [_moments(content, "optimizer_g", task.generator, path)]
        states.append(_moments(content, "optimizer_d", task.discriminators, path))
        epochs = int(content.get("epoch", -1)) + 1
        steps = max((int(state["step"]) for state in states[0]["state"].values()), default=0)
    made = task.generator.shape
    say(
        f"{path}: {made.sample_rate} Hz, ratios {list(made.ratios)}, {codebooks} codebooks of {made.codebook_size}, "
        f"up to {made.kbps(codebooks):g} kbit/s; "
        + (f"at step {steps}, with the '{task.options.losses}' losses." if resumable else "with new discriminators.")
    )
    return {
        "epoch": epochs,
        "global_step": steps,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": task.state_dict(),
        "hyper_parameters": dict(task.hparams),
        "loops": private.loops_after(epochs, steps),
        "optimizer_states": states,
        "lr_schedulers": [],
        ENTRY: task.own_state() | {"imported": True},
    }


def _wrapped_generator(content: dict[str, Any]) -> Weights:
    return bare_weights(content["soundstream"] if isinstance(content.get("soundstream"), dict) else content)


def _generator_weights(content: dict[str, Any]) -> Weights:
    return {names.own_name(key): value for key, value in _wrapped_generator(content).items()}


def _family_weights(content: dict[str, Any], family: str, path: Path) -> Weights:
    if not isinstance(content.get(family), dict):
        raise UserError(f"{path} has no '{family}', which a latest.pth holds.")
    return {names.own_name(k): v for k, v in bare_weights(content[family]).items() if not k.endswith(".window")}


def _sizes(weights: Weights, path: Path) -> tuple[dict[str, Any], int]:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in weights)

    try:
        stages = range(count(r"decoder\.\d+\.shortcut\.bias"))
        sizes = {
            "ratios": [weights[f"decoder.{3 + 3 * stage}.weight_v"].shape[2] // 2 for stage in stages],
            "width": len(weights["encoder.0.weight_v"]),
            "latent_size": weights[_FIRST_CODEBOOK].shape[1],
            "codebook_size": len(weights[_FIRST_CODEBOOK]),
            "lstm_layers": count(r"decoder\.1\.lstm\.weight_hh_l\d+"),
        }
    except (KeyError, IndexError) as error:
        raise UserError(f"{path} is not a mono, weight-normed SEANet codec: it lacks {error}.") from error
    return sizes, count(r"quantizer\.layers\.\d+\.embed")


def _bandwidths(sizes: dict[str, Any], rate: int, levels: set[int]) -> list[float]:
    bits = bit_rate(rate, math.prod(sizes["ratios"]), sizes["codebook_size"])
    return [bits * count / 1000 for count in sorted(levels)]


def _doublings(codebooks: int) -> set[int]:
    return {codebooks, *(1 << power for power in range(codebooks.bit_length()))}


def _academicodec_options(sizes: dict[str, Any], codebooks: int, path: Path, rate: int | None) -> dict[str, Any]:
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
    levels = {_SOUNDSTREAM_CODEBOOKS[codebooks], codebooks} if from_soundstream else _doublings(codebooks)
    options = published["soundstream-24k-240d" if from_soundstream else "encodec-24k-240d"]
    return options | sizes | {"sample_rate": rate, "bandwidths": _bandwidths(sizes, rate, levels)}


def _transformers_options(sizes: dict[str, Any], codebooks: int, path: Path, rate: int | None) -> dict[str, Any]:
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
    (top,) = _bandwidths(sizes, own_rate, {codebooks})
    bandwidths = [bandwidth for bandwidth in config.get("target_bandwidths", []) if bandwidth < top]
    style = {"causal": config.get("use_causal_conv", True), "padding": paddings[padding]}
    return sizes | style | {"sample_rate": own_rate, "bandwidths": [*bandwidths, top]}


def _optimizer_options(content: dict[str, Any]) -> dict[str, Any]:
    group: dict[str, Any] = next(iter((content.get("optimizer_g") or {}).get("param_groups", [])), {})
    found = {
        "lr": group.get("initial_lr"),
        "betas": list(group.get("betas", ())) or None,
        "weight_decay": group.get("weight_decay"),
        "lr_decay": (content.get("lr_scheduler_g") or {}).get("gamma"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _fill(module: nn.Module, weights: Weights, path: Path) -> None:
    own = module.state_dict()
    wrong = [key for key in own if key not in weights or weights[key].shape != own[key].shape]
    if wrong := wrong or [key for key in weights if key not in own]:
        raise UserError(f"{path} does not hold the usual networks: {listed(wrong, 3)} is missing, extra or misshapen.")
    if broken := [key for key, value in weights.items() if not value.isfinite().all()]:
        raise UserError(
            f"{path} has weights that are not finite, in {listed(broken, 3)}. Use an earlier file of its run."
        )
    module.load_state_dict(weights)


def _moments(content: dict[str, Any], name: str, module: nn.Module, path: Path) -> dict[str, Any]:
    """Our parameters are in the same order as AcademiCodec's."""
    shapes = dict(enumerate(parameter.shape for parameter in module.parameters()))
    state = (content.get(name) or {}).get("state")
    if state is None or any(moments["exp_avg"].shape != shapes.get(place) for place, moments in state.items()):
        raise UserError(f"'{name}' is missing from {path}, or does not fit its weights.")
    return {"state": state}
