"""The original's first-stage outputs, and small first stages."""

import json

import numpy as np
import torch
import transformers

from lit_tasks.voice.gpt import decoding
from lit_tasks.voice.gpt.network import SHAPES
from tests.helpers import REFERENCE, write
from tests.reference.weights import noise, stand_in

SPEECH = REFERENCE / "speech"
FIT_GPT = ["fit", "--config=voice-gpt-demo", "--data.repeat_small=false", "--data.batch_size=2", "--data.codebook=demo"]
FIT_GPT += ["--model.lr=0.1"]
_GAINS = {"word_embeddings.weight": 20, "in_proj_weight": 2, "out_proj.weight": 0.125, "bias": 0.125}
_GAINS |= {"linear2.weight": 0.25, "ar_predict_layer.weight": 3}


def arrays(name):
    with np.load(SPEECH / f"{name}.npz") as file:
        return {
            key: value.tolist() if value.dtype.kind == "U" else torch.from_numpy(value) for key, value in file.items()
        }


def cases(name):
    return json.loads((SPEECH / f"{name}.json").read_text(encoding="utf-8"))


def adjusted(key, shape):
    value = stand_in(key, shape) * next((gain for end, gain in _GAINS.items() if key.endswith(end)), 1)
    if key.endswith("ar_predict_layer.weight"):
        value[-1] *= 2
    return value + key.endswith("alpha")


def write_gpt(path, weights, shape=SHAPES["full"]):
    """Write a file as the original does."""
    model = {"hidden_dim": shape.width, "embedding_dim": shape.width, "head": shape.heads, "n_layer": shape.layers}
    model |= {"vocab_size": 1025, "phoneme_vocab_size": 732, "EOS": 1024, "dropout": 0}
    torch.save({"weight": weights, "config": {"data": {"max_sec": 54}, "model": model}, "info": "GPT-e1"}, path)
    return path


def features(name, span, count):
    places = torch.arange(count)
    return noise(name, (1024, count)) * ((span[0] <= places) & (places < span[1]))


def request(case):
    bert = features(case["bert_name"], case["bert_span"], len(case["phones"]))
    draws = noise(case["draws"] or "any", (case["limit"] + 1, 1025, 2)).square().mean(-1)
    return decoding.Request(torch.tensor(case["phones"]), bert, case["limit"], iter(draws))


def write_bert(folder, width=1024, layers=2):
    """The reference's vocabulary, with stand-in weights."""
    vocabulary = arrays("bert")["vocabulary"]
    sizes = {"num_attention_heads": 2, "intermediate_size": 64, "max_position_embeddings": 64}
    config = transformers.BertConfig(vocab_size=len(vocabulary), hidden_size=width, num_hidden_layers=layers, **sizes)
    model = transformers.BertModel(config, add_pooling_layer=False)
    model.load_state_dict({key: stand_in(key, value.shape) for key, value in model.state_dict().items()})
    model.save_pretrained(folder)
    write(folder / "vocab.txt", "\n".join(vocabulary) + "\n")
    return folder
