import json
import re
from pathlib import Path

import onnx
import onnxruntime
import pytest
import timm
import torch

import lit_tasks
from datamodules import ImageFolderDataModule, ImageTableDataModule
from lit_tasks import UserError
from tests.helpers import checkpoint, classifier, fitted, metrics, regressor


def photos(task, folder):
    return torch.stack([task.preprocessing(path) for path in sorted(folder.rglob("*.png"))[:5]]) / 255


def onnx_outputs(path, images):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"image": images.numpy()})[0])


def test_onnx_gives_probabilities_at_any_batch_size_from_one_file(run, classified, colours):
    best = classified / "checkpoints/best.ckpt"
    run("export", "--ckpt_path", best, "--format", "onnx", "--output", "model.onnx")
    task = lit_tasks.load(best)
    images = photos(task, colours)
    torch.testing.assert_close(onnx_outputs("model.onnx", images), task(images).softmax(1), atol=1e-4, rtol=0)
    assert onnx_outputs("model.onnx", images[:1]).shape == (1, 3) and len(list(Path().iterdir())) == 1
    assert b"network.py" not in Path("model.onnx").read_bytes()
    described = json.loads({entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}["lit_tasks"])
    assert described["classes"] == task.classes and described["preprocessing"]["resize"] == "stretch"


@pytest.mark.parametrize("opset", [13, None])
def test_onnx_undoes_the_logarithm_and_holds_the_merged_adapters(levels, opset):
    task = fitted(regressor(mode="lora", log_targets=True), ImageTableDataModule(levels))
    for name, parameter in task.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.001)
    task.export("onnx", Path("model.onnx"), opset=opset)
    images, model = photos(task, levels.parent), onnx.load("model.onnx")
    torch.testing.assert_close(onnx_outputs("model.onnx", images), task(images), atol=0, rtol=1e-4)
    assert model.opset_import[0].version == (opset or 18) and "lora" not in str(
        [t.name for t in model.graph.initializer]
    )
    with pytest.raises(UserError, match="logarithm"):
        task.export("safetensors", Path("model.safetensors"))


def test_an_opset_that_cannot_hold_the_model_is_refused(colours, capfd):
    task = fitted(classifier(backbone="timm/test_vit"), ImageFolderDataModule(colours))
    with pytest.raises(UserError, match="cannot be written at ONNX opset 9"):
        task.export("onnx", Path("model.onnx"), opset=9)
    assert not Path("model.onnx").exists() and not capfd.readouterr().out


def test_a_regression_run_under_the_originals_names(run, regressed, levels):
    run("export", "--ckpt_path", regressed / "checkpoints/best.ckpt", "--format", "state-dict", "--output", "logs")
    history = checkpoint(regressed)["lit_tasks"]["history"]
    periodic = [
        f"ep{n:03d}-loss{history[n - 1]['train/mse']:.3f}-val_loss{history[n - 1]['val/mse']:.3f}.pth"
        for n in (2, 4, 5)
    ]
    assert sorted(path.name for path in Path("logs").glob("*.pth")) == [
        "best_epoch_weights.pth",
        *periodic,
        "last_epoch_weights.pth",
    ]
    (losses,) = Path("logs").glob("loss_*")
    assert re.fullmatch(r"loss_\d{4}(_\d\d){5}", losses.name) and (losses / "epoch_loss.png").is_file()
    train, val = (
        [float(line) for line in (losses / name).read_text(encoding="utf-8").splitlines()]
        for name in ("epoch_loss.txt", "epoch_val_loss.txt")
    )
    assert len(train) == len(val) == 5 and min(val) == pytest.approx(metrics(regressed)["val/rmse"] ** 2)

    for name, source in [
        ("best_epoch_weights.pth", "best"),
        ("last_epoch_weights.pth", "last"),
        (periodic[0], "epoch-002"),
    ]:
        task, native = (
            lit_tasks.load(regressed / f"checkpoints/{source}.ckpt"),
            timm.create_model("test_resnet", num_classes=1),
        )
        native.load_state_dict(torch.load(Path("logs") / name, weights_only=True))
        images = photos(task, levels.parent)
        torch.testing.assert_close(native.eval()((images - task.network.mean) / task.network.std), task(images))


def test_what_an_export_cannot_do_is_said(run, regressed):
    best = regressed / "checkpoints/best.ckpt"
    export = ["export", "--ckpt_path", best, "--format"]
    assert "choose one of 'onnx'" in run(*export, "jetson", "--output", "out", status=1).err
    assert "could replace one" in run(*export, "onnx", "--output", best.with_name("last.ckpt"), status=1).err
    assert "--opset applies only" in run(*export, "safetensors", "--output", "out", "--opset", 12, status=1).err
