"""Mimi, DAC and EnCodec beside their own classes in transformers."""

import copy
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import lit_tasks
from lit_tasks import UserError
from lit_tasks.codec.networks import stages
from tests import ranks
from tests.codec.published import FULL_SIZE, MIMI, SETTINGS, coded_by, noise, randomised, tiny_model
from tests.helpers import checkpoint, differing, metrics, relative_error, trainer, write

QUICK = settings(max_examples=12, deadline=None, derandomize=True)
GAN = {"discriminator_width": 2, "stft_sizes": [64], "periods": [3], "scales": 0, "discriminator_start": 2}
FLAGS = ["--config=codec", *(f"--model.{name}={value}" for name, value in GAN.items())]
FLAGS += ["--data.demo=true", "--data.segment_seconds=0.1", "--data.batch_size=2"]
FLAGS += ["--data.val_segments=2", "--data.val_seconds=0.3", "--trainer.max_steps=3", "--model.ramp_steps=0"]
each_kind = pytest.mark.parametrize("kind", SETTINGS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(kind):
        tiny_model(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return folder_of


@pytest.fixture(scope="module")
def ours(saved):
    """Codecs that tests must not change."""
    return functools.cache(lambda kind: opened(saved(kind)))


def opened(folder, **options):
    codec = lit_tasks.Codec(init_from=folder, **GAN | options)
    codec.built()
    return codec


def assert_same(codec, model, audio):
    codes, heard = coded_by(model, audio)
    assert torch.equal(codec.encode(audio), codes) and relative_error(codec(audio), heard) < 1e-4
    return codes


@each_kind
@pytest.mark.parametrize("length", [1, 160, 799, 2401])
def test_codes_and_audio_are_those_of_the_class(ours, kind, length):
    codes = assert_same(ours(kind), tiny_model(kind), noise(tiny_model(kind), length))
    assert codes.shape[1] == 4 and (length < 2000 or len(codes[:, 0].unique()) > 3)


@pytest.mark.parametrize(
    "other",
    [
        {"use_causal_conv": False, "pad_mode": "reflect"},
        {"num_residual_layers": 2, "trim_right_ratio": 0.5, "attention_dropout": 0.5},
    ],
)
def test_so_are_those_of_a_mimi_with_other_settings(other):
    (model := randomised("Mimi", MIMI | other)).save_pretrained("other")
    assert_same(opened("other"), model, noise(model, 1234))


def test_mimis_attention_is_carried_from_piece_to_piece(ours):
    assert_same(ours("mimi"), tiny_model("mimi"), noise(tiny_model("mimi"), 600 * 80, rows=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_published_sizes_compute_as_their_classes(name):
    (model := randomised(*FULL_SIZE[name])).save_pretrained("full")
    codec, audio = opened("full"), noise(model, 52_300 if name.endswith("48k") else 5300, rows=1)
    codes, heard = coded_by(model, audio)
    assert (codec.encode(audio) == codes).float().mean() >= 0.995 and len(codes.unique()) > 20
    assert relative_error(codec.decode(codes, audio.shape[-1], codec.scales(audio)), heard) < 1e-4


@QUICK
@pytest.mark.parametrize("kind", ["mimi", "dac", "encodec-32k"])
@given(st.lists(st.integers(0, 700), min_size=1, max_size=5).filter(sum))
def test_any_chunks_give_the_result_of_the_whole(ours, kind, sizes):
    audio, encoder, decoder = (
        noise(tiny_model(kind), sum(sizes)),
        ours(kind).stream_encoder(),
        ours(kind).stream_decoder(),
    )
    whole_codes, whole_audio = coded_by(tiny_model(kind), audio)
    codes = [*map(encoder.push, audio.split(sizes, -1)), encoder.finish()]
    heard = torch.cat([*map(decoder.push, codes), decoder.finish()], -1)
    assert torch.equal(torch.cat(codes, -1), whole_codes) and heard.shape[-1] % ours(kind).generator.shape.hop == 0
    assert relative_error(heard[..., : sum(sizes)], whole_audio) < 1e-4


def test_mimi_answers_each_frame_at_once(ours):
    encoder, decoder = ours("mimi").stream_encoder(), ours("mimi").stream_decoder()
    frames = noise(tiny_model("mimi"), 800).split(160, -1)
    assert [decoder.push(encoder.push(frame)).shape[-1] for frame in frames] == [160] * 5


@QUICK
@each_kind
@given(st.lists(st.integers(1, 1700), min_size=1, max_size=4))
def test_each_clip_of_a_padded_batch_gets_its_own_codes(ours, kind, lengths):
    audio = noise(tiny_model(kind), 1700, len(lengths))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "_HUGE_WEIGHT", 1000)  # so that the deep convolutions batch, as at full size
        batch = ours(kind).encode(audio, lengths=lengths)
    for codes, clip, length in zip(batch, audio, lengths, strict=True):
        alone = ours(kind).encode(clip[None, :, :length])[0]
        assert torch.equal(codes[:, : alone.shape[1]], alone) and not codes[:, alone.shape[1] :].any()


@each_kind
def test_the_training_pass_is_what_coding_gives_at_any_number_of_codebooks(ours, kind):
    codec, audio = ours(kind), noise(tiny_model(kind), 700)
    assert codec.training
    each = [codec(audio, codec.generator.shape.kbps(count)) for count in (1, 3)]
    assert relative_error(codec.generator(audio, 1)[0].detach(), each[0]) < 1e-4 < relative_error(*each)
    dropped = codec.generator(audio, 3, torch.tensor([1, 3]))[0].detach()
    assert relative_error(dropped, torch.stack([each[0][0], each[1][1]])) < 1e-4


def test_latents_are_the_encoders_and_dacs_losses_keep_their_own_weights(ours):
    model, audio = tiny_model("dac"), noise(tiny_model("dac"), 800)
    torch.testing.assert_close(ours("dac").latents(audio), model.encoder(audio))
    loss = ours("dac").options.commit_weight * ours("dac").generator(audio, 4)[1]
    torch.testing.assert_close(loss, model.encode(audio).loss[0])


def test_mimis_entries_follow_its_weights(saved):
    codec, audio = opened(saved("mimi")), noise(tiny_model("mimi"), 800)
    before = codec.encode(audio, 0.2)
    weights = codec.state_dict()
    flipped = {key: value.flip(0) for key, value in weights.items() if key.endswith(("embed_sum", "cluster_usage"))}
    codec.load_state_dict(weights | flipped)
    assert torch.equal(codec.encode(audio, 0.2), 15 - before)
    assert codec.double().generator.latents_of(before).dtype == torch.float64


@each_kind
def test_a_tuned_decoder_keeps_the_tokens_and_goes_back_to_its_class(run, saved, kind):
    mode = [] if kind in ("mimi", "dac") else ["--model.mode=decoder"]
    run("import", saved(kind), "--output=start.ckpt")
    run("encode", "--ckpt_path=start.ckpt", "--input", write_noise("a.wav", 2001), "--output=a.ltc")
    run("fit", *FLAGS, *mode, "--ckpt_path=start.ckpt", "--model.lr=1e-3", "--trainer.default_root_dir=run")
    assert "train/discriminator_loss" in (last := checkpoint("run")["lit_tasks"]["history"][-1])
    assert last["val/tokens_changed"] == 0
    run("decode", "--ckpt_path=run/checkpoints/last.ckpt", "--input=a.ltc", "--output=a-heard.wav")
    run("export", "--ckpt_path=run/checkpoints/last.ckpt", "--format=safetensors", "--output=out")

    before, after = (safetensors.torch.load_file(Path(folder, "model.safetensors")) for folder in (saved(kind), "out"))
    assert {f"generator.{key}" for key in before} <= checkpoint("run")["state_dict"].keys()
    assert {key.split(".")[0].removesuffix("_transformer") for key in differing(before, after)} - {"upsample"} == {
        "decoder"
    }
    model, report = type(tiny_model(kind)).from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert transformers.AutoFeatureExtractor.from_pretrained("out").sampling_rate == 8000
    assert_same(lit_tasks.load("run/checkpoints/last.ckpt"), model.eval(), noise(model, 1000))


@each_kind
def test_mode_all_trains_every_parameter(saved, kind):
    codec = opened(saved(kind), mode="all", lr=1e-2, ramp_steps=0, weight_decay=0, quantizer_dropout=0)
    before, batches = (
        copy.deepcopy(dict(codec.generator.named_parameters())),
        DataLoader(noise(tiny_model(kind), 800, 4), 2),
    )
    trainer(max_steps=2, enable_checkpointing=False, precision="bf16-mixed").fit(codec, batches, batches)
    assert len(differing(before, dict(codec.generator.named_parameters()))) == len(before)
    assert codec.history[0]["val/tokens_changed"] > 0
    decoder, encoder = (group["lr"] for group in codec.trainer.optimizers[0].param_groups)
    assert encoder == pytest.approx(decoder / 10)


@pytest.mark.slow
def test_mimi_is_tuned_on_two_ranks_and_resumes_without_its_source(run):
    tiny_model("mimi").save_pretrained("source")
    ranks.command("fit", *FLAGS, "--model.init_from=source", "--model.lr=1e-3", "--trainer.default_root_dir=run")
    assert metrics("run")["val/mel_distance_in_band"] < metrics("run")["baseline/mel_distance_in_band"]
    baseline = metrics("run")["baseline/mel_distance"]
    Path("source/model.safetensors").unlink()
    run("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_steps=5", "--trainer.devices=1")
    assert (metrics("run")["step"], metrics("run")["baseline/mel_distance"]) == (5, baseline)


def write_noise(path, length, channels=2):
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.2, (length, channels)), 8000, "FLOAT")
    return path


@pytest.mark.parametrize("format", ["ltc", "npy"])
@pytest.mark.parametrize(("length", "channels"), [(1530, 2), (100, 1), (900, 3)])
def test_the_stereo_encodecs_files_carry_its_scales(ours, format, length, channels):
    # At 1,530 samples, the last two chunks are both short.
    codec, source = ours("encodec-48k"), write_noise("a.wav", length, channels)
    (codes,) = codec.encode_files(source, "codes", format=format, channels="keep")
    heard = soundfile.read(codec.decode_files(codes, "heard.wav")[0], always_2d=True)[0]
    audio = torch.tensor(soundfile.read(source, always_2d=True, dtype="float32")[0].T)[None]
    expected = codec(audio[:, [0, min(channels - 1, 1)]])[0, :channels].clamp(-1, 1)
    assert heard.shape == (length, channels)
    np.testing.assert_allclose(heard[:, :2].T, expected, atol=1e-4)


def test_the_stereo_encodec_needs_its_scales_and_survives_opposite_phase(ours):
    codec, left = ours("encodec-48k"), noise(tiny_model("mimi"), 800)
    assert codec.scales(torch.cat([left, -left], 1)).min() > 0.1
    np.save("bare.npy", (codes := codec.encode(left.expand(-1, 2, -1)))[0])
    for misuse, message in (
        (lambda: codec.decode(codes), "the `scales`"),
        (lambda: codec.decode(codes, 700, torch.ones(2, 1)), "has 9 frames"),
        (codec.stream_encoder, "cannot stream"),
        (lambda: codec.decode_files("bare.npy", "a.wav"), "lacks the scales"),
        (lambda: codec.encode_files(write_noise("b.wav", 9), "b.npy"), "an array cannot hold"),
    ):
        with pytest.raises(UserError, match=message):
            misuse()


@each_kind
def test_other_ways_to_save_a_model_give_the_same_one(saved, ours, kind):
    model = randomised(*SETTINGS[kind])
    if kind == "dac":
        model.apply_weight_norm()
    old_names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    weights = {
        functools.reduce(lambda key, pair: key.replace(*pair), old_names.items(), key): value
        for key, value in model.state_dict().items()
    }
    write("other/config.json", (saved(kind) / "config.json").read_text(encoding="utf-8"))
    torch.save(weights, "other/pytorch_model.bin")
    torch.testing.assert_close(
        opened("other/pytorch_model.bin").generator.state_dict(), ours(kind).generator.state_dict()
    )


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("dac", {"model_type": "xcodec"}, "type 'xcodec'. The supported codecs are"),
        ("dac", {"n_codebooks": 5}, "missing, extra or misshapen"),
        ("mimi", {"codebook_size": "many"}, "transformers cannot build this Mimi"),
        ("mimi", {"pad_mode": "circular"}, "pad_mode=circular"),
        ("encodec-48k", {"chunk_length_s": None}, "time_group_norm without a chunk_length_s"),
    ],
)
def test_what_is_not_supported_is_named(run, kind, change, message):
    tiny_model(kind).save_pretrained("odd")
    write("odd/config.json", json.dumps(json.loads(Path("odd/config.json").read_bytes()) | change))
    assert message in run("import", "odd", "--output=a.ckpt", status=1).err


def test_options_that_contradict_a_published_model_are_named(saved, ours):
    for options, message in (
        ({"width": 8}, "--model.width is 8 here and does not apply"),
        ({"sample_rate": 16000}, "says 8000"),
        ({"bandwidths": [6]}, "4 codebooks take 0.8"),
    ):
        with pytest.raises(UserError, match=message):
            opened(saved("mimi"), **options)
    with pytest.raises(UserError, match="Use --format safetensors"):
        ours("mimi").export("academicodec", Path("out.pth"))
    fewer = opened(saved("mimi"), bandwidths=[0.4])
    assert fewer.bandwidths == [0.4] and fewer.generator.fingerprint() == ours("mimi").generator.fingerprint()
