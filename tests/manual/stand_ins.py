"""Tiny files under the names that the manual's examples use."""

import json
import shutil
from pathlib import Path

import torch
import torchvision
import transformers

import cli
import lit_tasks
from datamodules.voice.demo import write_clips, write_encoder
from tests.codec.published import MIMI, randomised
from tests.helpers import CLASSIFY, colour_folders, photo, write
from tests.reference.modern.runs import read
from tests.voice.recordings import write_whisper

NARROW_CODEC = ["--model.width=2", "--model.latent_size=8", "--model.codebook_size=32"]
FEW_CLIPS = ["--data.batch_size=3", "--data.val_seconds=0.5"]


def _do(*arguments):
    assert cli.main(list(map(str, arguments))) == 0


def make_all():
    """Fill the working folder. A folder named as a hub model is found in its place."""
    _photos()
    _speech()
    _academicodec()
    randomised("Mimi", MIMI | {"num_quantizers": 8}).save_pretrained("kyutai/mimi")
    write("mine.yaml", "data:\n  root: PHOTOS\n")
    modules = {name: {"time": 1.0} for name in ("embedding", "0", "final_layernorm", "output_layer", "loss")}
    times = {"forward_step_time": 5, "backward_step_time": 10}
    write("PP1_TP8_DP1_CP1_UP1_MBS2_VPNone_EPNone_node0_MODULE.json", json.dumps(modules | times))
    write("Qwen/Qwen3-30B-A3B/config.json", json.dumps(read("shapes/qwen3-30b-a3b.json")))
    run = {"step_s": 28.9, "shape": "Qwen/Qwen3-30B-A3B", "schedule": "1f1b", "ranks": 1, "global_batch": 4}
    write("runs.json", json.dumps({"runs": [run]}))


def _photos():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("facebook/dinov2-small")
    colour_folders(Path("PHOTOS"), 5), colour_folders(Path("NEW_PHOTOS"), 1, seed=1), photo(Path("photo.jpg"))
    for table, folder in (("train.csv", "PHOTOS"), ("val.csv", "NEW_PHOTOS")):
        rows = (f"{path},{place % 7 + 1}\n" for place, path in enumerate(sorted(Path(folder).rglob("*.png"))))
        write(table, "image,apples\n" + "".join(rows))
    _do(*CLASSIFY, "--data.root=PHOTOS", "--trainer.max_epochs=1", "--trainer.default_root_dir=FINISHED")

    arch = "squeezenet1_1"
    weights = torchvision.models.get_model(arch, num_classes=3).state_dict()
    facts = {"epoch": 1, "arch": arch, "resolution": 32, "num_classes": 3}
    torch.save(facts | {"state_dict": weights}, "model_best.pth.tar")
    write("labels.txt", "blue\ngreen\nred\n")
    write("args.txt", json.dumps({"data": "PHOTOS", "arch": arch, "pretrained": False, "resolution": 32, "workers": 0}))


def _speech():
    write_clips(Path(), 4)
    Path("AUDIO").mkdir()
    for path in Path().glob("*.wav"):
        shutil.copy(path, "AUDIO")
    shutil.copy("00.wav", "speech.wav")
    shutil.copytree("AUDIO", "RECORDINGS")
    write_whisper(Path("openai/whisper-base"))
    _do("prepare", "clips.list", "--output=EXPERIMENT", "--encoder", write_encoder(Path("MODELS/chinese-hubert-base")))
    base = "MODELS/gsv-v4-pretrained/s2Gv4.pth"
    for source, format, output in (("demo", "merged", base), (base, "gpt-sovits", "NAME_e2_s200_l32.pth")):
        voice = lit_tasks.VoiceLoRA("v4", source, size="tiny")
        voice.build()
        voice.export(format, output)
    lit_tasks.VoiceGPT(size="tiny").export("gpt-sovits", "MODELS/s1v3.ckpt")
    write("story.txt", "It rained. We stayed in.")


def _academicodec():
    short = [*NARROW_CODEC, *FEW_CLIPS, "--trainer.max_steps=1"]
    _do("fit", "--config=encodec-24k-240d", "--data.root=AUDIO", *short, "--trainer.default_root_dir=a")
    for name in ("latest.pth", "best_80.pth"):
        _do("export", "--ckpt_path=a/checkpoints/last.ckpt", "--format=academicodec", "--output", name)
    shutil.rmtree("a")
