import base64
import io
import re
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_tasks
from callbacks import LoRACheckpoint, RunCheckpoints
from lit_tasks import UserError
from lit_tasks.voice.adapters import is_tuned
from lit_tasks.voice.base import load_base
from tests import ranks
from tests.helpers import checkpoint, differing, fitted, metrics, rows_of, trainer
from tests.voice.helpers import CHECK_FROZEN, FIT, data, voice


def exported(run):
    return sorted(path.name for path in Path(run).glob("SoVITS_weights_v?/*"))


def test_the_demo_learns(run):
    said = run("fit", "--config", "voice-demo", "--trainer.max_epochs", 1, "--trainer.default_root_dir", "run")
    assert "does not beat" not in said.err
    assert metrics("run")["val/loss"] < 0.85 * metrics("run")["baseline/loss"]
    assert exported("run") == ["demo_e1_s23_l32.pth"]
    page = Path("run/report.html").read_text(encoding="utf-8")
    sounds = [
        soundfile.read(io.BytesIO(base64.b64decode(each)))[0] for each in re.findall(r'audio/wav;base64,([^"]+)', page)
    ]
    assert len(sounds) == 8 and "loud noise" not in page
    for recording, tuned in zip(sounds[::4], sounds[3::4], strict=True):
        spectra = [
            np.abs(np.fft.rfft(sound[:32_000].reshape(-1, 128))).reshape(25, 10, -1).mean(1)
            for sound in (recording, tuned)
        ]
        assert tuned.std() < 2 * recording.std() and np.corrcoef(*(each.ravel() for each in spectra))[0, 1] > 0.7


@pytest.mark.parametrize(("recipe", "mark"), [("voice-v3", b"03"), ("voice-v4", b"04"), ("voice-small", b"04")])
def test_every_recipe_trains(run, experiment, recipe, mark):
    tiny = ["--model.size=tiny", "--model.base=demo", "--model.val_samples=0", "--trainer.max_steps=1"]
    run("fit", "--config", recipe, "--data.root", experiment, *tiny, "--trainer.default_root_dir=run")
    (path,) = Path("run").glob("SoVITS_weights_v?/singer_e1_s1_l32.pth")
    assert path.read_bytes()[:2] == mark and metrics("run")["val/loss"] < metrics("run")["baseline/loss"]


def test_a_run_folder(tuned):
    assert exported(tuned) == ["singer_e2_s8_l32.pth", "singer_e3_s12_l32.pth"]
    assert [row["split"] for row in rows_of(tuned / "split.csv")] == ["train"] * 7 + ["val"]
    report, labels = (tuned / "report.html").read_text(encoding="utf-8"), ["Griffin-Lim alone", "Base model"]
    labels += ["Recording", "Tuned model"]
    assert report.count("<audio") == 4 and all(f"<figcaption>{label}<" in report for label in labels)
    events = EventAccumulator(str(tuned / "tensorboard")).Reload()
    assert sorted(events.Tags()["audio"]) == sorted(f"clip 1/{label}" for label in labels)
    rates = [event.value for event in events.Scalars("train/lr")]
    assert rates == pytest.approx([0.005 * 0.999875**epoch for epoch in (1, 1, 2, 2, 3, 3)], rel=1e-6)
    assert all(event.value > 0 for event in events.Scalars("train/grad_norm"))


def test_only_the_tuned_parts_change_and_are_saved(experiment):
    task = fitted(voice(), data(experiment), callbacks=[RunCheckpoints()])
    base = load_base("demo", task.version, "tiny").network.state_dict()
    after = {key.replace(".base_layer", ""): value for key, value in task.network.state_dict().items()}
    changed = differing(base, {key: after[key] for key in base})
    assert changed == [key for key in base if key.startswith(("bridge.", "wns1."))]
    assert all(value.any() for key, value in after.items() if "lora_B" in key)
    saved = {key.removeprefix("network.") for key in checkpoint(".")["state_dict"]} - {"_extra_state"}
    assert saved == {key for key in after if key in changed or ".lora_" in key}


def test_validation_is_fixed_and_its_baseline_is_the_base(run, tuned, experiment):
    run("validate", "--ckpt_path", tuned / "checkpoints/best.ckpt", "--seed_everything", 7, "--output", "metrics.json")
    assert metrics(".").items() <= metrics(tuned).items()
    (untuned,) = trainer().validate(voice(), data(experiment), verbose=False)
    for name in ("loss", "mel_distance"):
        assert untuned[f"val/{name}"] == pytest.approx(metrics(tuned)[f"baseline/{name}"], rel=1e-6)
    assert (
        "test/loss" in run("test", "--ckpt_path", tuned / "checkpoints/best.ckpt", "--data.test_root", experiment).out
    )


