"""Encoding and decoding: in memory, in streams, and through files."""

import io
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lit_tasks
from lit_tasks import UserError
from lit_tasks.codec import bitstream
from lit_tasks.media.audio import inspect_audio, read_audio
from tests.codec.parts import started, tiny
from tests.helpers import AUDIO, AUDIO_SECONDS, BAD_AUDIO, write

QUICK = settings(max_examples=25, deadline=None, derandomize=True)
STYLES = [{}, {"causal": True}, {"causal": True, "padding": "reflect"}, {"padding": "zeros", "code_size": 3}]
SPEECH = AUDIO / "plain_16k.wav"


@pytest.fixture(scope="module", params=STYLES, ids=str)
def codec(request):
    return started(ratios=[3, 4], bandwidths=[2.001, 6.003], **request.param)


@QUICK
@given(st.lists(st.integers(0, 70), min_size=1, max_size=6).filter(sum))
def test_any_chunks_give_the_result_of_the_whole(codec, sizes):
    audio = torch.randn(2, 1, sum(sizes), generator=torch.Generator().manual_seed(len(sizes))) / 4
    generator = codec.generator
    with torch.no_grad():
        whole_codes = generator.quantizer.encode(generator.encoder(audio), 3)
        whole_audio = generator.decoder(generator.quantizer.decode(whole_codes))
    encoder, decoder = codec.stream_encoder(), codec.stream_decoder()
    codes = [*map(encoder.push, audio.split(sizes, -1)), encoder.finish()]
    assert whole_codes.shape == (2, 3, -(-sum(sizes) // 12)) and torch.equal(torch.cat(codes, -1), whole_codes)
    torch.testing.assert_close(torch.cat([*map(decoder.push, codes), decoder.finish()], -1), whole_audio)


@QUICK
@given(st.lists(st.integers(1, 90), min_size=1, max_size=5))
def test_each_clip_of_a_padded_batch_gets_its_own_codes(codec, lengths):
    audio = torch.randn(len(lengths), 1, 90, generator=torch.Generator().manual_seed(0)) / 4
    batch = codec.encode(audio, lengths=torch.tensor(lengths))
    assert batch.shape == (len(lengths), 3, 8)
    for codes, clip, length in zip(batch, audio, lengths, strict=True):
        alone = codec.encode(clip[None, :, :length])[0]
        assert torch.equal(codes[:, : alone.shape[1]], alone)


def test_latents_are_what_the_quantizer_is_given(codec):
    audio = torch.randn(2, 1, 100) / 4
    torch.testing.assert_close(codec.latents(audio), codec.generator.encoder(audio).detach())


@pytest.mark.parametrize(
    ("rate", "ratios", "size", "asked", "count", "kbps"),
    [(24000, [8, 8, 6, 5], 2048, 1.1, 8, 1.1), (44100, [8, 8, 4, 2], 1024, 7.76, 9, 7.751953125)],
)
def test_bit_rates_follow_the_true_frame_rate(rate, ratios, size, asked, count, kbps):
    codec = tiny(sample_rate=rate, ratios=ratios, codebook_size=size, bandwidths=[asked], width=2)
    assert (len(codec.generator.quantizer.codebooks), codec.bandwidths) == (count, [pytest.approx(kbps)])
    assert codec.generator.shape.codebooks_at(float(f"{kbps:g}")) == count


def test_a_first_release_checkpoint_keeps_its_codebooks_at_a_fractional_frame_rate():
    # It took 12.5 frames a second for 13, and so built 7 codebooks for 0.3 kbit/s, where 8 fit.
    codec = started(ratios=[8, 8, 10], width=2, bandwidths=[0.2625])
    codec.on_save_checkpoint(saved := {"state_dict": codec.state_dict()})
    entry = saved["lit_tasks"]
    entry["blueprint"] = {name: value for name, value in codec.blueprint.items() if name != "fixed_codebooks"}
    for options in (entry["blueprint"], entry["options"], saved["hyper_parameters"]):
        options["bandwidths"] = [0.3]
    torch.save(saved, "old.ckpt")
    audio = torch.randn(1, 1, 2000) / 4
    for opened in (lit_tasks.load("old.ckpt"), lit_tasks.Codec(init_from="old.ckpt")):
        assert opened.bandwidths == [0.2625] and torch.equal(opened.encode(audio), codec.encode(audio))


def test_long_audio_is_worked_through_in_pieces_with_the_same_result():
    codec, audio = started(), torch.randn(1, 1, 300_001) / 4
    with torch.no_grad():
        whole = codec.generator(audio, 3)[0]
    # A near tie between two entries may fall either way.
    assert ((codec(audio) - whole).abs() > 1e-4).float().mean() < 0.002


def test_a_causal_codec_answers_each_frame_at_once():
    codec, audio = started(causal=True), torch.randn(1, 1, 80) / 4
    encoder, decoder = codec.stream_encoder(), codec.stream_decoder()
    heard = [decoder.push(encoder.push(frame)) for frame in audio.split(8, -1)]
    assert [piece.shape[-1] for piece in heard] == [8] * 10
    torch.testing.assert_close(torch.cat(heard, -1), codec(audio))


def test_bandwidths_choose_leading_codebooks_and_report_the_cap(capsys):
    codec, audio = started(), torch.randn(2, 1, 99)
    codes = codec.encode(audio)
    assert codec.bandwidths == [3, 6, 9] and codec.decode(codes, length=99).shape == (2, 1, 99)
    for bandwidth, count in ((0.1, 1), (6, 2), (8.9, 2), (0, 3), (24, 3)):
        assert torch.equal(codec.encode(audio, bandwidth=bandwidth), codes[:, :count])
    assert capsys.readouterr().err.strip() == "Warning: 24 kbit/s is capped at this model's 9."


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda codec: tiny().encode(torch.zeros(1, 1, 9)), "never been trained"),
        (lambda codec: codec.encode(torch.zeros(1, 2, 9)), r"\[batch, 1, samples\]"),
        (lambda codec: codec.encode(torch.full((1, 1, 9), torch.nan)), "not finite"),
        (lambda codec: codec.encode(torch.zeros(1, 1, 9), -1), "bandwidth"),
        (lambda codec: codec.encode(torch.zeros(2, 1, 9), lengths=[9]), "2 whole numbers of samples"),
        (lambda codec: codec.encode(torch.zeros(1, 1, 9), lengths=[10]), "from 1 to 9"),
        (lambda codec: codec.decode(torch.full((1, 1, 9), -1)), "between 0 and 7"),
        (lambda codec: codec.decode(torch.zeros(1, 4, 9).long()), "1 to 3 codebooks"),
        (lambda codec: codec.decode(torch.zeros(1, 1, 2).long(), length=17), "hold 16 samples"),
        (lambda codec: tiny(codebook_size=1000), "power of two"),
        (lambda codec: tiny(bandwidths=[1]), "must reach 3 kbit/s"),
        (lambda codec: tiny(ratios=[0]), "ratios"),
        (lambda codec: tiny(width=4096), "past 4096 channels"),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises(UserError, match=message):
        use(started())


@QUICK
@given(st.integers(1, 15), st.integers(1, 5), st.lists(st.integers(0, 700), min_size=1, max_size=4))
def test_packed_codes_come_back_and_waste_no_byte(tmp_path_factory, bits, codebooks, sizes):
    codes = np.random.default_rng(bits).integers(2**bits, size=(codebooks, sum(sizes)))
    path, header = tmp_path_factory.getbasetemp() / "packed", bitstream.Header(codebooks, bits, bytes(12), 8000, 1)
    with path.open("wb") as file:
        writer = bitstream.Writer(file, bits)
        for block in np.split(codes, np.cumsum(sizes)[:-1], 1):
            writer.add(block)
        writer.finish(header)
    assert path.stat().st_size == 35 + -(-codes.size * bits // 8)
    assert np.array_equal(np.concatenate([codes[:, :0], *bitstream.read_codes(path, header, sum(sizes))], 1), codes)


def test_the_layout_of_version_2():
    writer = bitstream.Writer(file := io.BytesIO(), 10)
    writer.add(np.array([[1, 1023], [512, 2]]))
    writer.finish(bitstream.Header(2, 10, b"abcdefghijkl", 16000, 480))
    fields = b"LTAC\x02\x02\x0aabcdefghijkl" + (16000).to_bytes(4, "little") + (480).to_bytes(8, "little")
    codes = int("0000000001" "1000000000" "1111111111" "0000000010", 2).to_bytes(5, "big")  # fmt: skip
    assert file.getvalue() == fields + zlib.crc32(codes + fields).to_bytes(4, "little") + codes


def test_a_models_fingerprint_is_fixed_by_its_weights():
    generator = tiny().generator
    for place, tensor in enumerate(generator.state_dict().values()):
        tensor.fill_(place)
    # Stored bitstreams open only while this stays the same.
    assert generator.whole_fingerprint()[:12].hex() == "ad128de0ad16e7f18abde045"
    assert generator.fingerprint()[:12].hex() == "bd7a01dedab048777dfe22c2"


def test_every_awkward_file_makes_the_round_trip(run, coded):
    model = ["--ckpt_path", coded / "checkpoints/best.ckpt"]
    said = run("encode", *model, "--input", AUDIO, "--output", "codes", "--bandwidth", 1).err
    assert all(said.count(f"{name} {reason}") == 1 for name, reason in BAD_AUDIO.items()) and "skipped 3" in said
    run("decode", *model, "--input", "codes", "--output", "heard")
    run("predict", *model, "--input", AUDIO, "--output", "predicted")
    for folder in ("heard", "predicted"):
        assert len(list(Path(folder).rglob("*.*[!2]"))) == len(AUDIO_SECONDS)
    for name in AUDIO_SECONDS:
        source = inspect_audio(AUDIO / name)
        stem = name if name.startswith(("lossy", "truncated")) else str(Path(name).with_suffix(""))
        frames = -(-len(read_audio(AUDIO / name, 8000)) // 80)
        assert Path(f"codes/{stem}.ltc").stat().st_size == 35 + -(-frames * 10 // 8)  # 1 kbit/s is 10 bits a frame
        predicted = f"predicted/{stem.replace('truncated.wav', 'truncated')}.wav"
        for output in map(soundfile.info, (f"heard/{stem}.wav", predicted)):
            assert (output.frames, output.samplerate) == (source.frames, source.rate), name


def test_files_hold_what_the_python_methods_give(run, coded):
    path = coded / "checkpoints/best.ckpt"
    codec, audio = lit_tasks.load(path), torch.from_numpy(read_audio(SPEECH, 8000))[None, None]
    for name in ("one.ltc", "one.npy"):
        run("encode", "--ckpt_path", path, "--input", SPEECH, "--output", name)
        run(
            "decode",
            "--ckpt_path",
            path,
            "--input",
            name,
            "--output",
            "one.wav",
            "--sample_rate",
            8000,
            "--bandwidth",
            1,
        )
        np.testing.assert_allclose(soundfile.read("one.wav")[0], codec(audio, 1)[0, 0], atol=1e-4)
    assert np.array_equal(np.load("one.npy"), codec.encode(audio)[0])


def test_any_damage_to_a_stream_is_refused():
    codec = started()
    good = codec.encode_files(AUDIO / "very_short.wav", "good.ltc")[0].read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(len(good)))
    for bad in (*flipped, *(good[:at] for at in range(len(good))), good + b"\0"):
        Path("bad.ltc").write_bytes(bad)
        with pytest.raises(UserError, match=r"bad\.ltc .*(damaged|cut off)"):
            codec.decode_files("bad.ltc", "bad.wav")
    assert not Path("bad.wav").exists()
    codec.generator.encoder[-1].bias.data += 1e-3
    with pytest.raises(UserError, match=r"good\.ltc was made by another model"):
        codec.decode_files("good.ltc", "good.wav")


@pytest.mark.parametrize("codes", [np.float32([[1]]), np.int16([[8]]), np.zeros((4, 2), int), np.array([[None]])])
def test_an_array_that_is_not_this_models_codes_is_refused(codes):
    np.save("codes.npy", codes)
    with pytest.raises(UserError, match=r"codes\.npy"):
        started().decode_files("codes.npy", "out.wav")


def test_jobs_refuse_a_lone_bad_file_and_spare_recordings(run, coded, classified):
    model = ["--ckpt_path", coded / "checkpoints/best.ckpt"]
    for verb in ("encode", "predict"):
        for name in BAD_AUDIO:
            said = run(verb, *model, "--input", AUDIO / name, "--output", "out", status=1).err
            assert name in said.splitlines()[-1] and not Path("out").joinpath(name).with_suffix(".ltc").exists()
    shutil.copy(SPEECH, write("mine/a.wav", ""))
    run("encode", *model, "--input", "mine", "--output", "mine")
    assert "did not write it" in run("decode", *model, "--input", "mine", "--output", "mine", status=1).err
    assert "did not write it" in run("encode", *model, "--input", SPEECH, "--output", "mine/a.wav", status=1).err
    assert "is an input" in run("predict", *model, "--input", "mine", "--output", "mine", status=1).err
    assert Path("mine/a.wav").read_bytes() == SPEECH.read_bytes()
    other = ["--ckpt_path", classified / "checkpoints/best.ckpt"]
    assert "not a Codec" in run("encode", *other, "--input", SPEECH, "--output", "a.ltc", status=1).err
