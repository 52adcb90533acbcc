import math
from pathlib import Path

import lightning
import pytest
import timm
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lit_tasks
from callbacks import RunCheckpoints
from datamodules import ImageFolderDataModule, ImageTableDataModule
from lit_tasks import UserError
from lit_tasks.vision.batches import Collector
from lit_tasks.vision.linear_head import fit_probe
from lit_tasks.vision.metrics import log_floor, regression_metrics, single_label_metrics
from lit_tasks.vision.optimization import rate_factor
from tests.helpers import (
    COLOURS,
    brightness_table,
    checkpoint,
    classifier,
    colour_folders,
    differing,
    fitted,
    photo,
    regressor,
    trainer,
    write,
)


@pytest.fixture
def start():
    """Options that start from a file of weights, as a pretrained backbone would, and those weights."""
    torch.manual_seed(1)
    weights = timm.create_model("test_resnet", num_classes=0, zero_init_last=False).state_dict()
    torch.save(weights, "start.pth")
    return {"backbone_weights": "start.pth"}, weights


def backbone_of(saved):
    prefix = "network.backbone.model."
    return {
        key.removeprefix(prefix).replace(".base_layer", ""): v
        for key, v in saved.items()
        if key.startswith(prefix) and "lora_" not in key
    }


def test_a_probe_looks_at_each_photo_once_and_leaves_the_backbone_alone(colours, start):
    task, seen = classifier(mode="probe", **start[0]), []

    class Count(lightning.Callback):
        def on_train_start(self, *_):
            task.network.backbone.register_forward_pre_hook(lambda _, images: seen.append(len(images[0])))

    fitted(task, ImageFolderDataModule(colours), 5, callbacks=[Count()], num_sanity_val_steps=0)
    assert sum(seen) == 21 + 9 and [row["val/accuracy"] for row in task.history] == [1]
    assert not differing(backbone_of(task.state_dict()), start[1])


def test_the_probe_finds_a_linear_rule_whatever_the_features_scale():
    features = torch.randn(200, 5, generator=torch.Generator().manual_seed(0)) * 1000 + 5000
    rule = torch.tensor([[1.0, -2, 0, 0, 0.5]]) / 1000
    weight, bias = fit_probe(features, features @ rule.T + 3, torch.zeros(200, dtype=torch.long), functional.mse_loss)
    torch.testing.assert_close(weight * 1000, rule * 1000, atol=0.01, rtol=0)
    assert float(bias) == pytest.approx(3, abs=0.05)


def test_the_probe_penalises_features_that_are_only_noise():
    noise = torch.randn(60, 201, generator=torch.Generator().manual_seed(0))
    weight, bias = fit_probe(noise[:, 1:], noise[:, :1], torch.zeros(60, dtype=torch.long), functional.mse_loss)
    assert functional.mse_loss(noise[:, 1:] @ weight.T + bias, noise[:, :1]) > 0.3


@pytest.mark.parametrize("mode", ["auto", "lora"])
def test_refining_spares_frozen_weights_and_a_harmful_one_is_undone(levels, start, mode):
    task = regressor(mode=mode, lr=0.5 if mode == "auto" else 0.02, **start[0])
    fitted(task, ImageTableDataModule(levels, batch_size=4), 2, callbacks=[RunCheckpoints()])
    probe, refined = (row["val/rmse"] for row in task.history)
    assert refined > probe == task.best["scores"]["val/rmse"]
    assert not differing(task.state_dict(), checkpoint(".", "best")["state_dict"])
    changed = differing(backbone_of(checkpoint(".")["state_dict"]), start[1])
    assert bool(changed) == (mode == "auto") and all(
        name.startswith("layer4") and "running" not in name for name in changed
    )


def test_an_open_ended_trainer_ends_by_itself(levels, colours, start):
    task = regressor(**start[0])
    trainer().fit(task, ImageTableDataModule(levels))
    assert [row["epoch"] for row in task.history] == [0, 1, 2]
    assert len(fitted(classifier(**start[0]), ImageFolderDataModule(colours), 9).history) == 1  # nothing to improve


@pytest.mark.parametrize(("limit", "epochs"), [(None, 1), (2, 2)])
def test_a_cpu_refines_a_probe_that_fits_only_on_request(start, limit, epochs):
    colour_folders(Path("data/train"), 4), colour_folders(Path("data/val"), 1, seed=1)
    photo(Path("data/val/red/mislabelled.png"), COLOURS["blue"], 50)
    assert len(fitted(classifier(**start[0]), ImageFolderDataModule("data"), limit).history) == epochs


