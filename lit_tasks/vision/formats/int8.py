"""Quantize the backbones of an ONNX export to 8 bits, and measure on real photos what that changes."""

import contextlib
import json
import logging
import math
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_tasks import trust
from lit_tasks.checkpoint import constructor_options, declared, own_entry, read_checkpoint
from lit_tasks.console import progress, say
from lit_tasks.errors import UnreadableFile, UserError, first_line
from lit_tasks.files import write_bytes
from lit_tasks.media.files import inputs_at
from lit_tasks.media.images import is_image_name
from lit_tasks.vision.formats import portable
from lit_tasks.vision.formats.model import ImageModel

# The first with a scale for each channel.
_FIRST_OPSET = 13
_MOST_CALIBRATING, _MOST_MEASURED, _FEWEST_TO_TRUST = 32, 256, 30
_LEAST_EQUAL_LABELS, _MOST_MEAN_CHANGE = 0.95, 0.1
# An independent error of this share of the model's own raises its RMSE by 5%.
_MOST_SHARE_OF_ERROR = 1 / 3
# Smaller layers (stems, depthwise filters) save next to nothing, and rounding them costs MobileNet the most.
_FEWEST_WEIGHTS = 2**14
# In a weight's name from the current exporter, and in a node's name from the tracing one.
_BACKBONE = re.compile(r"[./]backbone(_\d+)?[./]")
_GIVE_PHOTOS = "The format onnx-int8 needs real photos: give a folder of them with --input."

Answers = NDArray[np.float64]
# The figures, the same in words, and whether they are good enough.
Agreement = tuple[dict[str, Any], str, bool]


def write_int8_model(
    task: ImageModel, path: Path, checkpoint: Path | None, opset: int | None, input: str | Path | None
) -> None:
    import onnx

    if opset is not None and opset < _FIRST_OPSET:
        raise UserError(f"The format onnx-int8 needs --opset {_FIRST_OPSET} or later.")
    images = _photos(task, checkpoint, input, _MOST_CALIBRATING + _MOST_MEASURED)
    count = min(_MOST_CALIBRATING, math.ceil(len(images) / 3))
    calibrating, measured = images[:count], images[count:]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "float32.onnx"
        portable.write_onnx_model(task, source, opset)
        original = source.read_bytes()
        say(f"Quantizing it to 8 bits, with ranges from {count} photo(s).")
        model = _quantized(source, calibrating)
    rounded = model.SerializeToString()
    expected, found = _answers(original, measured, "Float"), _answers(rounded, measured, "Int8")
    if not np.isfinite(found).all():
        raise UserError("In 8 bits, this model gives answers that are not finite. Use --format onnx.")
    compare = _compare_classes if task.names_option == "classes" else _compare_targets
    agreement, summary, good = compare(task, expected, found)

    properties = {entry.key: entry.value for entry in model.metadata_props}
    figures = {"calibration_photos": count, "photos": len(measured), "float_bytes": len(original)} | agreement
    properties["lit_tasks"] = json.dumps(json.loads(properties["lit_tasks"]) | {"int8": figures})
    onnx.helper.set_model_props(model, properties)
    write_bytes(path, data := model.SerializeToString())
    say(f"The int8 file has {len(data) / 1e6:.1f} MB, and the float one {len(original) / 1e6:.1f} MB.")
    say(f"Against the float model, on {len(measured)} other photo(s): {summary}.")
    if not good:
        say("Warning: the int8 model agrees poorly with the float one. Use --format onnx, or another backbone.")
    if len(measured) < _FEWEST_TO_TRUST:
        say("Warning: so few photos say little about the agreement. Give a folder of more with --input.")


def _photos(task: ImageModel, checkpoint: Path | None, input: str | Path | None, most: int) -> list[Tensor]:
    if input is None:
        paths = _validation_files(checkpoint)
    else:
        paths = inputs_at(Path(input).expanduser(), None, is_image_name, "photos")
    random.Random(0).shuffle(paths)  # they come class by class
    images: list[Tensor] = []
    for path in paths:
        try:
            images.append(task.preprocessing(path))
        except UnreadableFile as error:
            say(f"Skipping a photo: {error}")
        if len(images) == most:
            break
    if len(images) < 2:
        raise UserError(f"Found {len(images)} readable photo(s), too few to calibrate and to measure. {_GIVE_PHOTOS}")
    return images


def _validation_files(checkpoint: Path | None) -> list[Path]:
    saved = None if checkpoint is None else read_checkpoint(checkpoint)
    if saved is None or (name := own_entry(saved).get("data_class_path")) is None:
        raise UserError(f"No validation data is known for this model. {_GIVE_PHOTOS}")
    module, _, attribute = name.rpartition(".")
    options = constructor_options(saved, "datamodule_hyper_parameters")
    try:
        # A file must not choose what gets imported. The command has imported a user's class, if it is trusted.
        kind = declared(name) if trust.is_harmless(name) else getattr(sys.modules.get(module), attribute, None)
        if not (isinstance(kind, type) and issubclass(kind, lightning.LightningDataModule)):
            raise UserError(f"{name} is not a data module that has been imported.")
        data: Any = kind(**options | ({"skip_bad": True} if "skip_bad" in options else {}))
        data.setup("validate")
        data.val_dataloader()  # narrows unsplit data to the part that was held out
        return [Path(sample.file) for sample in data.samples["val"]]
    except Exception as error:  # a user's own data module may need a Trainer, or list no files
        raise UserError(
            f"The validation photos of {checkpoint} cannot be listed: {first_line(error)}\n{_GIVE_PHOTOS}"
        ) from error


