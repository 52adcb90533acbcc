"""A run from trained weights: what it keeps, and how it compares with its start."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import lit_tasks
from datamodules import AudioFolderDataModule
from lit_tasks import UserError
from tests.codec.parts import SMALL_DATA, started, tiny
from tests.helpers import checkpoint, differing, metrics, trainer

NOISE = torch.randn(8, 1, 200, generator=torch.Generator().manual_seed(0)) / 4
SHORT = ["--config=codec-demo", "--data.epoch_size=8", "--data.val_segments=2", "--trainer.default_root_dir=run"]


def token_state(codec):
    return copy.deepcopy({key: value for key, value in codec.generator.state_dict().items() if "decoder" not in key})


def fit(codec, **options):
    trainer(max_steps=4, enable_checkpointing=False, **options).fit(codec, DataLoader(NOISE, 2), DataLoader(NOISE[:2]))
    return codec


@pytest.mark.parametrize("options", [{}, {"code_size": 4, "quantizer_dropout": 0.5}])
@pytest.mark.parametrize("way", ["mode", "by hand"])
def test_a_frozen_encoder_and_quantizer_stay_bit_for_bit(way, options):
    codec = started(lr=0.01, **options, **{"mode": "decoder"} if way == "mode" else {})
    if way == "by hand":
        codec.generator.encoder.requires_grad_(False)
        codec.generator.quantizer.requires_grad_(False)
    before, heard = token_state(codec), codec(NOISE)
    assert not differing(token_state(fit(codec)), before) and not torch.equal(codec(NOISE), heard)
    assert codec.history[0]["val/tokens_changed"] == 0


def test_a_quantizer_in_eval_mode_keeps_its_codebooks():
    codec = started(lr=0.01).train()
    before = token_state(codec)
    codec.generator.quantizer.eval()
    changed = differing(token_state(fit(codec)), before)
    assert changed and not [key for key in changed if "quantizer" in key]


def test_the_decoder_alone_needs_a_trained_codec():
    with pytest.raises(UserError, match=r"Give --model\.init_from"):
        fit(tiny(mode="decoder"))


def test_fewer_bandwidths_drop_no_codebook_of_a_model_that_keeps_its_tokens(coded):
    source = coded / "checkpoints/best.ckpt"
    codec = lit_tasks.Codec(init_from=source, mode="decoder", bandwidths=[0.5])
    assert codec.bandwidths == [0.5] and torch.equal(codec.encode(NOISE), lit_tasks.load(source).encode(NOISE))


def test_the_default_rate_depends_on_the_start_and_a_checkpoint_keeps_its_own(coded):
    source = coded / "checkpoints/best.ckpt"
    tuned = lit_tasks.Codec(init_from=source)
    tuned.built()
    assert [codec.hparams.lr for codec in (tiny(), tuned, lit_tasks.load(source))] == [3e-4, 2e-5, 0.003]


def test_a_run_that_is_worse_than_its_start_says_so_and_keeps_the_start(run, coded):
    source = coded / "checkpoints/best.ckpt"
    flags = [*SHORT, f"--model.init_from={source}", "--model.lr=0.3", "--model.ramp_steps=0", "--model.patience=2"]
    said = run("fit", *flags, "--trainer.num_sanity_val_steps=0").err
    assert "did not beat its starting model" in said and "of the tokens have changed" in said
    assert len(checkpoint("run")["lit_tasks"]["history"]) == 2
    for name in ("mel_distance", "mel_distance_in_band"):
        assert (
            metrics("run")[f"val/{name}"]
            == metrics("run")[f"baseline/{name}"]
            == pytest.approx(metrics(coded)[f"val/{name}"])
        )
    best = lit_tasks.load("run/checkpoints/best.ckpt")
    assert torch.equal(best(NOISE), lit_tasks.load(source)(NOISE)) and metrics("run")["step"] == 0
    report = Path("run/report.html").read_text(encoding="utf-8")
    assert "is the starting model" in report and "did not beat" in report


@pytest.mark.slow
def test_a_better_run_is_compared_with_its_start_and_resumes_as_if_unbroken(run, coded):
    flags = [*SHORT, f"--model.init_from={coded / 'checkpoints/best.ckpt'}"]
    run("fit", *flags, "--trainer.max_epochs=1")
    said = run("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_epochs=2").err
    scores, start = metrics("run"), metrics(coded)["val/mel_distance_in_band"]
    assert scores["val/mel_distance_in_band"] < scores["baseline/mel_distance_in_band"] == pytest.approx(start)
    assert f"the starting model scores {start:.4g}" in said and "did not beat" not in said
    assert f"{scores['val/tokens_changed']:.1%} of the tokens have changed" in said and scores["val/tokens_changed"] > 0
    assert Path("run/report.html").read_text(encoding="utf-8").count("<figcaption>Starting model") == 2
    run("fit", *flags, "--trainer.max_epochs=2", "--trainer.default_root_dir=unbroken")
    assert metrics("unbroken") == scores

    def baseline(*options):
        run("validate", "--ckpt_path=run/checkpoints/best.ckpt", "--output=again.json", *options)
        return json.loads(Path("again.json").read_bytes())["baseline/mel_distance_in_band"]

    # On other clips, the start's scores would mean nothing.
    assert baseline() == pytest.approx(start) != baseline("--data.val_seconds=0.5")


def test_a_lower_mel_distance_with_a_worse_stoi_is_not_called_better():
    scores = {"val/stoi": 0.9, "baseline/stoi": 0.92, "val/pesq": 2.3, "baseline/pesq": 2.32}
    (warning,) = tiny().warnings_about(scores, {"against_start": True, "is_start": False}, "val")
    assert "STOI fell from 0.92 to 0.9" in warning


def test_a_random_gain_covers_its_range_and_clips_nothing():
    def peaks(gain_db):
        data = AudioFolderDataModule(**SMALL_DATA | {"epoch_size": 60, "gain_db": gain_db})
        data.setup("fit")
        return torch.cat([batch.abs().amax((1, 2)) for batch in data.train_dataloader()])

    gains = 20 * (peaks([-30, 0]) / peaks(None)).log10()
    gains = gains[gains.isfinite()]
    assert -30 <= gains.min() < -25 and -5 < gains.max() <= 0 and peaks([40, 40]).max() == pytest.approx(1)
    with pytest.raises(UserError, match="the lowest and the highest gain"):
        peaks([0, -30])
