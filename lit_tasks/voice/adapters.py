"""LoRA as GPT-SoVITS applies it: what trains, what its files hold, and how a run starts from one."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_tasks.errors import UserError, listed
from lit_tasks.voice import files
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.strangers import refuse_strangers

_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
# The original trains these two whole, beside the adapters.
_TRAINED_WHOLE = ("bridge.", "wns1.")
# Its files hold these as well, though they never change.
_CARRIED = ("ref_enc.", "quantizer.", "linear_mel.", "cfm.estimator.rotary_embed.")
# No gradient reaches these, even when everything trains.
_NEVER_TRAINED = ("ssl_proj.", "linear_mel.", "enc_p.proj.")


def add_lora(network: Synthesizer, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    # The original's loaders assume a scale of 1.
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=_TARGETS), network.cfm)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(is_tuned(name))


def train_everything(network: Synthesizer) -> None:
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(not name.startswith(_NEVER_TRAINED))


def is_tuned(key: str) -> bool:
    return ".lora_" in key or key.startswith(_TRAINED_WHOLE)


def lora_weights(network: Synthesizer) -> dict[str, Tensor]:
    """Return what a LoRA file holds, under the original's names."""
    return {
        re.sub(r"^cfm\.", "cfm.base_model.model.", key): tensor
        for key, tensor in network.state_dict().items()
        if is_tuned(key) or key.startswith(_CARRIED)
    }


@torch.no_grad()
def merged_weights(network: Synthesizer) -> dict[str, Tensor]:
    """Return the weights in a base's layout, with the adapters added in. The network stays as it is."""
    weights = {}
    for key, tensor in network.state_dict().items():
        if key.endswith(".base_layer.weight"):
            layer: Any = network.get_submodule(key.removesuffix(".base_layer.weight"))
            tensor = tensor + layer.get_delta_weight("default")
        if ".lora_" not in key:
            weights[key.replace(".base_layer.", ".")] = tensor
    return weights


class Start:
    """Weights to train on from: a LoRA file, the original's G_*.pth, or a checkpoint or export of ours.

    Attributes:
        rank: That of its adapters, or None if it has none.
    """

    def __init__(self, path: Path) -> None:
        content = files.read_weights(path)
        self.path, self.record, self._weights = path, files.record_of(path, content), files.tensors_of(content)
        refuse_strangers(path, self._weights)
        self.rank = next((len(tensor) for key, tensor in self._weights.items() if ".lora_A." in key), None)
        folder = re.match(r"logs_s2_(v\d)_lora", path.absolute().parent.name)
        self.version = files.mark_of(path) or self.record.get("version") or (folder and folder[1])
        info = re.fullmatch(r"(\d+)epoch_(\d+)iteration", str(content.get("info")))
        self.progress = [int(info[1]), int(info[2])] if info else [0, 0]

    def load_into(self, network: Synthesizer, base_digest: str | None) -> None:
        """Take the tuned tensors, once the rest have shown that they were tuned on this base."""
        name, state, found = network.version.name, network.state_dict(), self._weights
        if self.version not in (None, name):
            raise UserError(f"{self.path} is for {self.version}, and this is a {name} run.")
        tuned = {key: tensor for key, tensor in state.items() if base_digest is None or is_tuned(key)}
        files.require_tensors(found, tuned, str(self.path), "It is incomplete, or from another network.")
        if unknown := [key for key in found if key not in state]:
            raise UserError(f"{self.path} has tensors that the network lacks: {listed(unknown, 3)}.")
        frozen = (
            key for key in found if key not in tuned and not key.endswith(("inited", "cluster_size", "embed_avg"))
        )
        same = all(torch.equal(found[key].half(), state[key].half()) for key in frozen)
        if not same or (base_digest is not None and self.record.get("base") not in (None, base_digest)):
            raise UserError(f"{self.path} was tuned on another base. Give that one as --model.base.")
        network.load_state_dict({key: found[key] for key in tuned}, strict=False)
