"""Which configs can be taken at their word, and the check of all others against transformers' own model."""

import json
import logging
import re
import warnings
from typing import Any, NamedTuple

from schedule_model.checks import MOST_LAYERS, Fields
from schedule_model.costs.configs import GATED
from schedule_model.errors import UserError, first_line, listed

_GROUPED = ("intermediate_size", "num_key_value_heads")
_ROUTED = ("num_experts", "moe_intermediate_size", "num_key_value_heads")
_LATENT = ("kv_lora_rank", "q_lora_rank", "n_routed_experts", "n_shared_experts", "moe_intermediate_size")
_SWIGLU = {"hidden_act": "silu"}
_QWEN = _SWIGLU | {"use_sliding_window": False}
_TIED = {"tie_word_embeddings": True}
# For each family: the keys without which transformers has to supply a default, and what its files leave unsaid.
KNOWN: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "gpt2": ((), _TIED),
    "gpt_neox": (("intermediate_size",), {}),
    "llama": (("intermediate_size",), _SWIGLU),
    "llama4_text": (
        (*_GROUPED, "head_dim", "intermediate_size_mlp", "num_local_experts"),
        _SWIGLU | {"n_shared_experts": 1, "attention_chunk_size": 8192, "sliding_window_pattern": 4},
    ),
    "mistral": ((*_GROUPED, "sliding_window"), _SWIGLU),
    "mixtral": ((*_GROUPED, "num_local_experts"), _SWIGLU),
    "nemotron": (_GROUPED, {}),
    "phi3": (_GROUPED, _SWIGLU),
    "qwen2": (_GROUPED, _QWEN),
    "qwen3": ((*_GROUPED, "head_dim"), _QWEN),
    "qwen2_moe": ((*_ROUTED, "shared_expert_intermediate_size"), _QWEN),
    "qwen3_moe": (_ROUTED, _QWEN),
    "gemma": ((*_GROUPED, "head_dim"), _TIED),
    "gemma2": ((*_GROUPED, "head_dim", "sliding_window"), _TIED | {"sliding_window_pattern": 2}),
    "gemma3_text": ((*_GROUPED, "head_dim", "sliding_window", "vocab_size"), _TIED | {"sliding_window_pattern": 6}),
    "gpt_oss": (
        (*_GROUPED, "head_dim", "num_local_experts", "sliding_window"),
        _SWIGLU | {"sliding_window_pattern": 2},
    ),
    "deepseek_v2": ((*_LATENT, "first_k_dense_replace", "intermediate_size"), _SWIGLU),
    "deepseek_v3": ((*_LATENT, "first_k_dense_replace", "intermediate_size"), _SWIGLU),
}
_ALIASES = {"kimi_k2": "deepseek_v3"}
# Layers that are not attention and a feed-forward. Some have too few weights for a count to show them.
_OTHER_LAYERS = re.compile(
    r"is_encoder_decoder|(ssm_)?state_size|mamba_d_state|linear_\w+_heads|index_topk|num_random_blocks|zero_expert_num|num_kv_shared_layers"
)
_TOLERANCE = 0.01
_REMEDY = "Measure it with `lightning schedule profile`, on fewer layers if it is large."


class Family(NamedTuple):
    """
    Attributes:
        config: The language model's settings, with its family's defaults.
        weights: What transformers counts in its matrices, if it had to be asked.
    """

    config: Fields
    weights: int | None = None
    causal: bool = True

    def matching(self, counts: dict[bool, int]) -> bool:
        """Return which of two readings has transformers' count, or refuse the model."""
        weights = self.weights or 1
        closest = min(counts, key=lambda reading: abs(counts[reading] - weights))
        if abs(counts[closest] / weights - 1) > _TOLERANCE:
            raise UserError(
                f"{self.config.source}: transformers builds this {self.config['model_type']} model with "
                f"{weights / 1e9:.3g}B parameters, but attention and feed-forward layers of its sizes have "
                f"{next(iter(counts.values())) / 1e9:.3g}B, so it cannot be costed from its shape. {_REMEDY}"
            )
        return closest


def recognise(stored: Fields) -> Family:
    text = stored.object("text_config") if "text_config" in stored else stored
    outer = {key: stored[key] for key in ("tie_word_embeddings",) if key in stored}
    values = dict(text.values) | outer
    _refuse_other_layers(values, stored.source)
    if "model_type" not in text and "model_type" not in stored:
        logging.getLogger(__name__).warning(
            f"warning: {stored.source} has no model_type, so its layers are costed as the usual ones, unchecked."
        )
        return Family(text.holding(values))
    name = text.text("model_type") if "model_type" in text else ""
    name = _ALIASES.get(name, name)
    needed, unsaid = KNOWN.get(name, ((), {}))
    # Gating is a fact of the family, and is read from the activation, so an unusual one needs the check.
    usual = ((unsaid | values).get("hidden_act") in GATED) == ("hidden_act" in unsaid)
    if name in KNOWN and usual and all(key in values for key in needed):
        return Family(text.holding(unsaid | values))
    whole = values | {"model_type": name} if name else dict(stored.values)
    built, weights, causal = _built(whole, stored.source)
    _refuse_other_layers(built, stored.source)
    return Family(text.holding(unsaid | built), weights, causal)


def _refuse_other_layers(values: dict[str, Any], source: str) -> None:
    if marks := [key for key, value in values.items() if value and _OTHER_LAYERS.fullmatch(key)]:
        raise UserError(
            f"{source} has {listed(marks, 3)}, and only layers of plain, windowed or latent attention and a "
            f"feed-forward or experts can be costed from their shape. {_REMEDY}"
        )


def _built(values: dict[str, Any], source: str) -> tuple[dict[str, Any], int, bool]:
    """Build the model with no storage. Return its whole config, its matrices' size, and whether it is causal."""
    import torch
    import transformers

    family = values.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{source}: neither the planner nor transformers knows the model_type {family!r}, so its shape cannot be "
            f"checked. If its layers are those of one of {listed(KNOWN, len(KNOWN))}, write that in a copy."
        )
    # An "implementation" can name code on the hub, and a quantized model has other matrices.
    kept = {key: value for key, value in values.items() if not key.endswith(("implementation", "quantization_config"))}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            config = transformers.AutoConfig.for_model(**kept).get_text_config()
            if getattr(config, "num_hidden_layers", 0) > MOST_LAYERS:
                raise UserError(f"it has over {MOST_LAYERS:,} layers")
            masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
            words = model.get_input_embeddings().weight.numel()
    except Exception as error:
        raise UserError(
            f"{source}: transformers cannot build this {family} model to check its shape: {first_line(error)[:200]}"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    weights = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not re.search("bias|posi|wpe|pooler", name)
    )
    tied = bool(getattr(config, "tie_word_embeddings", False))
    settings = json.loads(config.to_json_string(use_diff=False)) | {"tie_word_embeddings": tied}
    return settings, weights + words * (not tied), not masked or bool(getattr(config, "is_decoder", False))
