"""Write an image task in the formats that other programs read."""

from pathlib import Path

from lit_tasks.errors import UserError, check_range
from lit_tasks.files import check_outputs
from lit_tasks.vision.formats import int8, portable
from lit_tasks.vision.formats.jetson_folder import write_jetson_folder
from lit_tasks.vision.formats.model import ImageModel
from lit_tasks.vision.formats.weights_folder import write_weights_folder

_SUFFIXES = {"state-dict": "pth", "onnx-int8": "int8.onnx"}


def write(
    task: ImageModel, format: str, output: Path, checkpoint: Path | None, opset: int | None, input: str | Path | None
) -> list[Path]:
    check_range("opset", opset, 7, 30)
    if opset is not None and format not in ("onnx", "onnx-int8", "jetson"):
        raise UserError("--opset applies only to the formats onnx, onnx-int8 and jetson.")
    if input is not None and format != "onnx-int8":
        raise UserError("--input applies only to the format onnx-int8.")
    if format == "jetson":
        return write_jetson_folder(task, _folder(output), checkpoint, opset)
    if format == "state-dict" and task.names_option == "targets" and output.suffix.lower() not in (".pt", ".pth"):
        return write_weights_folder(_folder(output), checkpoint)
    target = output / f"model.{_SUFFIXES.get(format, format)}" if output.is_dir() else output
    check_outputs(output, [target], [checkpoint])
    if format == "onnx":
        portable.write_onnx_model(task, target, opset)
    elif format == "onnx-int8":
        int8.write_int8_model(task, target, checkpoint, opset, input)
    elif format == "safetensors":
        portable.write_safetensors(task, target)
    else:
        portable.write_state_dict(task, target)
    return [target]


def _folder(output: Path) -> Path:
    if output.is_file():
        raise UserError(f"--output {output} is a file, and this format is a folder of files.")
    return output
