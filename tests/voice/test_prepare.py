import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from datamodules import prepare_voice
from datamodules.voice.demo import write_encoder
from lit_tasks import UserError
from lit_tasks.voice.encoder import SpeechEncoder
from tests.helpers import AUDIO, AUDIO_SECONDS, BAD_AUDIO, rows_of, write

CLEAN = "00.wav\tHH AY1 DH EH1 R .\tNone\tHi there.\n录音.wav\tG UH1 D D EY1\tNone\tGood day\n"
LINES = ["{}00.wav|me|en|Hi | there.", "{}录音.wav|我|EN|Good day"]


@pytest.fixture
def prepare(run, encoder, clips):
    Path("in/wavs").mkdir(parents=True)
    shutil.copy(clips.with_name("00.wav"), "in/wavs")
    shutil.copy(clips.with_name("01.wav"), "in/wavs/录音.wav")
    return lambda *arguments, **how: run("prepare", "--output", "out", "--encoder", encoder, *arguments, **how)


def listed(prefix="wavs/", end="\n"):
    return end.join(line.format(prefix) for line in LINES) + end


def table():
    return Path("out/2-name2text.txt").read_text(encoding="utf-8")


def dropped():
    return {row["clip"]: row["reason"] for row in rows_of("out/dropped.csv")}


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        (listed(), "utf-8", []),
        (listed(end="\r\n\r\n  \r\n"), "utf-8-sig", []),
        (listed(), "utf-16", []),
        (listed(), "gbk", ["--encoding", "gbk"]),
        (listed(), "utf-8-sig", ["--encoding", "gbk"]),
        (listed(), "utf-32", ["--encoding", "gbk"]),
        (listed(".\\wavs\\"), "utf-8", []),
        (listed("D:\\GPT-SoVITS\\output\\wavs\\"), "utf-8", []),
        (listed('\u202a"C:\\gone\\').replace(".wav|", '.wav"|'), "utf-8", ["--audio_folder", "in/wavs"]),
    ],
)
def test_lists_as_people_save_them(prepare, text, encoding, options):
    prepare(write("in/clips.list", text, encoding), *options)
    assert table() == CLEAN and not dropped()


@pytest.mark.parametrize("text", ["00|Hi | there.\n录音|Good day\n", "00|1 | 2|Hi | there.\n录音|Good 3|Good day\n"])
def test_an_ljspeech_table(prepare, text):
    prepare(write("in/metadata.csv", text + "x|a|b\n" * text.count("3")))
    assert table() == CLEAN


def test_a_speakers_name_in_the_third_field_is_not_taken_for_the_text(prepare):
    error = prepare(write("in/metadata.csv", "00|Hello there, everyone.|Anna\n"), status=1).err
    assert "line 1: the third field 'Anna'" in error


@pytest.mark.parametrize(
    "text",
    [
        "audio_file|text|speaker_name\nwavs/00.wav|Hi there.|narrator\nwavs/录音.wav|Good day|narrator\n",
        "Speaker|File Name|Transcript\nme|00|Hi | there.\nme|录音|Good day\n",
        "id|text|normalized_text\n00|Hi 2.|Hi there.\n录音|Good day|\n",
        "vocal_path|speaker_name|language|text\n" + listed(),
    ],
)
def test_a_header_names_the_columns(prepare, text):
    prepare(write("in/metadata.csv", text))
    assert table() == CLEAN and not dropped()


def test_a_header_below_a_title_and_one_with_no_text(prepare):
    prepare(write("in/metadata.csv", "Take 2\nfile|text|speaker\n00|Hi there.|me\n录音|Good day|me\n"))
    assert table() == CLEAN and list(dropped()) == ["metadata.csv, line 1"]
    assert "line 1 is a header with no" in prepare(write("in/metadata.csv", "file|speaker\n00|me\n"), status=1).err


@pytest.mark.parametrize("text", ["00|Hi there|the narrator\n录音|Good day|the narrator\n", "00|Hi there.|narrator\n"])
def test_without_a_header_a_speaker_is_not_taken_for_a_short_text(prepare, text):
    assert "'audio|text|speaker'" in prepare(write("in/metadata.csv", text), status=1).err


@pytest.mark.parametrize(
    "prefix", ["D:\\voices\\output\\wavs\\", "/content/output/wavs/", "output\\wavs\\", "./output/wavs/", ""]
)
def test_the_webuis_output_folder_can_be_moved(prepare, prefix):
    Path("in/asr_opt").mkdir()
    prepare(write("in/asr_opt/wavs.list", listed(prefix)))
    assert table() == CLEAN and not dropped()


def test_a_detected_encoding_is_named_with_a_line(prepare):
    said = prepare(write("in/clips.list", listed(), "gbk")).err
    assert "(GBK), so line 2 has 'wavs/录音.wav|我|EN|Good day'" in said and "--encoding" in said
    assert table() == CLEAN and not dropped()


def test_a_list_that_is_not_in_the_given_encoding_is_refused(prepare):
    error = prepare(write("in/clips.list", listed(), "gbk"), "--encoding", "utf-8", status=1).err
    assert "line 2 is not utf-8" in error and "--encoding" in error and not Path("out").exists()


