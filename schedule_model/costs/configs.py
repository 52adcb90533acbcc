"""The sizes in a Hugging Face `config.json`, under each family's spelling."""

import re
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from schedule_model.atomic import PathLike
from schedule_model.checks import MOST_LAYERS, MOST_TOKENS, Fields, choice, count
from schedule_model.errors import UserError, hub_failure

_REQUIRED = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads"),
    "vocab_size": ("vocab_size",),
    "sequence_length": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
}
_OPTIONAL = {
    "ffn_size": (
        *("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size"),
        *("n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    ),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_size": ("head_dim", "kv_channels"),
    "value_size": ("v_head_dim",),
    "multi_token_layers": ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts")
_SHARED_WIDTH = ("shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
_DROPOUTS = ("resid_pdrop", "hidden_dropout_prob", "hidden_dropout", "dropout", "resid_dropout")
GATED = ("silu", "swish", "swiglu", "geglu")
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention")


def read(path: PathLike) -> tuple[Fields, str]:
    """Return the config of a file, a folder or a hub model, and a name for the model."""
    place = Path(path)
    name = place.as_posix()
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", name) and not place.parent.exists():
        return Fields(Fields.read(_downloaded(name), "model config").values, name), name
    file = place / "config.json" if place.is_dir() else place
    return Fields.read(file, "model config"), file.absolute().parent.name if file.stem == "config" else file.stem


def _downloaded(name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "config.json")
    except Exception as error:
        raise UserError(f"'{name}' is no file or folder, and as a hub name, {hub_failure(error)}.") from error


def sizes(stored: Fields, changes: dict[str, Any]) -> dict[str, Any]:
    """Return `Transformer`'s fields. `changes` may stand in for missing keys, and their `layers` extend patterns."""
    for name, keys in _REQUIRED.items():
        if name not in changes and not _first(stored, keys):
            raise UserError(f"{stored.label(keys[0])} is missing. Add it, or give {name}.")
    values: dict[str, Any] = {
        name: size for name, keys in (_REQUIRED | _OPTIONAL).items() if (size := _first(stored, keys))
    }
    layers = count("layers", changes.get("layers", values.get("layers")), MOST_LAYERS - 2)
    if stored.values.get("multi_query") and not stored.values.get("new_decoder_architecture"):
        values["kv_heads"] = 1
    activation = str(stored.values.get("hidden_act") or stored.values.get("hidden_activation"))
    family = str(stored.values.get("model_type"))
    values["gated"] = activation in GATED or family.startswith("gemma")
    values["dropout"] = any(stored.amount(key) > 0 for key in _DROPOUTS if key in stored)
    values["tied_embeddings"] = "tie_word_embeddings" in stored and stored.flag("tie_word_embeddings")
    return values | _latent(stored) | _experts(stored, layers) | _window(stored, layers)


def _first(stored: Fields, keys: tuple[str, ...], default: int = 0) -> int:
    return next((stored.count(key, MOST_TOKENS, least=0) for key in keys if key in stored), default)


def _pattern(stored: Fields, key: str, layers: int) -> list[Any]:
    return list(islice(cycle(stored.items(key, MOST_LAYERS)), layers))


def _numbers(stored: Fields, key: str) -> set[int]:
    values = stored.items(key, MOST_LAYERS) if stored.values.get(key) else []
    return {count(f"A number in {stored.label(key)}", value, MOST_LAYERS, least=0) for value in values}


def _latent(stored: Fields) -> dict[str, int]:
    if not stored.values.get("kv_lora_rank"):
        return {}
    rope = stored.count("qk_rope_head_dim", MOST_TOKENS, least=0)
    return {
        "kv_rank": stored.count("kv_lora_rank", MOST_TOKENS),
        "q_rank": _first(stored, ("q_lora_rank",)),
        "rope_size": rope,
        "head_size": stored.count("qk_nope_head_dim", MOST_TOKENS) + rope,
        "value_size": stored.count("v_head_dim", MOST_TOKENS),
        "kv_heads": 0,
    }


def _experts(stored: Fields, layers: int) -> dict[str, Any]:
    if (experts := _first(stored, _EXPERTS)) <= 1:
        return {}
    if not (chosen := _first(stored, _CHOSEN)):
        key = next(key for key in _EXPERTS if key in stored)
        raise UserError(f"{stored.label(_CHOSEN[0])} is missing, though '{key}' is {experts}.")
    width = _first(stored, ("moe_intermediate_size",)) or stored.count("intermediate_size", MOST_TOKENS)
    if "mlp_layer_types" in stored:
        dense = [at for at, kind in enumerate(_pattern(stored, "mlp_layer_types", layers)) if kind == "dense"]
    elif "moe_layers" in stored:
        dense = sorted(set(range(layers)) - _numbers(stored, "moe_layers"))
    else:
        first = _first(stored, ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers"))
        step = _first(stored, ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")) or 1
        named = _numbers(stored, "mlp_only_layers")
        dense = [at for at in range(layers) if at < first or (at + 1) % step or at in named]
    return {
        "experts": experts,
        "experts_per_token": chosen,
        "expert_size": width,
        "shared_expert_size": _first(stored, _SHARED_WIDTH) or width * _first(stored, _SHARED_COUNT),
        "dense_layers": dense,
    }


def _window(stored: Fields, layers: int) -> dict[str, Any]:
    chunk = _first(stored, ("attention_chunk_size",))
    window = chunk or _first(stored, ("sliding_window", "sliding_window_size"))
    if "attention_layers" in stored:  # GPT-Neo's spelling
        window = _first(stored, ("window_size",))
        full = [at for at, kind in enumerate(_pattern(stored, "attention_layers", layers)) if kind != "local"]
    elif "layer_types" in stored:
        kinds = [
            choice(stored.label("layer_types"), kind, _LAYER_TYPES) for kind in _pattern(stored, "layer_types", layers)
        ]
        full = [at for at, kind in enumerate(kinds) if kind in ("full_attention", "attention")]
    elif window and (every := _first(stored, ("sliding_window_pattern",))):
        full = list(range(every - 1, layers, every))
    else:
        full = list(range(min(layers, _first(stored, ("max_window_layers",)))))
    if not window or len(full) == layers or ("use_sliding_window" in stored and not stored.flag("use_sliding_window")):
        return {}
    return {"window": window, "chunked": chunk > 0, "full_attention_layers": full}
