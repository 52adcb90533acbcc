import copy
import json
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import lit_tasks
from callbacks import RunCheckpoints
from datamodules import AudioFolderDataModule
from lit_tasks import UserError, recipes
from lit_tasks.codec.metrics import ClipMetrics
from lit_tasks.media.audio import read_audio
from tests import ranks
from tests.codec.parts import FIT, SMALL_DATA, started, tiny
from tests.codec.published import MIMI, randomised
from tests.helpers import AUDIO, checkpoint, differing, metrics, trainer

NOISE = torch.randn(8, 1, 200, generator=torch.Generator().manual_seed(0)) / 4


def fit(codec, data=None, ckpt_path=None, **options):
    loop = trainer(**options)
    loop.fit(codec, data or AudioFolderDataModule(**SMALL_DATA), ckpt_path=ckpt_path)
    return loop


class Gradients(lightning.Callback):
    """Notes what each optimizer steps with, after any unscaling and clipping."""

    def __init__(self):
        self.seen = []

    def on_train_start(self, trainer, codec):
        def note(optimizer, *_):
            gradients = [p.grad.flatten() for p in optimizer.param_groups[0]["params"] if p.grad is not None]
            self.seen.append(torch.cat(gradients))

        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(note)


def gradients(batch_size, model=None, **options):
    watcher = Gradients()
    codec = started(**{"discriminator_start": 1, "balancer": False, "revive_below": 0} | (model or {}))
    fit(
        codec,
        DataLoader(NOISE[:4], batch_size),
        max_steps=1,
        callbacks=[watcher],
        enable_checkpointing=False,
        **options,
    )
    return watcher.seen, codec


def test_the_demo_learns_and_leaves_a_whole_run_folder(run):
    short = ["--trainer.max_epochs", 1, "--model.discriminator_start", 78]
    run("fit", "--config", "codec-demo", *short, "--trainer.default_root_dir", "run")
    scores = metrics("run")
    assert scores["step"] == 80 and scores["val/mel_distance"] < scores["baseline/mel_distance"] / 2
    assert scores["val/codebook_usage"] > 0.9 and scores["val/si_snr/0.5kbps"] < scores["val/si_snr/2kbps"]
    assert {"val/stoi/1kbps", "train/discriminator_loss", "val/codebook_perplexity"} <= scores.keys()
    assert Path("run/report.html").read_text(encoding="utf-8").count("<audio") == 9
    logged = EventAccumulator("run/tensorboard").Reload().Tags()
    assert len(logged["audio"]) == len(logged["images"]) == 9 and "train/step_feature_loss" in logged["scalars"]
    run("validate", "--ckpt_path", "run/checkpoints/best.ckpt", "--output", "again.json")
    again = json.loads(Path("again.json").read_text(encoding="utf-8"))
    assert again == pytest.approx({name: scores[name] for name in again})


@pytest.mark.parametrize("name", [name for name in recipes.names() if "Codec\n" in recipes.text(name)])
def test_every_recipe_takes_a_step(run, name):
    small = ["--model.width", 2, "--model.latent_size", 4, "--model.codebook_size", 32]
    if name == "codec-mimi":
        randomised("Mimi", MIMI | {"num_quantizers": 8}).save_pretrained("mimi")
        small = ["--model.init_from", "mimi"]
    small += ["--model.discriminator_width", 1, "--data.batch_size", 2]
    small += ["--model.discriminator_start", 1, "--data.val_seconds", 0.1, "--data.segment_seconds", 0.3]
    run("fit", "--config", name, "--data.demo", True, *small, "--trainer.fast_dev_run", True)


def test_a_step_is_one_generator_update_and_the_warm_up_spares_the_discriminators():
    codec, rates = tiny(lr=0.01, lr_decay=0.5, losses="soundstream"), []
    before = copy.deepcopy(codec.discriminators.state_dict())

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, codec, *_):
            rates.append([optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers])
            assert bool(differing(before, codec.discriminators.state_dict())) == (trainer.global_step >= 4)

    loop = fit(codec, max_steps=7, callbacks=[Watch()], enable_checkpointing=False)
    assert rates == [[rate] * 2 for rate in (0.005, 0.01, 0.01, 0.01, 0.01, 0.005, 0.005)]
    assert [int(next(iter(optimizer.state.values()))["step"]) for optimizer in loop.optimizers] == [7, 4]
    assert not codec.automatic_optimization


