"""`lightning speak`, and how it cuts a text."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import lit_tasks
from lit_tasks.voice import speaking
from lit_tasks.voice.gpt.decoding import Sampler
from lit_tasks.voice.gpt.files import read_weights
from lit_tasks.voice.splitting import METHODS, split
from lit_tasks.voice.synthesis import Sampling
from tests.helpers import write
from tests.voice.gpt_helpers import SPEECH, write_bert

TEXT = "Ah oh ee ooh. Eh ooh ah oh!"


@pytest.fixture(scope="module")
def voice(tuned):
    return lit_tasks.load(tuned / "checkpoints/last.ckpt")


@pytest.fixture(scope="module")
def gpt(first_stage):
    return lit_tasks.load(first_stage / "checkpoints/last.ckpt")


@pytest.fixture
def speak(run, tuned, first_stage):
    models = ["--ckpt_path", tuned / "checkpoints/last.ckpt", "--gpt", first_stage / "checkpoints/last.ckpt"]
    return lambda *options, status=0: run("speak", *models, "--output=out.wav", *options, status=status)


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (
            "Dr. Lee paid $3.50 at 9:30 a.m. on Jan. 5. Really?",
            ["Dr. Lee paid $3.50 at 9:30 a.m. on Jan. 5.", "Really?"],
        ),
        ('"Go home." So did I. J. K. Rowling left', ['"Go home."', "So did I.", "J. K. Rowling left."]),
        ("See example.com, e.g. today!!! It is 5,-3 or -.5", ["See example.com, e.g. today!", "It is 5,-3 or -.5."]),
        ("ok\nThird line\n* * *\n", ["ok Third line."]),
        ("他说：“你好。”我们明天见！好", ["他说：“你好。”", "我们明天见！好。"]),
        ("... !", []),
    ],
)
def test_a_text_is_cut_at_its_sentences(text, pieces):
    assert split(text, "auto") == pieces


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("text", "longest"), [("many words " * 200, 511), ("好" * 700, 171)], ids=["en", "zh"])
def test_a_text_with_no_stop_is_cut_too(text, longest, method):
    pieces = split(text, "auto", method)
    assert max(map(len, pieces)) <= longest
    assert re.findall(r"[a-z]+|好", " ".join(pieces)) == re.findall(r"[a-z]+|好", text)


def test_the_command_writes_what_python_returns(speak, voice, gpt):
    said = speak("--input", write("text.txt", TEXT, "utf-16"))
    (written, rate), (audio, same_rate) = soundfile.read("out.wav"), voice.speak(TEXT, gpt=gpt, batch_size=1)
    assert said.out == "out.wav\n" and re.search(r"2/2, [\d.]+ phonemes a second: 'Eh ooh", said.err)
    assert rate == same_rate and np.abs(written - audio.numpy()).max() < 1e-3 < audio.std()


def test_pieces_are_independent_and_pauses_are_true_seconds(voice, gpt):
    (both, rate), (second, _) = voice.speak(TEXT, gpt, pause=0.5), voice.speak("Eh ooh ah oh!", gpt)
    assert torch.equal(both[-len(second) :], second)
    before = both[: -len(second)]
    assert not before[-rate // 2 :].any() and before[-rate // 2 - 50 : -rate // 2].any()
    assert len(voice.speak("Eh ooh ah oh!", gpt, speed=2)[0]) == pytest.approx(len(second) / 2, rel=0.1)


def deaf_gpt(end):
    """Write a first stage that gives the end this logit and every token 0, whatever the text."""
    content = torch.load(SPEECH / "tiny-e2.ckpt", weights_only=True)
    weights = content["weight"]
    weights["model.h.layers.0.norm2.weight"].zero_(), weights["model.h.layers.0.norm2.bias"].fill_(1 / 8)
    weights["model.ar_predict_layer.weight"].zero_()[-1] = end
    torch.save(content, "deaf.ckpt")
    return "deaf.ckpt"


@pytest.mark.parametrize(("end", "fault"), [(-9, "never ended"), (9, "has 29.5 phonemes a second")])
def test_a_piece_that_keeps_failing_is_named(speak, end, fault):
    said = speak("--text=Seven and six.", "--gpt", deaf_gpt(end)).err
    assert "may not fit" in said and f"Warning: piece 1, 'Seven and six.', {fault}" in said


def test_a_failed_draw_is_drawn_again(voice):
    reference, first_stage = voice._spoken_reference(None, None, "en", None), read_weights(Path(deaf_gpt(-0.01)))
    delivery = speaking.Delivery(Sampler(top_k=1025), Sampling(1))
    narrator = speaking.Narrator(
        first_stage.network(), voice.network, voice._load_encoder(""), None, reference, delivery
    )
    pieces = speaking.read_pieces(
        "".join(f"Seven times {count} is not seventeen. " for count in range(8)), "en", "cut5"
    )

    def long_enough(results):
        return {at for at, each in enumerate(results) if len(each.tokens) >= len(pieces[at].phonemes)}

    first, second, third = (long_enough(narrator.draw(pieces, number)) for number in range(3))
    assert long_enough(narrator.tokens(pieces)) == first | second | third > first


def test_everything_is_found_in_the_models_folder(run, experiment, encoder, clips, first_stage, voice):
    base = Path("MODELS/gsv-v4-pretrained/s2Gv4.pth")
    voice.export("merged", base)
    shutil.copy(first_stage / "GPT_weights/singer-e6.ckpt", "MODELS/s1v3.ckpt")
    write_bert(Path("MODELS/chinese-roberta-wwm-ext-large"))
    shutil.copytree(encoder, f"MODELS/{encoder.name}")
    fit = ["fit", "--config=voice-gpt", "--data.root", experiment, "--model.base=MODELS/s1v3.ckpt"]
    assert "s2Gv4.pth" in run(*fit, "--trainer.fast_dev_run=true").err

    tuning = lit_tasks.VoiceLoRA("v4", base, size="tiny")
    tuning.build()
    run("import", *tuning.export("gpt-sovits", "lora.pth"), "--base", base, "--output=voice.ckpt")
    command = ["speak", "--ckpt_path=voice.ckpt", "--output=out.wav", "--sample_steps=1", "--text=你好，OK我们走吧。"]
    assert "--reference" in run(*command, status=1).err
    wave, rate = soundfile.read(clips.parent / "00.wav")
    soundfile.write("clip.wav", np.resize(wave, 3 * rate), rate)
    assert "--reference_text" in run(*command, "--reference=clip.wav", status=1).err
    write("clip.txt", "Ah")
    said = run(*command, "--reference=clip.wav").err
    assert "s1v3.ckpt" in said and "transcript is probably not" in said
    before = Path("out.wav").read_bytes()
    Path("MODELS").rename("MOVED")
    run(*command, "--reference=clip.wav", "--gpt=MOVED/s1v3.ckpt")
    assert Path("out.wav").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text=?!"], "nothing to pronounce"),
        (["--text=Ah", "--language=fr"], "--language"),
        (["--text=Ah", "--top_p=2"], "--top_p"),
        (["--text=Ah", "--split=words"], "--split"),
        (["--text=Ah", "--output=out.mp3"], ".wav"),
        (["--text=Ah", "--reference=absent.wav"], "absent.wav"),
        (["--text=你好"], "--bert"),
        (["--input=absent.txt"], "absent.txt"),
    ],
)
def test_mistakes_are_named(speak, options, message):
    assert message in speak(*options, status=1).err and not Path("out.wav").exists()


def test_stages_that_do_not_belong_together_are_refused(speak, tuned, first_stage, gpt):
    assert "--gpt" in speak("--text=Ah", "--ckpt_path", first_stage / "checkpoints/last.ckpt", status=1).err
    assert "not hold a first stage" in speak("--text=Ah", "--gpt", tuned / "checkpoints/last.ckpt", status=1).err
    other = lit_tasks.VoiceLoRA(base="demo-singer", size="tiny")
    other.build()
    other._reference = {"pcm": torch.ones(32_000), "text": torch.tensor([5])}
    with pytest.raises(lit_tasks.UserError, match="another codebook"):
        other.speak("Ah", gpt)