@pytest.mark.parametrize("steps", [4, 6])
def test_a_resumed_run_equals_an_unbroken_one(run, tuned, experiment, steps):
    options = ["--data.root", experiment, "--trainer.max_epochs", 3, "--trainer.default_root_dir", "run"]
    run(*FIT, *options, "--trainer.max_steps", steps)
    run("fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_steps", -1)
    assert not differing(checkpoint("run")["state_dict"], checkpoint(tuned)["state_dict"])
    final = Path("SoVITS_weights_v4/singer_e3_s12_l32.pth")
    assert ("run" / final).read_bytes() == (tuned / final).read_bytes()


def test_a_finished_run_says_so_and_makes_a_missing_export(run, tuned):
    shutil.copytree(tuned, "run", ignore=shutil.ignore_patterns("SoVITS*"))
    assert "Nothing was trained" in run("fit", "--ckpt_path", "run/checkpoints/last.ckpt").err
    assert exported("run") == ["singer_e3_s12_l32.pth"]


@pytest.mark.parametrize(("interval", "named"), [(1, "singer_e1_s4_l32.pth"), (2, "it has no file")])
def test_an_earlier_and_better_epoch_is_named(experiment, capsys, interval, named):
    class Spoil(lightning.Callback):
        def on_validation_start(self, trainer, task):
            if trainer.current_epoch == 1:
                task.network.wns1.proj.bias.data += 50

    extras = [Spoil(), LoRACheckpoint(interval)]
    fitted(voice(val_samples=0), data(experiment), 2, callbacks=extras, enable_checkpointing=False)
    said = capsys.readouterr().err
    assert named in said.partition("validated better: ")[2] and said.count("loads only the full size") == 1


def test_two_ranks_accumulate_on_clips_of_different_lengths(experiment):
    options = ["--data.root", experiment, "--data.val_fraction=0.4", "--data.batch_size=1", "--trainer.max_epochs=2"]
    options += ["--trainer.accelerator=cpu", "--trainer.accumulate_grad_batches=2"]
    ranks.command(*FIT, *options, "--model.gradient_checkpointing=true", "--trainer.default_root_dir=run")
    assert exported("run") == ["singer_e1_s2_l32.pth", "singer_e2_s4_l32.pth"]


