"""Run with `pytest -m gpu`. These use the Python interface, with generated weights."""

import pytest
import soundfile
import torch

import lit_tasks
from callbacks import AudioPredictionWriter, LoRACheckpoint, RunCheckpoints, RunReport
from datamodules import VoiceDataModule, prepare_voice
from lit_tasks.voice.networks.vocoders import BigVGAN, HiFiGAN
from tests.helpers import SyncIsAnError, differing, fitted, metrics, relative_error, trainer
from tests.voice.helpers import data, stand_in_base, voice

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("32-true", {}),
        ("16-mixed", {"version": "v3", "gradient_checkpointing": True}),
        ("bf16-mixed", {"mode": "all", "base": None}),
    ],
)
def test_it_learns_and_reopens_on_the_cpu(experiment, options, precision):
    extras = [RunCheckpoints(), RunReport(), LoRACheckpoint()]
    fitted(
        voice(**options), data(experiment), 10, **CUDA, precision=precision, check_val_every_n_epoch=5, callbacks=extras
    )
    scores = metrics(".")
    assert scores["val/loss"] < 0.9 * scores["baseline/loss"]
    (on_cpu,) = trainer().validate(lit_tasks.load("checkpoints/best.ckpt"), data(experiment), verbose=False)
    assert all(on_cpu[name] == pytest.approx(scores[name], rel=0.03) for name in ("val/loss", "baseline/loss"))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_training_step_never_waits_for_the_device(experiment, precision):
    strict = SyncIsAnError(*range(1, 20))  # the first batch builds caches
    options = {"precision": precision, "callbacks": [strict], "limit_train_batches": 20}
    task = fitted(voice(), data(experiment, repeat_small=True), **CUDA, **options)
    assert {"train/flow_loss", "train/shortcut_loss"} <= task.history[0].keys()


def test_resuming_on_cuda_is_exact(experiment):
    def fit(limit, ckpt_path=None):
        task, loop = voice(), trainer(max_steps=limit, deterministic=True, precision="16-mixed", **CUDA)
        loop.fit(task, data(experiment), ckpt_path=ckpt_path)
        loop.save_checkpoint(f"{limit}.ckpt", weights_only=False)
        return task

    fit(3)
    assert not differing(fit(9, "3.ckpt").state_dict(), fit(9).state_dict())


@pytest.mark.real_gpu
def test_the_full_size_in_half_precision_scores_as_in_single(webui):
    torch.save({"weight": {key: value.half() for key, value in stand_in_base().items()}}, "s2Gv4.pth")
    task = voice(base="s2Gv4.pth", size="full", lr=1e-4)
    (single,) = trainer(**CUDA).validate(task, data(webui), verbose=False)
    fitted(task, data(webui, repeat_small=True), **CUDA, precision="16-mixed", limit_train_batches=12)
    scores = task.best["scores"]
    assert scores["val/loss"] < scores["baseline/loss"] == pytest.approx(single["val/loss"], rel=0.01)


@pytest.mark.parametrize(("version", "kind"), [("v3", BigVGAN), ("v4", HiFiGAN)])
def test_preparation_and_prediction_on_cuda_match_the_cpu(clips, encoder, experiment, version, kind):
    folders = prepare_voice(clips, "prepared", encoder, device="cuda"), experiment
    assert relative_error(*(torch.load(root / "4-cnhubert/00.wav.pt", weights_only=True) for root in folders)) < 0.01
    torch.save(kind(64).state_dict(), "vocoder.pth")
    task = fitted(voice(version=version, vocoder="vocoder.pth"), data(experiment), **CUDA)
    for name, device in (("cuda.wav", CUDA), ("cpu.wav", {})):
        recording = VoiceDataModule().predict_on(clips.with_name("00.wav"))
        trainer(**device, callbacks=[AudioPredictionWriter(name)]).predict(task, recording)
    assert relative_error(*(soundfile.read(name)[0] for name in ("cuda.wav", "cpu.wav"))) < 0.05
