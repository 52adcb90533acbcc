import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lit_tasks import UserError
from lit_tasks.voice.networks.vocoders import BigVGAN, HiFiGAN
from lit_tasks.voice.versions import VERSIONS
from lit_tasks.voice.vocoding import Renderer
from tests.helpers import AUDIO, AUDIO_SECONDS, BAD_AUDIO, checkpoint, write


@pytest.fixture
def predict(run, tuned):
    return lambda *arguments, **how: run("predict", "--ckpt_path", tuned / "checkpoints/best.ckpt", *arguments, **how)


def speech(path, seconds):
    samples, rate = soundfile.read(AUDIO / "plain_16k.wav")
    soundfile.write(path, np.resize(samples, int(seconds * rate)), rate)
    return path


def save_vocoder(path, kind=HiFiGAN):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(kind(64).state_dict(), path)
    return path


def test_a_checkpoint_cannot_choose_an_encoder_to_download(run, tuned):
    content = checkpoint(tuned)
    content["lit_tasks"]["encoder"]["name"] = "example-owner/example-encoder"
    torch.save(content, "edited.ckpt")
    said = run("predict", "--ckpt_path=edited.ckpt", "--input", AUDIO / "plain_16k.wav", "--output=out", status=1).err
    assert "downloads nothing" in said


def test_a_folder_of_awkward_audio_is_mirrored(predict):
    said = predict("--input", AUDIO, "--output", "out").err
    assert "Griffin-Lim" in said and "no transcript" in said
    assert all(f"{name}: it {cause}" in said for name, cause in BAD_AUDIO.items())
    assert len(list(Path("out").rglob("*.wav"))) == len(AUDIO_SECONDS)
    for name, (seconds, slack) in AUDIO_SECONDS.items():
        path = Path("out", name + ".wav") if name.startswith("lossy") else Path("out", name).with_suffix(".wav")
        assert abs(soundfile.info(path).duration - seconds) <= slack + 1e-9, name


def test_a_long_recording_keeps_its_length_through_the_vocoder(predict):
    options = ["--model.vocoder", save_vocoder("vocoder.pth"), "--model.sample_steps=1", "--data.text=Words."]
    assert "Griffin-Lim" not in predict("--input", speech("long.wav", 23.3), "--output", "out.wav", *options).err
    samples, rate = soundfile.read("out.wav")
    assert (rate, len(samples)) == (48_000, 23.3 * 48_000) and samples[-200:].all()


def test_the_text_the_reference_and_the_sampler_all_count(predict, clips):
    def result(*options):
        predict("--input", clips.with_name("00.wav"), "--output", "out.wav", *options)
        return soundfile.read("out.wav", dtype="int16")[0]

    plain = result()
    assert np.array_equal(result(), plain)
    for options in (["--data.text=Other words"], ["--data.reference", speech("me.wav", 4)], ["--model.guidance=1"]):
        assert not np.array_equal(result(*options), plain)
    assert len(result("--model.speed=1.25")) == round(len(plain) / 1.25)


def test_a_list_brings_its_transcripts(predict, clips):
    source = write("some.list", f"{clips.with_name('00.wav')}|me|en|Ah.\ngone.wav|me|en|Oh.\n")
    said = predict("--input", source, "--output", "out").err
    assert "no transcript" not in said and "line 2: there is no recording" in said and Path("out/00.wav").is_file()


def test_refusals(predict):
    shutil.copy(AUDIO / "plain_16k.wav", "mine.wav")
    for options, message in [
        (["--input", AUDIO / "empty.wav"], "empty.wav: it is empty."),
        (["--input", "mine.wav", "--data.reference", "mine.wav"], "3 to 10 s of speech, and it has 2.0"),
        (["--input", AUDIO, "--data.text", "Words"], "needs one recording"),
        (["--input", "mine.wav", "--output", "."], "is an input"),
        (["--input", "mine.wav", "--model.vocoder", save_vocoder("v3.pt", BigVGAN)], "v4 needs"),
    ]:
        assert message in predict(*options, status=1).err
    assert Path("mine.wav").read_bytes() == (AUDIO / "plain_16k.wav").read_bytes()


@pytest.mark.parametrize(("name", "kind"), [("v3", BigVGAN), ("v4", HiFiGAN)])
def test_the_vocoder_is_found_where_the_original_keeps_it(name, kind):
    version = VERSIONS[name]
    save_vocoder(Path("pretrained_models", version.vocoder_file), kind)
    render = Renderer(version, None, str(Path("pretrained_models", version.base_file)))
    assert (
        render.name == "vocoder"
        and len(render(torch.zeros(100, 10))) == 10 * version.hop * render.rate / version.mel_rate
    )
    with pytest.raises(UserError, match="is not a vocoder"):
        torch.save({"weight": {}}, "other.pth")
        Renderer(version, "other.pth", None)
