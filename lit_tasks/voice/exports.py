"""Write a tuned voice for GPT-SoVITS and for other programs."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lit_tasks.checkpoint import ENTRY
from lit_tasks.errors import UserError, listed
from lit_tasks.files import replacing, write_bytes
from lit_tasks.voice import adapters, files
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.versions import STORED_HOP, STORED_RATE

FORMATS = ("gpt-sovits", "merged", "safetensors")


def file_name(format: str, name: str, record: Mapping[str, Any], epochs: int, steps: int) -> str:
    rank = f"_l{record['lora_rank']}" if record["lora_rank"] and format != "merged" else ""
    return f"{name}_e{epochs}_s{steps}{rank}.{'safetensors' if format == 'safetensors' else 'pth'}"


def write(format: str, path: Path, network: Synthesizer, record: dict[str, Any], epochs: int, steps: int) -> None:
    """
    Args:
        format: One of `FORMATS`.
        path: The file to write.
        network: The tuned network.
        record: Its blueprint and encoder, which name no local path.
        epochs: How long it has trained.
        steps: The same, in optimizer steps.
    """
    version, rank = network.version, record["lora_rank"]
    if format == "gpt-sovits" and rank is None:
        raise UserError("This run trained all the weights, so it has no LoRA file. Use --format merged.")
    whole = format == "merged" or rank is None
    weights = adapters.merged_weights(network) if whole else adapters.lora_weights(network)
    record = record | {"export_version": files.EXPORT_VERSION}
    if whole:
        record |= {"base": None, "lora_rank": None}
    if format == "safetensors":
        tensors = {key: tensor.cpu().contiguous() for key, tensor in weights.items()}
        write_bytes(path, safetensors.torch.save(tensors, {ENTRY: json.dumps(record)}))
        return
    config = _configuration(version.name) | {ENTRY: record}
    info = f"{epochs}epoch_{steps}iteration"
    content: dict[str, Any] = OrderedDict(weight=_halved(weights), config=config, info=info)
    if not whole:
        content["lora_rank"] = rank
    with replacing(path) as file:
        torch.save(content, file)
        file.seek(0)
        file.write(version.mark if not whole else files.MERGED_V3 if version.name == "v3" else b"PK")


def caveat(format: str, record: Mapping[str, Any], unfrozen: list[str]) -> str | None:
    """Say why a file will not give the tuned voice. `unfrozen` names the weights of the base that were trained."""
    if format != "merged" and unfrozen:
        return (
            f"Warning: training changed the base's {listed(unfrozen, 3)}, and a LoRA file is not meant to hold the "
            "base. Export with --format merged."
        )
    if format != "safetensors" and record["size"] != "full":
        return f"GPT-SoVITS itself loads only the full size, and this network is '{record['size']}'."
    if format == "merged" and record["version"] == "v4":
        return "GPT-SoVITS would take a merged v4 file for v3. Give it the gpt-sovits export; this one is a base."
    return None


def _halved(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    halved = {key: tensor.cpu().half() for key, tensor in weights.items()}
    for key, tensor in halved.items():
        if not tensor.isfinite().all():
            raise UserError(f"{key} does not fit float16, which this format holds. The run has probably diverged.")
    return halved


def _configuration(version: str) -> dict[str, Any]:
    """Return the arguments from which the original's loaders build their network. Most serve its older models."""
    widths = {"inter_channels": 192, "hidden_channels": 192, "filter_channels": 768, "gin_channels": 512}
    encoder = {"n_heads": 2, "n_layers": 6, "kernel_size": 3, "p_dropout": 0.1}
    units = {"semantic_frame_rate": "25hz", "freeze_quantizer": True, "n_layers_q": 3}
    decoder = {
        "resblock": "1",
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5] for _ in range(3)],
        "upsample_rates": [10, 8, 2, 2, 2],
        "upsample_kernel_sizes": [16, 16, 8, 2, 2],
        "upsample_initial_channel": 512,
        "use_spectral_norm": False,
    }
    spectrum = {"sampling_rate": STORED_RATE, "hop_length": STORED_HOP, "filter_length": 2048, "win_length": 2048}
    return {
        "model": widths | encoder | units | decoder | {"version": version},
        "data": spectrum | {"n_speakers": 300},
        "train": {"segment_size": 32 * STORED_HOP},
    }
