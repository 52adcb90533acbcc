import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import lit_tasks
from datamodules import ImageFolderDataModule
from lit_tasks import UserError
from lit_tasks.files import SPLIT
from tests.helpers import checkpoint, classifier, fitted, metrics, photo, rows_of, write

# The tracing exporter is several times quicker.
QUICKLY = ["--opset", 17]


def export(run, folder, *options, status=0):
    source = ["--ckpt_path", Path(folder) / "checkpoints/best.ckpt"]
    return run("export", *source, "--format", "onnx-int8", "--output", "model.onnx", *options, status=status)


def described():
    return json.loads({entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}["lit_tasks"])


def both(task, paths):
    """Return the task's answers, and the file's."""
    images = torch.stack([task.preprocessing(path) for path in paths]) / 255
    with torch.no_grad():
        expected = task.answers(task.network(images)).numpy()
    return expected, onnxruntime.InferenceSession("model.onnx").run(None, {"image": images.numpy()})[0]


def copies(source, count=3):
    """Whichever of these calibrate, the agreement is that of the one photo."""
    Path("copies").mkdir()
    return [shutil.copy(source, f"copies/{number}.png") for number in range(count)]


def test_a_classifier_shrinks_and_is_measured_on_its_validation_photos(run, classified, colours, caplog):
    result = export(run, classified, *QUICKLY)
    assert result.out == "model.onnx\n" and [path.name for path in Path().iterdir()] == ["model.onnx"]
    assert "on 6 other photo(s): 100.0% get the same labels" in result.err and "so few photos" in result.err
    assert "poorly" not in result.err and "root" not in {record.name for record in caplog.records}
    task, figures = lit_tasks.load(classified / "checkpoints/best.ckpt"), described()["int8"]
    assert described()["classes"] == task.classes and (figures["calibration_photos"], figures["photos"]) == (3, 6)
    assert Path("model.onnx").stat().st_size < 0.6 * figures["float_bytes"]
    paths = sorted((colours / "val").rglob("*.png"))
    expected, found = both(task, paths)
    assert (expected.argmax(1) == found.argmax(1)).all() and figures["equal_labels"] == 1
    assert np.isclose(np.abs(found - expected).max(1), figures["largest_probability_change"], atol=1e-5).any()
    np.testing.assert_allclose(both(task, paths[:1])[1], found[:1], atol=1e-6)
    assert [output.name for output in onnx.load("model.onnx").graph.output] == ["probabilities"]


def test_a_regressor_is_measured_in_its_units_on_the_photos_given(run, regressed, levels):
    export(run, regressed, *QUICKLY)
    held_out = sum(row["split"] == "val" for row in rows_of(regressed / SPLIT))
    assert described()["int8"]["photos"] + described()["int8"]["calibration_photos"] == held_out
    paths = copies(levels.parent / "photos/3.png")
    write("copies/broken.png", "no photo")
    said = export(run, regressed, "--input", "copies", *QUICKLY).err
    expected, found = both(lit_tasks.load(regressed / "checkpoints/best.ckpt"), paths[:1])
    figures, own = described()["int8"], metrics(regressed)["val/rmse"]
    assert figures["rmse"]["level"] == pytest.approx(abs(found - expected).item(), abs=1e-3) and figures["photos"] == 2
    assert figures["val_rmse"] == {"level": pytest.approx(own)} and f"val/rmse is {own:.3g}" in said
    assert "broken.png" in said


@pytest.mark.parametrize("opset", [17, None])
def test_a_transformer_is_quantized_and_even_a_large_head_is_not(colours, opset):
    task = classifier(backbone="timm/test_vit", mode="probe")
    task._build({"names": [str(number) for number in range(400)], "multi_label": False})
    task.eval().export("onnx-int8", Path("model.onnx"), opset=opset, input=colours / "val")
    large = [tensor for tensor in onnx.load("model.onnx").graph.initializer if np.prod(tensor.dims) > 10_000]
    kinds = {(400 in tensor.dims, tensor.data_type == onnx.TensorProto.FLOAT) for tensor in large}
    assert kinds == {(True, True), (False, False)}  # the head in float, and the rest not
    np.testing.assert_allclose(*both(task, sorted((colours / "val").rglob("*.png"))), rtol=0.1)


def test_poor_agreement_is_warned_of(colours, capsys):
    task = fitted(classifier(mode="probe"), ImageFolderDataModule(colours))
    paths = copies(photo(Path("grey.png")))
    with torch.no_grad():  # large weights that cancel on this photo, so that rounding decides
        features = task.network.with_embedding(task.preprocessing(paths[0])[None])[1][0]
        task.network.head.weight.normal_(std=3 / float(features.norm()) * 100)
        task.network.head.bias.copy_(-task.network.head.weight @ features)
    task.export("onnx-int8", Path("model.onnx"), opset=17, input="copies")
    assert "agrees poorly" in capsys.readouterr().err and described()["int8"]["mean_probability_change"] > 0.1


def test_without_photos_it_asks_for_them(run, classified):
    saved = checkpoint(classified, "best")
    saved["datamodule_hyper_parameters"]["root"] = "gone"
    Path("moved/checkpoints").mkdir(parents=True)
    torch.save(saved, "moved/checkpoints/best.ckpt")
    said = export(run, "moved", status=1).err
    assert "gone" in said and "with --input" in said
    assert "too few" in export(run, classified, "--input", photo(Path("one.png")), status=1).err
    assert "--opset 13 or later" in export(run, classified, "--opset", 12, status=1).err
    assert "--input applies only" in export(run, classified, "--format", "onnx", "--input", ".", status=1).err
    with pytest.raises(UserError, match="--input"):
        lit_tasks.load(classified / "checkpoints/best.ckpt").export("onnx-int8", Path("model.onnx"))
    assert not Path("model.onnx").exists()


def test_a_users_data_module_is_imported_only_if_trusted(run, classified):
    write("own_photos.py", "import datamodules\nclass Photos(datamodules.ImageFolderDataModule): ...\n")
    saved = checkpoint(classified, "best")
    saved["lit_tasks"]["data_class_path"] = "own_photos.Photos"
    Path("theirs/checkpoints").mkdir(parents=True)
    torch.save(saved, "theirs/checkpoints/best.ckpt")
    assert "--trust_code" in export(run, "theirs", status=1).err and "own_photos" not in sys.modules
    assert "on 6 other photo(s)" in export(run, "theirs", "--trust_code", *QUICKLY).err
    del sys.modules["own_photos"]