@pytest.mark.parametrize(
    ("limit", "epochs"), [({"max_epochs": 1000}, 5), ({"max_epochs": -1}, 5), ({"max_steps": 8}, 4)]
)
def test_an_explicit_limit_overrides_the_default_length(levels, start, limit, epochs):
    class Enough(lightning.Callback):
        def on_train_epoch_end(self, trainer, task):
            trainer.should_stop |= trainer.current_epoch == 4

    task = regressor(**start[0])
    trainer(**limit, callbacks=[Enough()]).fit(task, ImageTableDataModule(levels))
    assert len(task.history) == epochs


def test_the_probe_and_the_last_epoch_are_always_validated(levels):
    task = fitted(regressor(mode="lora"), ImageTableDataModule(levels), 5, check_val_every_n_epoch=3)
    assert [row["epoch"] for row in task.history] == [0, 2, 4]


def test_lora_adapts_the_named_layers_and_refuses_a_name_that_matches_nothing(colours):
    task = fitted(
        classifier(backbone="timm/test_vit", mode="lora", lora_targets=["qkv"]), ImageFolderDataModule(colours)
    )
    trained = [name for name, parameter in task.network.backbone.named_parameters() if parameter.requires_grad]
    assert len(trained) == 12 and all(".qkv.lora_" in name for name in trained)
    with pytest.raises(UserError, match=r"\['query'\] matches no layer"):
        fitted(
            classifier(backbone="timm/test_vit", mode="lora", lora_targets=["qkv", "query"]),
            ImageFolderDataModule(colours),
        )


def test_explicit_classes_are_compared_with_the_data(colours):
    with pytest.raises(UserError, match=r"Only in the model: \['pink'\]. Only in the data: \['red'\]"):
        fitted(classifier(classes=["blue", "green", "pink"]), ImageFolderDataModule(colours))


def test_init_from_keeps_the_head_only_for_the_same_outputs(classified, colours, levels):
    path = classified / "checkpoints/last.ckpt"
    before = lit_tasks.load(path).network
    same = fitted(lit_tasks.ImageClassifier(init_from=path, mode="finetune", lr=0), ImageFolderDataModule(colours))
    other = fitted(lit_tasks.ImageRegressor(init_from=path, mode="probe"), ImageTableDataModule(levels))
    assert torch.equal(same.network.head.weight, before.head.weight) and other.targets == ["level"]
    assert not differing(other.network.backbone.state_dict(), before.backbone.state_dict())


def test_a_last_batch_of_one_does_not_break_batch_norm(colours):
    assert fitted(classifier(), ImageFolderDataModule(colours, batch_size=10)).global_step == 2


def test_plain_loaders_work_with_given_classes():
    loader = DataLoader(TensorDataset(torch.rand(8, 3, 32, 32), torch.arange(8) % 2), 4)
    task = classifier(classes=["no", "yes"], mode="probe")
    trainer(max_epochs=1).fit(task, loader, loader)
    assert task.history[0]["val/accuracy"] == task.history[0]["train/accuracy"]


def test_balancing_makes_every_class_count_alike():
    # Grey photos say nothing about their class, so the best that a probe can do is the weighted frequencies.
    for number in range(40):
        photo(Path(f"data/{'rare' if number < 5 else 'usual'}/{number}.png"), seed=number)
    plain, balanced = (
        fitted(classifier(mode="probe", balance_classes=on), ImageFolderDataModule("data")) for on in (False, True)
    )
    images = torch.stack([plain.preprocessing(photo(Path("new.png"), seed=100 + seed)) for seed in range(20)])
    assert plain(images).softmax(1)[:, 0].mean() < 0.2 < 0.3 < balanced(images).softmax(1)[:, 0].mean()
    assert balanced.monitor == "val/balanced_accuracy"


def test_label_smoothing_caps_the_confidence(colours):
    def confidence(smoothing):
        task = fitted(classifier(mode="probe", label_smoothing=smoothing), ImageFolderDataModule(colours))
        return task(task.preprocessing(colours / "val/red/0.png")[None]).softmax(1).max()

    assert 0.5 < confidence(0.3) < 1 - 0.3 * 2 / 3 < 0.9 < confidence(0)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixing_blends_labels_as_it_blends_pixels(kind):
    images = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 32, 32)
    mixed, labels = classifier(**{kind: 4.0})._mix(images, torch.eye(2))
    assert 0 < labels[0, 1] < 1
    torch.testing.assert_close(mixed.mean((1, 2, 3)), labels[:, 1])