def test_each_transcript_has_its_own_encoding(prepare):
    write("in/wavs/00.txt", "It’s a good day, isn’t it?", "cp1252")
    Path("in/wavs/录音.txt").write_bytes(Path("in/wavs/00.wav").read_bytes())
    assert "line 1 has 'It’s a good day, isn’t it?'" in prepare("in").err
    assert "录音.txt is not a text file" in dropped()["wavs/录音.wav"] and len(dropped()) == 1


def test_each_bad_line_is_named_with_its_cause(prepare):
    lines = {
        "wavs/00.wav|me|en": "3 field(s)",
        "wavs/00.wav|me|fr|Salut": "language 'fr'",
        "wavs/gone.wav|me|en|Hello": "no recording 'wavs/gone.wav'",
        "other/00.wav|me|en|Hello": "no recording",
        "wavs/00.wav|me|en|Again": "listed already, in clips.list, line 1",
        "wavs/录音.wav|me|en|你好": "nothing to pronounce",
    }
    said = prepare(write("in/clips.list", "\n".join(["wavs/00.wav|me|en|Hello", *lines]))).err
    for number, cause in enumerate(lines.values(), 2):
        reason = dropped()[f"clips.list, line {number}"]
        assert cause in reason and f"line {number}: {reason}" in said


def test_with_no_usable_clip_every_reason_is_given(prepare):
    error = prepare("in", status=1).err
    assert "wavs/00.wav: there is no 00.txt beside it" in error and "录音.txt" in error


def test_awkward_audio(prepare):
    shutil.copytree(AUDIO, "audio")
    for name in [*AUDIO_SECONDS, *BAD_AUDIO]:
        write(Path("audio", name).with_suffix(".txt"), "Some words.")
    soundfile.write("audio/loud.wav", np.full(32_000, 3.0), 32_000, "FLOAT")
    soundfile.write("audio/long.wav", np.full(21 * 8000, 0.1), 8000)
    assert "truncated.wav is shorter than its header says" in prepare("audio").err
    causes = BAD_AUDIO | {"very_short.wav": "0.66 to 20 s", "silent.wav": "is silent"}
    causes |= {"loud.wav": "peaks at 3", "long.wav": "lasts 21.00 s"}
    assert dropped().keys() == causes.keys() and all(cause in dropped()[name] for name, cause in causes.items())
    names = [line.split("\t")[0] for line in table().splitlines()]
    assert len(set(names)) == len(AUDIO_SECONDS) - 2 and sum(name.startswith("plain_16k-") for name in names) == 2
    for name in set(names) & AUDIO_SECONDS.keys():
        path, (seconds, slack) = Path("out/5-wav32k", name), AUDIO_SECONDS[name]
        with path.open("rb") as file:
            pcm, rate = soundfile.read(file, dtype="int16")
        assert rate == 32_000 and path.stat().st_size == 44 + 2 * len(pcm) and abs(len(pcm) / rate - seconds) <= slack
        assert np.abs(np.diff(pcm.astype(int))).max() < 40_000, "a sample wrapped round"
        speech = torch.load(f"out/4-cnhubert/{name}.pt", weights_only=True)
        assert speech.shape == (1, 32, (-(-len(pcm) // 2) - 400) // 320 + 1)


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_only_what_is_new_or_changed_is_prepared(prepare, clips):
    source = write("in/clips.list", listed())
    prepare(source)
    assert "of which 0 are new" in prepare(source).err
    shutil.copy(clips.with_name("02.wav"), "in/wavs/00.wav")
    shutil.copy(clips.with_name("03.wav"), "in/wavs")
    said = prepare(write(source, listed().replace("Good day", "Good night") + "wavs/03.wav|me|en|More")).err
    assert "has 3 clips" in said and "of which 2 are new" in said
    prepare(source, "--output", "fresh")
    assert contents("out") == contents("fresh")
    assert "left out of training: '03.wav'" in prepare(write(source, listed())).err


def test_an_interrupted_preparation_goes_on(run, clips, encoder, experiment, monkeypatch):
    encode, calls = SpeechEncoder.__call__, []

    def until_ctrl_c(self, samples):
        if len(calls) == 3:
            raise KeyboardInterrupt
        calls.append(samples)
        return encode(self, samples)

    with monkeypatch.context() as patch:
        patch.setattr(SpeechEncoder, "__call__", until_ctrl_c)
        run("prepare", clips, "--output", "out", "--encoder", encoder, status=130)
    assert "not a finished" in run("fit", "--config", "voice-demo", "--data.root", "out", status=1).err
    assert "of which 5 are new" in run("prepare", clips, "--output", "out", "--device", "cpu").err
    assert contents("out") == contents(experiment)


def test_refusals(clips, encoder, experiment, webui):
    before = contents(experiment), contents(webui)
    for arguments, message in [
        ((clips, webui, encoder), "prepared by another program"),
        ((clips, experiment, write_encoder(Path("wider"), 48)), "with another encoder"),
        ((clips, "out", "nowhere"), "pretrained_models/chinese-hubert-base"),
        ((write("commas.csv", "a,b\n"), "out"), "line 1 has no '|'"),
        (("gone.list", "out"), "does not exist"),
    ]:
        with pytest.raises(UserError) as refusal:
            prepare_voice(*arguments)
        assert message in str(refusal.value)
    assert before == (contents(experiment), contents(webui))