def _quantized(source: Path, images: list[Tensor]) -> Any:
    """Static, since dynamic ranges suit convolutions badly, and make an answer depend on the rest of its batch."""
    import onnx
    from onnxruntime import quantization

    target, feeds = source.with_name("int8.onnx"), map(_feed, images)
    nodes = _nodes_to_quantize(onnx.load(source).graph)
    try:
        with _quietly():
            quantization.quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                nodes_to_quantize=[node.name for node in nodes],
                per_channel=True,
                # Signed weights overflow on x86 without VNNI, so the agreement would not hold on such a machine.
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QUInt8,
                # Unlike a convolution, an integer product can give floats, which keeps a transformer's outliers.
                extra_options={"WeightSymmetric": True, "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
            )
    except Exception as error:  # the quantizer and the runtime have their own families of errors
        raise UserError(
            f"ONNX Runtime cannot quantize this model: {first_line(error)[:300]}\nUse --format onnx."
        ) from error
    return onnx.load(target)


def _nodes_to_quantize(graph: Any) -> list[Any]:
    """Choose the backbones' large layers. A head has large weights that cancel, which 8 bits cannot follow."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    layers, feeding = [], set[str]()
    # The exporter renames many weights, but all that leads up to a backbone's named one is inside it too.
    for node in reversed(graph.node):
        names = [node.name, *(name for name in node.input if name in sizes)]
        if feeding.intersection(node.output) or any(map(_BACKBONE.search, names)):
            feeding.update(filter(None, node.input))
            if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in sizes:
                layers.append(node)
    if not layers:
        raise UserError("This backbone has no convolution or linear layer to quantize. Use --format onnx.")
    fewest = min(_FEWEST_WEIGHTS, max(sizes[node.input[1]] for node in layers) // 8)  # less in a tiny network
    layers = [node for node in layers if sizes[node.input[1]] >= fewest]
    # Folded into its convolution, a ReLU leaves all 256 steps to the values that it keeps.
    convolved = {node.output[0] for node in layers if node.op_type == "Conv"}
    return layers + [node for node in graph.node if node.op_type in ("Relu", "Clip") and node.input[0] in convolved]


def _feed(image: Tensor) -> dict[str, NDArray[np.float32]]:
    return {"image": (image[None] / 255).contiguous().numpy()}


def _answers(model: bytes, images: list[Tensor], label: str) -> Answers:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    rows = [session.run(None, _feed(image))[0] for image in progress(images, label, len(images), "photo")]
    return np.concatenate(rows, dtype=np.float64)


def _compare_classes(task: ImageModel, expected: Answers, found: Answers) -> Agreement:
    if task.fact("multi_label"):
        equal = float(((expected > 0.5) == (found > 0.5)).all(1).mean())
    else:
        equal = float((expected.argmax(1) == found.argmax(1)).mean())
    changes = np.abs(found - expected).max(1)  # a mean over many classes would hide the one that matters
    mean, largest = float(changes.mean()), float(changes.max())
    return (
        {"equal_labels": equal, "mean_probability_change": mean, "largest_probability_change": largest},
        f"{equal:.1%} get the same labels, and a photo's probabilities move by {mean:.2g} on average "
        f"and {largest:.2g} at most",
        equal >= _LEAST_EQUAL_LABELS and mean <= _MOST_MEAN_CHANGE,
    )


def _compare_targets(task: ImageModel, expected: Answers, found: Answers) -> Agreement:
    """Take each target alone, since their units differ."""
    scores = task.best["scores"] if task.best else {}
    between = dict(zip(task.names, np.sqrt(np.square(found - expected).mean(0)).tolist(), strict=True))
    own: dict[str, Any] = {
        name: scores.get("val/rmse" if len(between) == 1 else f"val/rmse/{name}") for name in between
    }
    parts, good = [], True
    for (name, rmse), spread in zip(between.items(), expected.std(0), strict=True):
        beside = "the model has no val/rmse" if own[name] is None else f"the run's best val/rmse is {own[name]:.3g}"
        parts.append(f"'{name}' differs by an RMSE of {rmse:.3g}, where {beside}")
        good &= bool(rmse <= _MOST_SHARE_OF_ERROR * (spread if own[name] is None else own[name]))
    return {"rmse": between, "val_rmse": own}, "; ".join(parts), good


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The quantizer advises through the root logger, which prints, for good, if it finds itself with no handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    level = root.level
    root.addHandler(handler)
    root.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        root.setLevel(level)
        root.removeHandler(handler)
