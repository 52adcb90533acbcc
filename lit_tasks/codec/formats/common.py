"""What codecs' files share, whichever program wrote them."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.checkpoint import Imported
from lit_tasks.codec.networks.architecture import Architecture, CodeShape, bit_rate
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.codec.options import TUNING_LR
from lit_tasks.console import say
from lit_tasks.errors import UserError, listed

Weights = dict[str, Tensor]
_FIRST_CODEBOOK = "quantizer.layers.0.embed"


def is_seanet(weights: Weights) -> bool:
    """Other networks, such as GPT-SoVITS, have the same quantizer."""
    return _FIRST_CODEBOOK in weights and any(key.startswith(("encoder.", "decoder.")) for key in weights)


def sizes_of(weights: Weights, path: Path) -> tuple[dict[str, Any], int]:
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


def bandwidths_of(sizes: dict[str, Any], rate: int, levels: set[int]) -> list[float]:
    bits = bit_rate(rate, math.prod(sizes["ratios"]), sizes["codebook_size"])
    return [bits * count / 1000 for count in sorted(levels)]


def their_codebooks(bandwidth: float, rate: int, ratios: list[int], codebook_size: int) -> int:
    """Count as transformers and AcademiCodec do, which round the frame rate up."""
    return max(1, math.floor(bandwidth * 1000 / (math.log2(codebook_size) * math.ceil(rate / math.prod(ratios)))))


def their_bandwidth(shape: Architecture, codebooks: int, bits: int) -> float:
    """Return the kbit/s that give so many codebooks there. Their divisions round down, so it may take one more bit."""
    each = bits * math.ceil(shape.sample_rate / shape.hop)
    exact = each * codebooks / 1000
    reached = min(1000 * exact // each, exact * 1000 / each, exact / (each / 1000)) >= codebooks
    return exact if reached else (each * codebooks + 1) / 1000


def checked(module: nn.Module, weights: Weights, path: Path, prefix: str) -> Weights:
    """Return weights that fill a module exactly, under the names that they have in the task."""
    own = module.state_dict()
    wrong = [key for key in own if key not in weights or weights[key].shape != own[key].shape]
    if wrong := wrong or [key for key in weights if key not in own]:
        raise UserError(f"{path} does not hold the usual networks: {listed(wrong, 3)} is missing, extra or misshapen.")
    if broken := [key for key, value in weights.items() if not value.isfinite().all()]:
        raise UserError(
            f"{path} has weights that are not finite, in {listed(broken, 3)}. Use an earlier file of its run."
        )
    return {prefix + key: value for key, value in weights.items()}


def require(shape: Architecture, program: str, **needed: Any) -> None:
    for name, value in needed.items():
        if getattr(shape, name) != value:
            raise UserError(f"{program} cannot build this codec: its {name} is {getattr(shape, name)}, not {value}.")


def renamed(weights: Weights, renaming: dict[str, str], prefix: str = "") -> Weights:
    return {prefix + theirs: weights[ours].detach().cpu().clone() for ours, theirs in renaming.items()}


def imported(options: dict[str, Any], weights: Weights, path: Path) -> tuple[Imported, SEANet]:
    """Return a codec with these generator weights and new discriminators, and an empty generator of its shape."""
    shape = Architecture(**{name: options[name] for name in Architecture.__dataclass_fields__ if name in options})
    with torch.device("meta"):
        generator = SEANet(shape)
    return with_new_discriminators(options, checked(generator, weights, path, "generator.")), generator


def with_new_discriminators(options: dict[str, Any], weights: Weights) -> Imported:
    found = Imported("lit_tasks.Codec", {"lr": TUNING_LR} | options, weights)
    found.optimizer_states, found.entry = [{"state": {}}, {"state": {}}], {"trained_on": torch.empty(0).long()}
    return found


def describe(path: Path, shape: CodeShape, rest: str = "with new discriminators") -> None:
    say(
        f"{path}: {shape.sample_rate} Hz, ratios {list(shape.ratios)}, {shape.codebooks} codebooks of "
        f"{shape.codebook_size}, up to {shape.kbps(shape.codebooks):g} kbit/s; {rest}."
    )
