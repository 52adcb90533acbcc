"""Shapes from Hugging Face configs."""

import json
from pathlib import Path

import pytest

from schedule_model import Transformer, UserError
from schedule_model.costs import families
from tests.reference.modern.runs import read, shape_of

CORE = {
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "vocab_size": 1000,
    "max_position_embeddings": 16384,
    "pad_token_id": 0,
}
SIZES = {
    **{"intermediate_size": 640, "intermediate_size_mlp": 896, "num_key_value_heads": 2, "head_dim": 48},
    **{"num_experts": 12, "num_local_experts": 12, "n_routed_experts": 12, "n_shared_experts": 2},
    **{"moe_intermediate_size": 96, "shared_expert_intermediate_size": 320, "first_k_dense_replace": 2},
    **{"kv_lora_rank": 64, "q_lora_rank": 80, "sliding_window": 512},
}
LATENT = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24, "num_key_value_heads": 8}


def shape(config, **changes):
    Path("config.json").write_text(json.dumps(config), encoding="utf-8")
    return Transformer.from_config(".", **changes)


@pytest.mark.parametrize(("model", "parameters"), read("parameters.json").items())
def test_published_models_have_their_parameters(model, parameters):
    assert shape_of(model).parameters == pytest.approx(parameters, rel=0.002)


@pytest.mark.parametrize("family", families.KNOWN)
def test_a_known_family_reads_as_transformers_builds_it(family, monkeypatch):
    config = CORE | {key: SIZES[key] for key in families.KNOWN[family][0] if key in SIZES} | {"model_type": family}
    config |= {"num_experts_per_tok": 2} | (LATENT if "kv_lora_rank" in config else {})
    trusted = shape(config)
    unsaid = {"n_shared_experts": 1} if family == "llama4_text" else {}
    monkeypatch.setitem(families.KNOWN, family, (("absent",), unsaid))
    built = shape(config)
    assert (trusted.parameters, trusted.kinds, trusted.window) == (built.parameters, built.kinds, built.window)


def test_layers_differ():
    gemma, deepseek = shape_of("gemma3-27b"), shape_of("deepseek-v3")
    assert gemma.window == 1024 and gemma.full_attention_layers == tuple(range(5, 62, 6))
    assert [kind.routed for kind in deepseek.kinds[:5]] == [False, False, False, True, True]
    assert (deepseek.multi_token_layers, deepseek.shared_expert_size, deepseek.head_size) == (1, 2048, 192)
    assert [kind.windowed for kind in shape_of("gpt-oss-120b", layers=39).kinds[-3:]] == [True, False, True]
    qwen = read("shapes/qwen3-30b-a3b.json") | {"decoder_sparse_step": 2, "mlp_only_layers": [1], "sliding_window": 9}
    assert (shape(qwen, layers=6).dense_layers, shape(qwen).window) == ((0, 1, 2, 4), 0)
    assert shape(qwen | {"use_sliding_window": True, "max_window_layers": 2}).full_attention_layers == (0, 1)
    assert not shape(read("shapes/gemma3-27b.json") | {"tie_word_embeddings": False}).tied_embeddings


def test_other_families_are_checked_against_transformers():
    sizes = CORE | {"intermediate_size": 640, "num_key_value_heads": 8}
    assert shape(sizes | {"model_type": "bitnet"}).gated and not shape(sizes | {"model_type": "starcoder2"}).gated
    assert shape(sizes | {"model_type": "llama", "hidden_act": "gelu"}).gated
    assert not shape(CORE | {"model_type": "bert"}).causal
    assert shape({"model_type": "bloom"}, sequence_length=64).tied_embeddings  # it has no longest length
    experts = shape(sizes | {"model_type": "glm4_moe", "head_dim": 32})
    assert (experts.experts, experts.dense_layers, experts.shared_expert_size) == (128, (0,), 1408)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": None}, "'num_hidden_layers' is missing"),
        ({"num_local_experts": 8}, "'num_experts_per_tok' is missing"),
        ({"num_local_experts": 8, "num_experts_per_tok": 9}, "experts_per_token is 9"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "'layer_types' is 'linear_attention'"),
        ({"model_type": "nemotron_h", "ssm_state_size": 256}, "has 'ssm_state_size'"),
        ({"model_type": "recurrent_gemma", "num_hidden_layers": 3}, "transformers builds this recurrent_gemma model"),
        ({"model_type": "home_made"}, "nor transformers knows the model_type 'home_made'"),
    ],
)
def test_what_cannot_be_costed_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        shape(read("shapes/llama3-8b.json") | changes)


def test_a_config_with_no_family_gets_a_warning(caplog):
    assert shape(CORE).layers == 6 and "has no model_type" in caplog.text


@pytest.mark.real
def test_a_hub_name_gives_the_shape():
    assert Transformer.from_config("openai-community/gpt2").parameters == pytest.approx(124.4e6, rel=0.01)