def test_under_a_loss_scaler_the_logged_norm_is_unscaled(experiment):
    class Scaled(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast(
                "cpu", enabled=False
            )  # a CPU's float16 kernels are slow, and only the scaler is asked

    def norm(**options):
        loop = trainer(max_steps=1, log_every_n_steps=1, limit_val_batches=0, gradient_clip_val=1e-3, **options)
        loop.fit(voice(val_samples=0), data(experiment))
        return float(loop.callback_metrics["train/grad_norm"])

    assert norm(plugins=[Scaled("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]) == pytest.approx(norm(), rel=1e-4)


def test_v3_trains_in_bfloat16_with_no_validation(experiment):
    options = {"precision": "bf16-mixed", "callbacks": [LoRACheckpoint(name="me", folder="out")], "max_steps": 2}
    fitted(voice(version="v3", lora_rank=4), data(experiment, val_fraction=0), **options)
    assert Path("out/me_e1_s2_l4.pth").read_bytes()[:2] == b"03"
    with pytest.raises(UserError, match="from another run"):
        fitted(voice(version="v3"), data(experiment), **options)


class BaseTypes(lightning.Callback):
    """Notes the types of the transformer's frozen matrices, and then does `action`."""

    def __init__(self, action=lambda task: None):
        self.action, self.seen = action, set()

    def on_train_batch_end(self, trainer, task, *_):
        blocks = task.network.velocity.transformer_blocks
        self.seen |= {each.dtype for each in blocks.parameters() if each.ndim == 2 and not each.requires_grad}
        self.action(task)


def test_a_base_held_in_the_autocast_type_trains_as_one_in_float32(experiment):
    def fit(action=lambda task: None):
        watch = BaseTypes(action)
        task = fitted(voice(val_samples=0), data(experiment), precision="bf16-mixed", callbacks=[watch])
        return task, watch.seen

    halved, types = fit()
    whole, both = fit(lambda task: task.export("merged", Path(f"{task.global_step}.pth")))
    assert types == {torch.bfloat16} and both == {torch.bfloat16, torch.float32}
    assert halved.history == whole.history and not differing(halved.state_dict(), whole.state_dict())
    whole.export("merged", Path("after.pth"))
    assert Path("after.pth").read_bytes() == Path(f"{whole.global_step}.pth").read_bytes()


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float16, "32-true"), (torch.float16, "bf16-mixed"), (torch.float32, "32-true")]
)
def test_a_base_is_held_in_half_precision_only_if_that_loses_nothing(experiment, dtype, precision):
    def fit(action=lambda task: None):
        task, watch = voice(base="base.pth", val_samples=0), BaseTypes(action)
        return fitted(task, data(experiment), precision=precision, callbacks=[watch]), watch.seen

    base = load_base("demo", voice().version, "tiny").network.to(dtype).state_dict()
    torch.save({"weight": base}, "base.pth")
    halved, types = fit()
    whole, _ = fit(lambda task: task.export("merged", Path(f"{task.global_step}.pth")))
    assert types == {torch.bfloat16 if precision == "bf16-mixed" else dtype}
    assert halved.history == whole.history and not differing(halved.state_dict(), whole.state_dict())
    with halved.as_base():
        after = {key.replace(".base_layer", ""): value for key, value in halved.network.state_dict().items()}
        assert all(after[key].dtype == torch.float32 and after[key].equal(value.float()) for key, value in base.items())


def test_a_part_of_the_base_that_is_unfrozen_later_is_kept_and_named(experiment, capsys):
    name = "cfm.estimator.transformer_blocks.0.ff.ff.2.weight"

    def unfreeze(task):
        if task.global_step == 2:
            task.optimizers().add_param_group({"params": [task.network.get_parameter(name).requires_grad_()]})

    extras = [BaseTypes(unfreeze), RunCheckpoints(), LoRACheckpoint()]
    task = fitted(voice(val_samples=0), data(experiment), precision="bf16-mixed", callbacks=extras)
    assert f"training changed the base's '{name}'" in capsys.readouterr().err
    loaded, base = lit_tasks.load("checkpoints/last.ckpt"), load_base("demo", task.version, "tiny").network
    assert not differing(loaded.state_dict(), task.state_dict())
    assert not loaded.network.get_parameter(name).equal(base.get_parameter(name))
    with loaded.as_base():
        assert loaded.network.get_parameter(name).equal(base.get_parameter(name))


def test_the_base_is_whole_again_after_an_error(experiment):
    task, untrained = voice(), voice()
    with pytest.raises(ZeroDivisionError):
        fitted(task, data(experiment), precision="bf16-mixed", callbacks=[BaseTypes(lambda task: 1 / 0)])
    untrained.build()
    before, after = untrained.network.state_dict(), task.network.state_dict()
    assert all(is_tuned(key) for key in differing(before, after))


def test_about_three_steps_in_ten_take_the_shortcut_whatever_the_rank(experiment, monkeypatch):
    class Count(lightning.Callback):
        def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
            monkeypatch.setattr(task, "track", lambda figures, count: branches.append("shortcut_loss" in figures))
            features, mel = task.network(batch)
            attempt = task._attempt(batch, features, mel, lit_tasks.voice.flow.random_draws(mel, False))
            monkeypatch.setattr(task.network, "forward", lambda _: (features, mel))
            monkeypatch.setattr(task, "_attempt", lambda *_: attempt)
            for index in range(1000):
                task.training_step(batch, index % 500)

    branches = []
    trainer(max_steps=1, limit_val_batches=0, callbacks=[Count()]).fit(voice(), data(experiment))
    assert branches[:500] == branches[500:] and 0.25 < sum(branches) / 1000 < 0.35


def test_a_run_that_spoils_its_base_says_so(run, experiment):
    harmful = ["--model.base=demo-singer", "--model.lr=1", "--trainer.max_epochs=1"]
    said = run(*FIT, "--data.root", experiment, *harmful, "--trainer.default_root_dir=r")
    warning = f"does not beat the base model: val/loss is {metrics('r')['val/loss']:.4g}, against"
    assert said.err.count(warning) == 1 and warning in Path("r/report.html").read_text(encoding="utf-8")


def test_all_weights_train_from_nothing_and_make_a_base(run, experiment):
    fit = [*FIT, "--data.root", experiment, "--trainer.max_epochs", 2]
    whole = ["--model.mode=all", "--model.base=null", "--trainer.default_root_dir=all"]
    run(*fit, *whole, "--checkpoints.keep_every_n_epochs=1")
    first, last = (checkpoint("all", name)["state_dict"] for name in ("epoch-001", "last"))
    parts = {key.split(".")[1] for key in differing(first, last)}
    assert parts == {"enc_p", "ref_enc", "bridge", "wns1", "cfm"} and not exported("all")
    assert metrics("all")["val/loss"] < metrics("all")["baseline/loss"]
    said = run(*fit, "--model.base", "all/checkpoints/best.ckpt", CHECK_FROZEN, "--trainer.default_root_dir=lora").out
    assert metrics("lora")["baseline/loss"] == pytest.approx(metrics("all")["val/loss"], rel=1e-6)
    assert "frozen tensors equal" in said
    guided = [row["train/guide_loss"] for row in checkpoint("all")["lit_tasks"]["history"]]
    assert guided[1] < guided[0] and "train/guide_loss" not in metrics("lora")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.batch_size=0", "--data.batch_size is 0"),
        ("--model.base=null", "LoRA needs --model.base"),
        ("--model.size=small", "have 32 channels"),
        ("--trainer.precision=bf16-true", "is not supported"),
        ("--model.vocoder=gone.pth", "gone.pth does not exist"),
        ("--lora.name=a/b", "must be a plain name"),
        ("--data.root=.", "lightning prepare"),
    ],
)
def test_mistakes_stop_before_a_run_starts(run, experiment, option, message):
    assert message in run(*FIT, "--data.root", experiment, option, "--trainer.default_root_dir=run", status=1).err
    assert not Path("run/checkpoints").exists()