def test_multi_label_from_photos_in_several_folders():
    for number in range(24):
        lit = [name for place, name in enumerate(["red", "green", "blue"]) if (number % 7 + 1) >> place & 1]
        for name in lit:
            photo(Path(f"data/{name}/{number}.png"), [220 * (each in lit) for each in ("red", "green", "blue")], number)
    task = fitted(classifier(mode="probe"), data := ImageFolderDataModule("data", multi_label=True))
    assert len(data.samples["train"]) + len(data.samples["val"]) == 24 and task.history[0]["val/f1"] == 1
    yellow = task.preprocessing(photo(Path("yellow.png"), (220, 220, 0), 99))
    assert (task(yellow[None])[0] > 0).tolist() == [False, True, True] and task.classes == list(COLOURS)


def test_the_step_schedule_is_the_originals_and_cosine_ends_low():
    assert [rate_factor("step", epoch, 0, 10, 35) for epoch in (0, 29, 30, 60)] == pytest.approx([1, 1, 0.1, 0.01])
    cosine = [rate_factor("cosine", epoch, batch, 20, 5) for epoch in range(5) for batch in range(20)]
    assert cosine[0] == pytest.approx(0.2) and max(cosine) > 0.99 and cosine[-1] < 0.011


def test_sgd_follows_the_originals_update():
    colour_folders(Path("data/train"), 2), colour_folders(Path("data/val"), 1, 1)
    options = {"optimizer": "sgd", "schedule": "step", "lr": 0.05, "backbone": "timm/test_vit"}
    data = ImageFolderDataModule("data", flip=False, min_crop_area=1)
    reference = fitted(classifier(**options | {"lr": 0}), data).network.train()
    task = fitted(classifier(**options), data, 3)
    images = torch.stack([task.preprocessing(sample.path) for sample in data.samples["train"]])
    optimizer = torch.optim.SGD(reference.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(reference(images), torch.arange(6) // 2).backward()
        optimizer.step()
    torch.testing.assert_close(task.network.state_dict(), reference.state_dict(), atol=1e-6, rtol=1e-5)


def test_classification_scores_by_hand():
    logits = torch.tensor([[3.0, 2, 1], [3, 2, 1], [1, 3, 2], [9, 1, 2]])
    result, review = single_label_metrics(logits, torch.tensor([0, 1, 1, 1]), top_k=2)
    assert (result["accuracy"], result["top2_accuracy"], result["top5_accuracy"]) == (0.5, 0.75, 1)
    assert result["balanced_accuracy"] == pytest.approx((1 + 1 / 3) / 2)
    assert review["precision"][:2].tolist() == pytest.approx([1 / 3, 1]) and review["recall"][2].isnan()
    assert review["confusion"].tolist() == [[0, 0, 1], [1, 0, 2], [1, 1, 1]]
    assert [mistake["row"] for mistake in review["mistakes"]] == [3, 1]


def test_regression_scores_by_hand():
    predicted, true = torch.tensor([[0.5], [2], [10]]), torch.tensor([[1.0], [4], [5]])
    result = regression_metrics(predicted, true, [log_floor(true)])
    expected = {"mse": 9.75, "rmse": math.sqrt(9.75), "mae": 2.5, "r2": 1 - 29.25 / (26 / 3), "log_rmse": 0.565952}
    assert result == pytest.approx(expected, abs=1e-6)
    assert regression_metrics(predicted * 1e-6, true * 1e-6, [None])["r2"] == pytest.approx(expected["r2"])
    small = true / 100
    assert log_floor(small[1:]) == pytest.approx(0.04) and log_floor(true - 1) is None
    assert regression_metrics(small, small, [0.04])["log_rmse"] == 0


@pytest.mark.parametrize("options", [{}, {"loss": "l1"}, {"loss": "huber"}, {"log_targets": True}])
def test_results_are_in_the_users_units_whatever_they_are(options):
    results = []
    for scale in (1e-3, 1.0, 1e3):
        table = brightness_table(Path(str(scale)), scale=scale)
        task = fitted(regressor(mode="probe", **options), ImageTableDataModule(table))
        results.append(task.best["scores"]["val/rmse"] / scale)
        assert task.best["scores"]["val/rmse"] < task.best["scores"]["baseline/rmse"] / 5
        grey = task.preprocessing(photo(Path("grey.png"), (120,) * 3, 99))
        assert task(grey[None]).item() == pytest.approx(120 * scale, rel=0.1)
    assert results == pytest.approx([results[0]] * 3, rel=0.05)


def test_gradient_training_does_not_depend_on_the_unit():
    tables = (brightness_table(Path(str(scale)), scale=scale) for scale in (1.0, 1e3))
    plain, scaled = (fitted(regressor(), ImageTableDataModule(table), 3).history[-1] for table in tables)
    assert scaled["val/rmse"] / 1000 == pytest.approx(plain["val/rmse"], rel=0.05)


def test_whole_targets_in_another_unit_give_the_very_same_weights(levels):
    def weights(unit):
        rows = "".join(f"photos/{number}.png,{number * 7 % 13 * unit}\n" for number in range(30))
        data = ImageTableDataModule(write(f"{unit}.csv", "image,count\n" + rows), root=levels.parent, batch_size=4)
        return fitted(regressor(), data, 2).network.state_dict()

    assert not differing(weights(1), weights(1000))


def test_scores_do_not_depend_on_the_batch_size(regressed, levels):
    task = lit_tasks.load(regressed / "checkpoints/best.ckpt")
    first, second = (
        trainer().validate(task, ImageTableDataModule(levels, batch_size=n), verbose=False)[0] for n in (4, 64)
    )
    assert first == pytest.approx(second, rel=1e-4) and first["val/rmse"] == pytest.approx(
        task.best["scores"]["val/rmse"]
    )


def test_several_targets_are_scored_one_by_one_and_the_later_of_equals_is_best(levels):
    rows = [line.split(",") for line in levels.read_text(encoding="utf-8").splitlines()[1:]]
    write("two.csv", "image,up,down\n" + "".join(f"{path},{level},{-1000 * float(level)}\n" for path, level in rows))
    task = fitted(
        regressor(mode="lora", lr=0), ImageTableDataModule("two.csv", root=levels.parent, target=["up", "down"]), 2
    )
    best = task.best["scores"]
    assert best["val/rmse/down"] == pytest.approx(1000 * best["val/rmse/up"], rel=1e-3) and best["epoch"] == 1
    assert "val/log_rmse/up" in best and "val/log_rmse/down" not in best


def test_targets_of_the_wrong_shape_are_refused(regressed):
    loader = DataLoader(TensorDataset(torch.rand(4, 3, 32, 32), torch.rand(4)), 4)
    with pytest.raises(UserError, match=r"shape \[batch, 1\], not \[4\]"):
        trainer().validate(lit_tasks.load(regressed / "checkpoints/best.ckpt"), loader)


def test_a_constant_target_is_refused(levels):
    write("same.csv", "image,level\n" + "".join(f"photos/{number}.png,7\n" for number in range(9)))
    with pytest.raises(UserError, match="nothing to learn"):
        fitted(regressor(), ImageTableDataModule("same.csv", root=levels.parent))


@pytest.mark.parametrize("with_index", [True, False])
def test_a_split_larger_than_a_block_comes_back_whole_and_in_order(monkeypatch, with_index):
    monkeypatch.setattr("lit_tasks.vision.batches._BLOCK_BYTES", 200)
    values, targets, collector = torch.randn(50, 7), torch.arange(50) % 3, Collector()
    order = torch.cat([torch.randperm(50), torch.tensor([4, 9])]) if with_index else torch.arange(50)
    for index in order.split([3, 30, 1, len(order) - 34]):
        collector.add(values[index], targets[index], index if with_index else None)
        collector.state()  # as a checkpoint would
    torch.testing.assert_close(collector.gathered(), (values, targets, torch.arange(50)), atol=0, rtol=0)


def test_the_probe_is_the_same_in_blocks(monkeypatch):
    features = torch.randn(90, 6, generator=torch.Generator().manual_seed(0)).cumsum(0)
    problem = (features[:, 1:], features[:, :1], torch.zeros(90, dtype=torch.long), functional.mse_loss)
    whole = fit_probe(*problem)
    monkeypatch.setattr("lit_tasks.vision.linear_head.BLOCK_ROWS", 40)
    torch.testing.assert_close(fit_probe(*problem), whole, atol=1e-3, rtol=1e-3)


def test_mixed_precision_clips_true_gradients_and_scores_in_full_precision(levels):
    norms = []

    class Watch(lightning.Callback):
        def on_before_optimizer_step(self, trainer, task, optimizer):
            norms.append(float(task.network.head.weight.grad.norm()))

    options = {"callbacks": [Watch()], "gradient_clip_val": 1, "limit_train_batches": 1}
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    for precision in ({}, {"plugins": [scaler]}, {"precision": "bf16-mixed"}):
        task = fitted(regressor(), data := ImageTableDataModule(levels), **options, **precision)
    assert norms == pytest.approx([norms[0]] * 3, rel=0.2) and task.trainer.optimizers[0].defaults["fused"]
    full = trainer().validate(task, data, verbose=False)[0]
    assert task.history[0]["val/rmse"] == pytest.approx(full["val/rmse"], rel=1e-6)
