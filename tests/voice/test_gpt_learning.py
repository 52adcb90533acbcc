"""A small first stage on real speech. Run with `make test-real`; see docs/speech.md."""

from pathlib import Path

import pytest
import soundfile
import torch

import lit_tasks
from datamodules import VoiceDataModule, VoiceTokenDataModule
from tests.helpers import write

pytestmark = pytest.mark.real


def test_a_small_first_stage_learns_twenty_clips_exactly(run, real_data):
    folder = real_data / "ljspeech"
    lines = (folder / "metadata.csv").read_text(encoding="utf-8").splitlines()
    lines.sort(key=lambda line: soundfile.info(folder / f"{line.partition('|')[0]}.flac").duration)
    table = write("metadata.csv", "\n".join(lines[:20]))
    run("prepare", table, "--audio_folder", folder, "--output=lj", "--encoder=facebook/wav2vec2-base-960h")
    voice, clips = lit_tasks.VoiceLoRA(size="small", mode="all"), VoiceDataModule("lj", val_fraction=0)
    clips.setup("fit")
    voice.adapt_to(clips.info("fit"))  # which fits its codebook
    (codebook,) = voice.export("merged", Path("second.pth"))

    model = ["--model.size=small", "--model.dropout=0", "--model.lr=0.03", "--model.decay_fraction=0.5"]
    data = ["--data.root=lj", f"--data.codebook={codebook}", "--data.batch_size=4", "--data.val_fraction=0"]
    length = ["--data.repeat_small=false", "--trainer.max_epochs=60", "--trainer.accumulate_grad_batches=1"]
    run("fit", "--config=voice-gpt", *model, *data, *length, "--trainer.default_root_dir=run")

    gpt, tokens = (
        lit_tasks.load("run/checkpoints/last.ckpt"),
        VoiceTokenDataModule("lj", codebook=codebook, val_fraction=0),
    )
    tokens.setup("fit")
    examples = [clip.load() for clip in tokens.items["train"]]
    said = [gpt.generate(each.phonemes, each.tokens[:0], top_k=1, repetition_penalty=1) for each in examples]
    assert len(torch.cat(said).unique()) > 200
    assert sum(torch.equal(ours, each.tokens) for ours, each in zip(said, examples, strict=True)) == 20
