"""Builders of the models that the command line can name: a transformers model, or a function in the user's file."""

import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from schedule_model.checks import MOST_LAYERS, count
from schedule_model.errors import UserError, hub_failure
from schedule_model.running.layered import LayeredModel
from schedule_model.running.splitting import split_layers
from schedule_model.wording import size_text


def from_function(place: str, micro_batch_size: int) -> LayeredModel:
    """Call `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    source, _, name = place.rpartition(":")
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        sys.path.append(str(path.parent))
        # Under a name of its own, so that a file called model.py or cli.py hides no other module.
        spec = importlib.util.spec_from_file_location(f"_profiled_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.append(str(Path.cwd()))
        module = importlib.import_module(source)
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{source} has no function '{name}'.")
    return function(micro_batch_size)


def transformers_config(name: str) -> dict[str, Any]:
    """Return the settings of a hub model, a folder or a config.json. No weights are downloaded."""
    from transformers import AutoConfig, logging

    logging.set_verbosity_error()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    except Exception as error:
        raise UserError(f"Could not read the config of '{name}': {hub_failure(error)}.") from error
    settings = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in settings.items() if key not in ("_name_or_path", "id2label", "label2id")}


def from_transformers(settings: dict[str, Any], sequence_length: int, micro_batch_size: int) -> LayeredModel:
    """Build a language model with random weights. Its head has weights of its own, as on another rank it must."""
    import transformers

    transformers.logging.set_verbosity_error()
    # These settings may come from a plan's file, and an "implementation" can name code on the hub.
    settings = {key: value for key, value in settings.items() if not key.endswith("implementation")}
    config = transformers.AutoConfig.for_model(**settings | {"tie_word_embeddings": False, "use_cache": False})
    longest = getattr(config, "max_position_embeddings", None) or sequence_length
    if sequence_length > longest:
        raise UserError(f"sequence_length is {sequence_length}, but the model takes at most {longest} tokens.")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        family = transformers.AutoModelForMaskedLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        family = transformers.AutoModelForCausalLM
    else:
        family = None
    if family is None or getattr(config, "is_encoder_decoder", False):
        raise UserError(
            f"A {config.model_type} model is not a causal or masked language model. Profile an image model with "
            "--config classify --model.backbone NAME, and any other from your own function with --function."
        )
    count("num_hidden_layers", getattr(config, "num_hidden_layers", 1), MOST_LAYERS)
    with torch.device("meta"):
        weights = family.from_config(config, trust_remote_code=False).num_parameters()
    _check_host_memory(weights, micro_batch_size * sequence_length * config.vocab_size)
    model = _Logits(family.from_config(config, dtype=torch.float32, trust_remote_code=False)).train()
    tokens, target = torch.randint(config.vocab_size, (2, micro_batch_size, sequence_length))
    layers = {name.removeprefix("network."): layer for name, layer in split_layers(model, tokens).items()}
    return LayeredModel(layers, tokens, target, _token_loss)


def _check_host_memory(weights: int, logits: int) -> None:
    if not hasattr(os, "sysconf"):
        return
    needed, present = 4 * (weights + logits), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise UserError(
            f"The model's {weights:,} weights and {logits:,} logits take {size_text(needed)}, and this machine has "
            f"{size_text(present)}. Profile fewer layers or samples, or plan from the model's --shape."
        )


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(input_ids=tokens).logits


def _token_loss(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten())
