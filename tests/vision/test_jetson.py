import json
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torchvision

import lit_tasks
from lit_tasks import UserError
from lit_tasks.cli.arguments import read_config
from tests.helpers import CLASSIFY, FOLDERS, as_the_runtime_feeds, checkpoint, metrics, rows_of, write

ARCH = "mobilenet_v3_small"


def original_file(layout, arch=ARCH, side=32, path="model_best.pth.tar", **options):
    """Save a model after 31 epochs, as the fork or upstream does, and return it."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(arch, num_classes=3, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * 0.1, momentum=0.8, weight_decay=1e-4)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    output = model(torch.randn(4, 3, side, side))
    sum(part.square().mean() for part in ([output] if torch.is_tensor(output) else output)).backward()
    optimizer.step()
    saved = {"arch": arch, "resolution": side, "num_classes": 3, "optimizer": optimizer.state_dict()}
    if layout == "fork":
        weights = {f"module.{key}": value for key, value in model.state_dict().items()}
        saved |= {"epoch": 31, "best_acc1": torch.tensor(50.0), "state_dict": weights}
    else:
        saved |= {
            "epoch": 30,
            "classes": ["blue", "green", "red"],
            "multi_label": False,
            "state_dict": model.state_dict(),
        }
    torch.save(saved, path)
    return model.eval(), optimizer


@pytest.mark.parametrize(
    ("layout", "arch", "side", "options"),
    [
        ("fork", ARCH, 32, {}),
        ("upstream", ARCH, 32, {}),
        ("fork", "squeezenet1_1", 48, {}),
        ("upstream", "googlenet", 64, {"init_weights": False}),
        ("upstream", "googlenet", 64, {"init_weights": False, "aux_logits": False, "transform_input": True}),
    ],
)
def test_a_checkpoint_goes_in_and_out_unchanged(run, colours, layout, arch, side, options):
    model, optimizer = original_file(layout, arch, side, **options)
    write("labels.txt", "blue\r\ngreen\r\nred\r\n", "utf-8-sig")
    run("import", "model_best.pth.tar", "--output", "ours.ckpt")
    task, photo = lit_tasks.load("ours.ckpt"), colours / "val/red/0.png"
    expected = model(torch.from_numpy(as_the_runtime_feeds(photo, side)))
    torch.testing.assert_close(task(task.preprocessing(photo)[None]), expected, atol=1e-4, rtol=1e-4)
    assert task.classes == ["blue", "green", "red"] and task.hparams["lr"] == 0.01

    run("export", "--ckpt_path", "ours.ckpt", "--format", "jetson", "--output", "back")
    back = torch.load("back/model_best.pth.tar", weights_only=True)
    torch.testing.assert_close(back["state_dict"], model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(back["optimizer"]["state"], optimizer.state_dict()["state"], atol=0, rtol=0)
    assert back["epoch"] == 31


def test_the_exported_folder_is_what_the_runtime_expects(run):
    data = FOLDERS / "numbered-valid"
    offline = ["--model.backbone_weights", "null", "--model.pretrained", "false", "--model.image_size", 32]
    run(
        "fit",
        "--config",
        "classify-jetson",
        *offline,
        "--data.root",
        data,
        "--trainer.max_epochs",
        2,
        "--trainer.default_root_dir",
        "run",
    )
    run("export", "--ckpt_path", "run/checkpoints/best.ckpt", "--format", "jetson", "--output", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "labels.txt",
        "model_best.pth.tar",
        "record.txt",
        "resnet18.onnx",
    ]
    assert Path("out/labels.txt").read_bytes() == b"1\n10\n2\n"

    record = json.loads(Path("out/record.txt").read_text(encoding="utf-8"))
    assert {
        stage: {key: len(values) for key, values in lists.items()} for stage, lists in record.items()
    } == dict.fromkeys(("train", "val"), {"loss": 2, "Acc1": 2, "Acc5": 2})  # noqa: RUF024
    assert max(record["val"]["Acc1"]) == pytest.approx(100 * metrics("run")["val/accuracy"]) and record["val"][
        "Acc5"
    ] == [100, 100]

    saved = torch.load("out/model_best.pth.tar", weights_only=True)
    assert {
        "epoch",
        "arch",
        "resolution",
        "num_classes",
        "optimizer",
        "best_acc1",
        "classes",
        "multi_label",
        "accuracy",
        "loss",
    } < saved.keys()
    rebuilt = torchvision.models.get_model(saved["arch"], num_classes=saved["num_classes"]).eval()
    rebuilt.load_state_dict(saved["state_dict"])
    torch.optim.SGD(rebuilt.parameters(), 0.1).load_state_dict(saved["optimizer"])

    session = onnxruntime.InferenceSession("out/resnet18.onnx")
    tensors = [(each.name, each.shape, each.type) for each in (*session.get_inputs(), *session.get_outputs())]
    assert tensors == [("input_0", [1, 3, 32, 32], "tensor(float)"), ("output_0", [1, 3], "tensor(float)")]
    assert onnx.load("out/resnet18.onnx").opset_import[0].version == 11
    run("predict", "--ckpt_path", "run/checkpoints/best.ckpt", "--input", data / "valid")
    for row in rows_of("predictions.csv"):
        frame = as_the_runtime_feeds(row["path"], 32)
        shown = session.run(None, {"input_0": frame})[0][0]
        assert saved["classes"][shown.argmax()] == row["label"] and shown.max() == pytest.approx(
            float(row["confidence"]), abs=1e-4
        )
        assert rebuilt(torch.from_numpy(frame)).softmax(1)[0].tolist() == pytest.approx(shown, abs=1e-4)


def test_other_statistics_are_folded_into_the_graph(run, colours):
    shutil.copytree(colours, "data")
    for split in ("train", "val", "test"):
        Path(f"data/{split}/red").rename(f"data/{split}/nectarine ripe")
    flags = [
        "--model.backbone",
        "timm/test_vit",
        "--model.interpolation",
        "nearest",
        "--trainer.default_root_dir",
        "run",
    ]
    run(*CLASSIFY, "--data.root", "data", "--trainer.max_epochs", 1, *flags)
    said = run("export", "--ckpt_path", "run/checkpoints/best.ckpt", "--format", "jetson", "--output", "out").err
    assert "model_best.pth.tar is left out" in said and "'nectarine ripe' for an ImageNet id" in said
    task, photo = lit_tasks.load("run/checkpoints/best.ckpt"), colours / "val/blue/0.png"
    assert task.fact("backbone")["std"] == [0.5] * 3
    shown = onnxruntime.InferenceSession("out/test_vit.onnx").run(None, {"input_0": as_the_runtime_feeds(photo, 32)})[0]
    torch.testing.assert_close(
        torch.from_numpy(shown), task(task.preprocessing(photo)[None]).softmax(1), atol=1e-4, rtol=0
    )


def args_file(colours, **changes):
    args = {"data": str(colours), "arch": ARCH, "pretrained": False, "resolution": 32, "epochs": 1, "workers": 0}
    return write("args.txt", json.dumps(args | {"lr": 0.01, "momentum": 0.8, "seed": 3, "gpu": 0} | changes))


def test_args_txt_trains(run, colours):
    run("fit", "--config", args_file(colours, model_dir="deep/models"))
    saved = checkpoint("deep/models")
    group = saved["optimizer_states"][0]["param_groups"][0]
    assert (group["lr"], group["momentum"], group["weight_decay"], group["nesterov"]) == (0.01, 0.8, 1e-4, False)
    assert saved["global_step"] == 3 and saved["lit_tasks"]["blueprint"]["backbone"]["name"] == ARCH


@pytest.mark.parametrize("layout", ["fork", "upstream"])
def test_args_txt_resumes_and_evaluates_the_originals_checkpoint(run, colours, layout):
    original_file(layout, path="checkpoint.pth.tar")
    assert (
        "val/recall/red"
        in run("validate", "--config", args_file(colours, resume="checkpoint.pth.tar", evaluate=True)).out
    )
    run("fit", "--config", args_file(colours, resume="checkpoint.pth.tar", epochs=33))
    saved = checkpoint("models")
    assert [row["epoch"] for row in saved["lit_tasks"]["history"]] == [31, 32]
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.001)
    assert saved["hyper_parameters"]["classes"] == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 2.5}, "'epochs' is 2.5, and must be a whole number"),
        ({"lr": None}, "'lr' is null"),
        ({"multiprocessing_distributed": True}, "--trainer.devices"),
        ({"evaluate": True}, "lightning validate"),
        ({"start_epoch": 4}, "nothing to 'resume'"),
    ],
)
def test_args_that_cannot_be_honoured_are_refused(colours, changes, message):
    with pytest.raises(UserError, match=message):
        read_config(str(args_file(colours, **changes)), "fit")


def test_files_that_cannot_be_imported(run, colours):
    assert "does not exist" in run("fit", "--config", args_file(colours, resume="lost.pth.tar"), status=1).err
    model, _ = original_file("fork")
    importing = ["import", "model_best.pth.tar", "--output", "ours.ckpt"]
    assert "2 different names" in run(*importing, "--labels", write("two.txt", "a\nb\n"), status=1).err
    assert "line 2 is blank" in run(*importing, "--labels", write("gap.txt", "a\n\nb\n"), status=1).err
    torch.save(model.state_dict(), "model_best.pth.tar")
    assert "--model.backbone_weights" in run(*importing, status=1).err
