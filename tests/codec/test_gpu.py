"""Run with `pytest -m gpu`."""

import pytest
import torch

import lit_tasks
from callbacks import RunCheckpoints, RunReport
from datamodules import AudioFolderDataModule
from lit_tasks.codec.networks.quantizer import ResidualQuantizer
from tests.codec.parts import SMALL_DATA, started, tiny
from tests.codec.published import SETTINGS, noise, tiny_model
from tests.helpers import AUDIO, SyncIsAnError, differing, fitted, metrics, trainer

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}


def data(**options):
    return AudioFolderDataModule(**SMALL_DATA | {"num_workers": 0} | options)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_codec_learns_and_reopens_on_the_cpu(precision):
    options = {"precision": precision, "gradient_clip_val": 10, "callbacks": [RunCheckpoints(), RunReport()]}
    fitted(tiny(lr=0.003, discriminator_start=80), data(epoch_size=200), **CUDA, **options)
    scores = metrics(".")
    assert scores["val/mel_distance"] < 0.6 * scores["baseline/mel_distance"]
    on_cpu = trainer().validate(lit_tasks.load("checkpoints/best.ckpt"), data(), verbose=False)[0]
    assert on_cpu["val/mel_distance"] == pytest.approx(scores["val/mel_distance"], abs=0.05)


@pytest.mark.parametrize("options", [{}, {"code_size": 4, "quantizer_dropout": 0.5, "losses": "soundstream"}])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_training_step_never_waits_for_the_device(options, precision):
    codec = fitted(
        tiny(**options), data(epoch_size=20), **CUDA, precision=precision, callbacks=[SyncIsAnError(5, 6, 7)]
    )
    assert "train/discriminator_loss" in codec.history[0]


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_published_codec_trains_without_waiting_and_codes_as_on_the_cpu(kind):
    tiny_model(kind).save_pretrained("source")
    sizes = {"discriminator_width": 2, "stft_sizes": [64], "periods": [], "scales": 0, "discriminator_start": 1}
    codec = lit_tasks.Codec(init_from="source", mode="all", **sizes)
    fitted(codec, data(epoch_size=6, val_segments=1), **CUDA, precision="bf16-mixed", callbacks=[SyncIsAnError(2)])
    audio = noise(tiny_model(kind), 1600)
    codes, heard = codec.cpu().encode(audio, lengths=[900, 1600]), codec(audio)
    assert (codec.cuda().encode(audio.cuda(), lengths=[900, 1600]).cpu() == codes).float().mean() > 0.9
    assert codec(audio.cuda()).cpu().shape == heard.shape


def test_a_cuda_checkpoint_resumes_on_either_device():
    loop = trainer(max_steps=3, **CUDA)
    loop.fit(tiny(), data())
    loop.save_checkpoint("stopped.ckpt", weights_only=False)
    ends = [tiny(), tiny()]
    for codec, device in zip(ends, (CUDA, {}), strict=True):
        trainer(max_steps=5, **device).fit(codec, data(), ckpt_path="stopped.ckpt")
    assert differing(ends[0].discriminators.state_dict(), tiny().discriminators.state_dict())
    torch.testing.assert_close(*(list(codec.parameters()) for codec in ends), atol=2e-3, rtol=0)


def test_a_stream_made_on_cuda_is_decoded_on_the_cpu():
    codec, audio = started(), torch.randn(1, 1, 8000) / 4
    codes = codec.encode(audio)
    assert (codec.cuda().encode(audio.cuda()).cpu() == codes).float().mean() > 0.98
    codec.encode_files(AUDIO / "plain_16k.wav", "speech.ltc")
    assert codec.cpu().decode_files("speech.ltc", "speech.wav")[0].stat().st_size > 64_000


@pytest.mark.parametrize(
    ("flags", "benchmark"),
    [([], True), (["--trainer.benchmark=false"], False), (["--trainer.deterministic=true"], False)],
)
def test_the_command_tunes_training_and_leaves_validation_alone(run, monkeypatch, flags, benchmark):
    seen, encode = set(), ResidualQuantizer.forward

    def forward(quantizer, *arguments):
        kernels = (
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.benchmark,
            torch.is_autocast_enabled("cuda"),
        )
        seen.add((quantizer.training, *kernels))
        return encode(quantizer, *arguments)

    monkeypatch.setattr(ResidualQuantizer, "forward", forward)
    short = ["--trainer.devices=1", "--trainer.max_steps=2", "--model.discriminator_start=2", "--data.val_segments=1"]
    assert "1 device, precision bf16-mixed" in run("fit", "--config=codec-demo", *short, *flags).err
    assert seen == {(True, "high", benchmark, True), (False, "highest", False, False)}
