"""The features and heads that the probe chooses among."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import lit_tasks
from datamodules import ImageFolderDataModule, ImageTableDataModule
from lit_tasks import UserError
from lit_tasks.vision import backbones, colour
from lit_tasks.vision.linear_head import make_folds
from lit_tasks.vision.patch_head import PatchHead, fit_patch_head
from tests import ranks
from tests.helpers import (
    as_the_runtime_feeds,
    checkpoint,
    classifier,
    differing,
    fitted,
    metrics,
    photo,
    tiny_dinov2,
    write,
)


def onnx_answers(task, paths):
    task.export("onnx", Path("model.onnx"))
    images = torch.stack([*map(task.preprocessing, paths)])
    return onnxruntime.InferenceSession("model.onnx").run(None, {"image": (images / 255).numpy()})[0], images


def test_the_histogram_has_each_colours_share_of_the_centre():
    images = torch.zeros(1, 3, 112, 112, dtype=torch.uint8)
    images[0, :, 28:84, 28:42] = torch.tensor([230, 60, 20]).view(3, 1, 1)  # a hue of 11 degrees
    images[0, :, 28:84, 42:84] = torch.tensor([100, 170, 160]).view(3, 1, 1)  # of 171
    shares = colour.centre_histogram(images).view(18, 4, 4) ** 2
    assert [float(shares[0, 3, 3]), float(shares[8, 1, 2])] == pytest.approx([0.25, 0.75], abs=0.01)


def test_the_probe_takes_what_helps_and_every_export_answers_rightly(run, colours):
    flags = ["--model.backbone", tiny_dinov2("./blind", blind=True), "--data.root", colours]
    extras = f"[histogram, {tiny_dinov2('./useless', blind=True)}]"
    said = run(
        "fit", "--config=classify", *flags, "--model.extra_features", extras, "--trainer.default_root_dir=run"
    ).err
    assert "histogram is used" in said and "useless' is left out" in said and metrics("run")["val/accuracy"] == 1
    task = lit_tasks.load("run/checkpoints/best.ckpt")
    found, images = onnx_answers(task, sorted(colours.glob("val/*/0.png")))
    np.testing.assert_allclose(found, task(images).softmax(1).detach(), atol=1e-4)
    assert (
        found.argmax(1).tolist() == [0, 1, 2]
        and [node.op_type for node in onnx.load("model.onnx").graph.node].count("Conv") == 1
    )

    model, *_ = task.export("jetson", Path("jetson"))
    feed = as_the_runtime_feeds(photo(Path("square.png"), (150, 60, 110), size=(224, 224)), task.preprocessing.size)
    pixels = torch.from_numpy(feed) * task.network.std + task.network.mean
    shown = onnxruntime.InferenceSession(model).run(None, {"input_0": feed})[0]
    np.testing.assert_allclose(shown, task(pixels).softmax(1).detach(), atol=1e-4)

    tuned = lit_tasks.ImageClassifier(init_from="run/checkpoints/best.ckpt", mode="finetune", lr=0)
    torch.testing.assert_close(fitted(tuned, ImageFolderDataModule(colours))(images), task(images))
    with pytest.raises(UserError, match="one chain of layers"):
        task.layered(2)


@pytest.mark.slow
def test_a_further_backbone_is_frozen_and_takes_its_own_size(colours):
    options = {"extra_features": [tiny_dinov2("./seeing", size=48)], "mode": "lora"}
    task = lit_tasks.ImageClassifier(tiny_dinov2("./blind", blind=True), **options)
    fitted(task, ImageFolderDataModule(colours), 2)
    own = transformers.Dinov2Model.from_pretrained("seeing").state_dict()
    assert task.history[-1]["val/accuracy"] == 1 and not differing(
        task.network.extras[0].backbone.model.state_dict(), own
    )
    found, images = onnx_answers(task, sorted(colours.glob("val/*/0.png")))
    np.testing.assert_allclose(found, task(images).softmax(1).detach(), atol=1e-4)


def test_bare_weights_get_a_head_of_their_own(colours, capsys):
    task = fitted(lit_tasks.ImageClassifier(tiny_dinov2("./seeing"), mode="probe"), ImageFolderDataModule(colours))
    task.use_extras([0], [])
    task.network.head.weight.data.zero_()  # as if the histogram did all the work
    task.calibration["targets"] = torch.eye(3)[torch.randperm(21, generator=torch.Generator().manual_seed(0)) // 7]
    task.export("safetensors", Path("model.safetensors"))
    model = transformers.Dinov2ForImageClassification(transformers.Dinov2Config.from_pretrained("seeing", num_labels=3))
    model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
    images = torch.stack([*map(task.preprocessing, sorted(colours.glob("val/*/0.png")))]) / 255
    assert model.eval()((images - task.network.mean) / task.network.std).logits.argmax(1).tolist() == [0, 1, 2]
    assert "cannot hold the colour histogram" in capsys.readouterr().err


def test_the_patch_head_counts_what_a_mean_cannot_see():
    generator = torch.Generator().manual_seed(0)
    marked = torch.rand(200, 16, generator=generator) < torch.rand(200, 1, generator=generator)
    signs = torch.randint(2, (200, 16), generator=generator) * 2 - 1
    patches = torch.randn(200, 16, 4, generator=generator) / 10 + (marked * signs)[..., None] + 5
    counts, folds = marked.sum(1, keepdim=True) / 4, make_folds(torch.zeros(200).long(), torch.arange(200))

    def loss(outputs, wanted):
        return (outputs - wanted.nan_to_num()).where(~wanted.isnan(), 0).square().mean()

    state, held_out = fit_patch_head(patches.half(), counts, folds, torch.zeros(1), loss)
    (head := PatchHead(4, 1)).load_state_dict(state)
    assert (held_out - counts).std() < counts.std() / 4 > (head(patches) - counts).abs().mean()


@pytest.mark.slow
def test_a_count_uses_the_patch_head_resumes_and_is_never_negative(run):
    lines, random = ["image,marks"], np.random.default_rng(0)
    for number in range(100):
        marked = random.random((4, 4)) < random.random()
        # Marks have more or less red, and the other tiles more or less green, so that a mean shows neither.
        tiles = 116 + np.where(marked[..., None], (100, 0, 0), (0, 100, 0)) * random.choice([-1, 1], (4, 4, 1))
        Image.fromarray(tiles.clip(0, 255).astype(np.uint8)).resize((32, 32), 0).save(f"{number}.png")
        lines.append(f"{number}.png,{marked.sum()}")
    flags = ["--model.backbone", tiny_dinov2("./seeing"), "--model.extra_features=[patches]", "--trainer.max_epochs=2"]
    fit = ["fit", "--config=regress", "--data.table", write("marks.csv", "\n".join(lines)), *flags]
    assert "patch head is used" in run(*fit, "--trainer.default_root_dir=run").err
    run(*fit, "--trainer.default_root_dir=cut", "--trainer.max_steps=2")
    run("fit", "--ckpt_path", "cut/checkpoints/last.ckpt", "--trainer.max_steps=-1")
    assert not differing(checkpoint("cut")["state_dict"], checkpoint("run")["state_dict"])
    task = lit_tasks.load("run/checkpoints/best.ckpt")
    found, images = onnx_answers(task, ["0.png", "1.png", photo(Path("odd.png"), (0, 0, 0))])
    np.testing.assert_allclose(found, task(images).detach(), atol=1e-3)
    task.network.head.bias.data -= 100
    assert task.predict("0.png")["marks"] == task.predict("0.png")["marks_low"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_features": ["patches"], "mode": "probe"}, "regression only"),
        ({"extra_features": ["colours"], "mode": "probe"}, "takes histogram, patches or a backbone"),
        ({"extra_features": ["histogram"], "mode": "finetune"}, "has no probe"),
    ],
)
def test_extras_that_cannot_be_had_are_refused(colours, options, message):
    with pytest.raises(UserError, match=message):
        fitted(classifier(**options), ImageFolderDataModule(colours))


def test_a_backbone_gives_the_same_features_with_either_product(monkeypatch):
    sizes = {"hidden_size": 384, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("wide")
    backbone, images = backbones.create("./wide", True, None, None).requires_grad_(False), torch.rand(2, 3, 32, 32)
    features = []
    for is_amd in (False, True):
        monkeypatch.setattr("lit_tasks.products._is_amd", lambda is_amd=is_amd: is_amd)
        with FlopCounterMode(display=False) as counter:
            features.append(backbone(images)[0])
        assert (torch.ops.aten.addmm in counter.get_flop_counts()["Global"]) != is_amd
    torch.testing.assert_close(*features, atol=1e-4, rtol=0)


def _chosen_on_ranks(backbone, table, **options):
    task = lit_tasks.ImageRegressor(backbone)
    data = ImageTableDataModule(table, batch_size=8 // options.get("devices", 1), seed=0)
    fitted(task, data, 2, **options)
    return task.network.used, task.history[0]["val/rmse"], task.predict(table.parent / "photos/1.png")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [lambda: "ddp", lit_tasks.FSDP2Strategy])
def test_two_ranks_choose_as_one_process_does(levels, strategy):
    backbone = str(Path(tiny_dinov2("blind", blind=True)).absolute())
    used, score, said = _chosen_on_ranks(backbone, levels)
    for rank in ranks.call(partial(_chosen_on_ranks, devices=2, strategy=strategy()), backbone, levels):
        assert rank[:2] == (used, pytest.approx(score, rel=0.01)) and rank[2].keys() == said.keys() and used