@pytest.mark.parametrize(
    ("steps", "model", "options"),
    [
        (2, {}, {}),
        (5, {"code_size": 4, "quantizer_dropout": 0.5}, {}),
        (2, {"losses": "soundstream", "log_mel": False}, {"accumulate_grad_batches": 2, "gradient_clip_val": 1}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_across_the_end_of_warm_up(steps, model, options):
    def train(folder, limit, ckpt_path=None, workers=0):
        data = AudioFolderDataModule(**SMALL_DATA, mix_probability=0.3, num_workers=workers)
        saving = {"default_root_dir": folder, "callbacks": [RunCheckpoints()]}
        fit(tiny(**model), data, ckpt_path, max_steps=limit, **saving, **options)
        return checkpoint(folder)

    train("stopped", steps, workers=int(not model))
    resumed, unbroken = train("stopped", 8, "stopped/checkpoints/last.ckpt"), train("unbroken", 8)
    assert not differing(resumed["state_dict"], unbroken["state_dict"]) and resumed["global_step"] == 8


def test_accumulation_equals_a_larger_batch():
    # Feature matching divides by a mean over the batch, and so is not a mean over examples.
    (whole, one), (parts, other) = (
        gradients(size, {"feature_weight": 0}, accumulate_grad_batches=count) for size, count in ((4, 1), (2, 3))
    )
    torch.testing.assert_close(parts, whole, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(one.generator.quantizer.state_dict(), other.generator.quantizer.state_dict())


@pytest.mark.parametrize("clip", [None, 1e-3])
def test_scaled_gradients_are_unscaled_and_then_clipped(clip):
    class ScalingOnly(MixedPrecision):
        def forward_context(self):
            return torch.autocast("cpu", enabled=False)

    # The scale doubles after every update, so also between the generator's and the discriminators'.
    plugin = ScalingOnly("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=1))
    scaled, plain = (gradients(4, gradient_clip_val=clip, plugins=plugins)[0] for plugins in ([plugin], None))
    torch.testing.assert_close(scaled, plain)
    assert [gradient.norm().item() == pytest.approx(1e-3, rel=1e-2) for gradient in plain] == [bool(clip)] * 2


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_keeps_the_gradients(precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=64) if precision == "16-mixed" else None
    mixed, _ = gradients(4, plugins=[MixedPrecision(precision, "cpu", scaler)])
    assert torch.cosine_similarity(mixed[0], gradients(4)[0][0], 0) > 0.8 and mixed[1].isfinite().all()


def test_the_balancer_sizes_each_gradient_by_its_weight():
    def gradient(**weights):
        codec, made = tiny(discriminator_start=1, **weights), (NOISE.flip(0) / 2).requires_grad_()
        codec.objective(codec.discriminators, NOISE, made, torch.zeros(()), 1, torch.ones(())).proxy.backward()
        return made.grad

    alone = gradient(adversarial_weight=0)
    for weights in ({"adversarial_weight": 3, "feature_weight": 0}, {"adversarial_weight": 1e-9, "feature_weight": 3}):
        assert (gradient(**weights) - alone).norm() / alone.norm() == pytest.approx(3, rel=1e-3)


def test_silence_and_a_perfect_copy_have_finite_gradients():
    codec, silence = tiny(discriminator_start=1, log_mel=False, losses="soundstream"), torch.zeros(1, 1, 400)
    for parameter in codec.discriminators.parameters():
        parameter.data *= parameter.ndim > 1
    made = silence.clone().requires_grad_()
    figures, proxy = codec.objective(codec.discriminators, silence, made, torch.zeros(()), 1, torch.ones(()))
    proxy.backward()
    assert figures["loss"].isfinite() and made.grad.isfinite().all()


def test_one_small_batch_starts_every_codebook_without_duplicates():
    codec = tiny(codebook_size=64, bandwidths=[18])
    fit(codec, DataLoader(NOISE[:1]), max_steps=1)
    for codebook in codec.generator.quantizer.codebooks:
        assert len(codebook.embed.unique(dim=0)) == 64 and 1e-3 < codebook.embed.abs().max() < 10


def test_a_revived_entry_survives_its_update():
    codebook = started().generator.quantizer.codebooks[0]
    codebook.embed[3] = 100
    codebook.assume_even_use(80)
    codebook.cluster_size[3] = 0.1
    vectors = torch.randn(80, 8)
    codebook.update(vectors, codebook.look_up(vectors), revive_below=0.25)
    assert torch.cdist(codebook.embed[3:4], vectors, compute_mode="donot_use_mm_for_euclid_dist").min() < 1e-3
    assert 3 in codebook.look_up(vectors)


def test_dropout_gives_each_example_its_own_number_of_codebooks():
    generator = started(code_size=4).generator
    made = generator(NOISE[:2], 3, torch.tensor([1, 3]))[0]
    torch.testing.assert_close(made, torch.cat([generator(NOISE[:1], 1)[0], generator(NOISE[1:2], 3)[0]]))


def test_checkpoints_hold_the_average_and_a_stock_trainer_ends_with_it():
    codec = tiny()
    loop = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    loop.fit(codec, AudioFolderDataModule(**SMALL_DATA))
    saved = torch.load(path := loop.checkpoint_callback.best_model_path, weights_only=True)
    training = saved["lit_tasks"]["shadows"]["weights"]["training"]
    assert len(differing(training, {name: saved["state_dict"][name] for name in training})) == len(training) > 0
    assert not differing(lit_tasks.load(path).state_dict(), codec.state_dict())


@pytest.mark.slow
def test_codebooks_count_the_vectors_of_all_ranks_and_accumulated_batches():
    options = ["--trainer.accelerator=cpu", "--data.epoch_size=80", "--trainer.accumulate_grad_batches=2"]
    ranks.command(*FIT, *options, "--model.revive_below", 0.5, "--trainer.default_root_dir", "run")
    # 2 ranks of 2 batches of 4 segments of 25 frames, apart from what revival moves.
    used = checkpoint("run")["state_dict"]["generator.quantizer.layers.0.cluster_size"].sum()
    assert used == pytest.approx(400, rel=0.01)


def test_mistakes_and_divergence_stop_the_run():
    with pytest.raises(UserError, match=r"Raise --data\.segment_seconds to 0\.07"):
        fit(tiny(stft_sizes=[512]), max_steps=1)
    with pytest.raises(UserError, match="not finite"):
        fit(tiny(lr=1e30), max_steps=5, callbacks=[RunCheckpoints()])
    assert checkpoint(".")["global_step"] == 0


def test_scores_are_left_out_where_they_are_undefined():
    speech, score = torch.from_numpy(read_audio(AUDIO / "plain_16k.wav", 16000)), ClipMetrics(16000, pesq=False)
    perfect = score(speech, speech)
    assert (perfect["mel_distance"], perfect["stoi"]) == (0, pytest.approx(1))
    assert score(speech, speech * 10)["mel_distance"] == pytest.approx(1, abs=1e-3)
    assert score(speech[:80], speech[:80]).keys() == {"mel_distance", "mel_distance_in_band", "si_snr"}
    assert score(speech * 0, speech).keys() == {"mel_distance", "mel_distance_in_band"}
    assert "stoi" not in score(*[torch.cat([speech[8000:9000], speech * 0])] * 2)


@pytest.mark.parametrize("name", ["plain_16k.wav", "phone_8k.wav"])
def test_bands_that_the_source_lacks_do_not_count_towards_the_best_checkpoint(name):
    speech, score = torch.from_numpy(read_audio(AUDIO / name, 24000))[5000:], ClipMetrics(24000, pesq=False)
    hiss = 1e-4 * torch.randn(len(speech), generator=torch.Generator().manual_seed(0))
    hissing, halved = score(speech, speech + hiss), score(speech, speech / 2)
    assert hissing["mel_distance_in_band"] < halved["mel_distance_in_band"] / 4 < hissing["mel_distance"]
    full = score(hiss * 1000, hiss * 500 + speech)
    assert full["mel_distance_in_band"] == full["mel_distance"] and tiny().monitor == "val/mel_distance_in_band"


@pytest.mark.slow
def test_pesq_is_scored_where_it_is_defined(run):
    speech, score = torch.from_numpy(read_audio(AUDIO / "plain_16k.wav", 16000)), ClipMetrics(16000, pesq=True)
    assert score(speech, speech)["pesq"] > 4.5
    assert "pesq" not in score(speech[:80], speech[:80]) | score(speech * 0, speech)
    run("fit", "--config=codec-demo", "--trainer.max_epochs=1", "--model.pesq=true", "--trainer.default_root_dir=run")
    assert 1 <= metrics("run")["val/pesq"] < 4.5
