"""Recognise the files of GPT-SoVITS that are no v3 or v4 voice, and say what each is for."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lit_tasks.errors import UserError
from lit_tasks.voice.files import mark_of
from lit_tasks.voice.versions import SYMBOL_COUNT

# Parts of tensors' names that only this kind of file has.
_KINDS = {
    ("discriminators.0.convs.0.",): (
        "a discriminator, such as GPT-SoVITS's D_*.pth or s2D*.pth. It holds no voice: give the G_*.pth beside it"
    ),
    ("conv_pre.", "activation_post."): "a BigVGAN vocoder, such as GPT-SoVITS v3's. Give it as --model.vocoder",
    ("conv_pre.", "resblocks.0."): "a HiFi-GAN vocoder, such as GPT-SoVITS v4's. Give it as --model.vocoder",
    ("feature_extractor.conv_layers.",): (
        "a speech encoder, such as GPT-SoVITS's chinese-hubert-base. Give its folder to `prepare` as --encoder"
    ),
    ("embeddings.word_embeddings.", "encoder.layer.0."): (
        "a BERT, such as GPT-SoVITS's chinese-roberta-wwm-ext-large. Give its folder as --data.bert, or --bert"
    ),
    ("layer3_ds.", "fuse34."): "the speaker encoder of GPT-SoVITS v2Pro, which v3 and v4 do not use",
}


def refuse_strangers(path: Path, weights: Mapping[str, Tensor]) -> None:
    if "enc_p.text_embedding.weight" in weights and any(key.startswith("dec.") for key in weights):
        raise UserError(
            f"{path} is a GPT-SoVITS {mark_of(path) or _older_version(weights)} model, and only v3 and v4 work here. "
            "Train the voice again with --config voice-v4; its experiment folder can be used as it is."
        )
    for parts, kind in _KINDS.items():
        if all(any(part in key for key in weights) for part in parts):
            raise UserError(f"{path} is {kind}.")


def _older_version(weights: Mapping[str, Tensor]) -> str:
    if "sv_emb.weight" in weights:
        return "v2Pro or v2ProPlus"
    return "v2" if len(weights["enc_p.text_embedding.weight"]) == SYMBOL_COUNT else "v1"
