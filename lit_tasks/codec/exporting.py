"""Write a codec as AcademiCodec's files, or as a folder that transformers loads."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lit_tasks.checkpoint import own_entry, read_checkpoint, refuse_checkpoint_as_output
from lit_tasks.codec import names
from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.discriminators import DiscriminatorConfig
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.codec.task import CodecTask
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import write_bytes, write_text
from lit_tasks.training import private
from lit_tasks.weights import write_tensors

Weights = dict[str, Tensor]
_LATEST = "latest.pth"


def write(task: CodecTask, format: str, output: Path, checkpoint: Path | None, plain_keys: bool) -> list[Path]:
    refuse_checkpoint_as_output(output)
    if checkpoint is not None and output.resolve() == checkpoint.resolve():
        raise UserError(f"--output {output} is the checkpoint itself. Choose another name.")
    generator = task.built()
    generator.quantizer.require_started(1)
    if format == "safetensors":
        if plain_keys:
            raise UserError("--plain_keys applies only to the format academicodec.")
        return _write_for_transformers(generator, output)
    _require(generator.shape, "AcademiCodec", code_size=None, causal=False, padding="reflect", lstm_layers=2)
    prefix, saved = "" if plain_keys else "module.", None if checkpoint is None else read_checkpoint(checkpoint)
    weights = _renamed(generator.state_dict(), names.academicodec_names(generator), prefix)
    if output.name == _LATEST:
        write_tensors(output, _latest(task, saved, prefix))
    else:
        if output.is_dir() or not output.suffix:
            output /= f"best_{saved['epoch'] if saved else 0}.pth"
        write_tensors(output, weights)
    _say_how_to_load(generator.shape)
    return [output]


def _require(shape: Architecture, program: str, **needed: Any) -> None:
    for name, value in needed.items():
        if getattr(shape, name) != value:
            raise UserError(f"{program} cannot build this codec: its {name} is {getattr(shape, name)}, not {value}.")


def _renamed(weights: Weights, renaming: dict[str, str], prefix: str = "") -> Weights:
    return {prefix + theirs: weights[ours].detach().cpu().clone() for ours, theirs in renaming.items()}


def _say_how_to_load(shape: Architecture) -> None:
    # AcademiCodec counts ten bits a code, whatever the codebooks' size.
    top = shape.kbps(shape.codebooks) * 10 / shape.bits
    ratios = " ".join(map(str, shape.ratios))
    say(f"AcademiCodec loads it with: --sr {shape.sample_rate} --ratios {ratios} --target_bandwidths {top:g}")
    if (shape.width, shape.latent_size, shape.codebook_size) != (32, 512, 1024):
        sizes = f"n_filters={shape.width}, D={shape.latent_size}, bins={shape.codebook_size}"
        say(f"Warning: its scripts fix the full size. Give its SoundStream class {sizes}.")


def _latest(task: CodecTask, saved: dict[str, Any] | None, prefix: str) -> dict[str, Any]:
    if saved is None or not saved.get("optimizer_states"):
        raise UserError(f"{_LATEST} holds the optimizers too, so it is exported from a whole training checkpoint.")
    if task.discriminator_config != DiscriminatorConfig():
        raise UserError(f"{_LATEST} needs AcademiCodec's own discriminators. Another name exports the generator alone.")
    # The optimizers belong with the weights that were being trained, not with their average.
    trained = saved["state_dict"] | own_entry(saved).get("shadows", {}).get("weights", {}).get("training", {})
    renaming = {f"generator.{ours}": theirs for ours, theirs in names.academicodec_names(task.generator).items()}
    epochs = private.epochs_finished(saved)
    content: dict[str, Any] = {"soundstream": _renamed(trained, renaming, prefix), "epoch": max(epochs - 1, 0)}
    for family, members in task.discriminators.items():
        own = members.state_dict()
        content[family] = _renamed(own, {key: names.academicodec_discriminator_name(key) for key in own}, prefix)
    for place, size in enumerate(task.discriminator_config.stft_sizes):
        content["stft_disc"][f"{prefix}discriminators.{place}.spec_transform.window"] = torch.hann_window(size)
    options, (first, second) = task.options, task.options.betas
    for side, part, state in zip("gd", (task.generator, task.discriminators), saved["optimizer_states"], strict=True):
        optimizer = torch.optim.AdamW(part.parameters(), options.lr, (first, second), weight_decay=options.weight_decay)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, options.lr_decay)
        optimizer.param_groups[0]["lr"] = rate = options.lr * options.lr_decay**epochs
        content[f"optimizer_{side}"] = optimizer.state_dict() | {"state": state["state"]}
        progress = {"last_epoch": epochs, "_step_count": epochs + 1, "_last_lr": [rate]}
        content[f"lr_scheduler_{side}"] = scheduler.state_dict() | progress
    return content


def _write_for_transformers(generator: SEANet, output: Path) -> list[Path]:
    shape = generator.shape
    _require(shape, "transformers", code_size=None, lstm_layers=max(shape.lstm_layers, 1))
    file = output if output.suffix.lower() == ".safetensors" else output / "model.safetensors"
    beside = file.with_name("config.json")
    if beside.is_file() and b"encodec" not in beside.read_bytes():
        raise UserError(f"{beside} belongs to something else, and would be replaced. Choose another --output.")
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
    weights = _renamed(generator.state_dict(), names.transformers_names(generator))
    write_bytes(file, safetensors.torch.save(weights, {"format": "pt"}))
    write_text(beside, json.dumps(config, indent=2) + "\n")
    return [file, beside]
