"""Write an image task in the formats that other programs read."""

from pathlib import Path
from typing import TYPE_CHECKING

from lit_tasks.checkpoint import refuse_checkpoint_as_output
from lit_tasks.errors import UserError, check_range
from lit_tasks.vision.formats import portable
from lit_tasks.vision.formats.jetson_folder import write_jetson_folder
from lit_tasks.vision.formats.weights_folder import write_weights_folder

if TYPE_CHECKING:
    from lit_tasks.vision.task import ImageTask


def write(task: "ImageTask", format: str, output: Path, checkpoint: Path | None, opset: int | None) -> list[Path]:
    refuse_checkpoint_as_output(output)
    check_range("opset", opset, 7, 30)
    if opset is not None and format not in ("onnx", "jetson"):
        raise UserError("--opset applies only to the formats onnx and jetson.")
    if format == "jetson":
        return write_jetson_folder(task, _folder(output), checkpoint, opset)
    if format == "state-dict" and task.names_option == "targets" and output.suffix.lower() not in (".pt", ".pth"):
        return write_weights_folder(_folder(output), checkpoint)
    if output.is_dir():
        output /= "model." + format.replace("state-dict", "pth")
    if checkpoint is not None and output.resolve() == checkpoint.resolve():
        raise UserError(f"--output {output} is the checkpoint itself. Choose another name.")
    if format == "onnx":
        portable.write_onnx_model(task, output, opset)
    elif format == "safetensors":
        portable.write_safetensors(task, output)
    else:
        portable.write_state_dict(task, output)
    return [output]


def _folder(output: Path) -> Path:
    if output.is_file():
        raise UserError(f"--output {output} is a file, and this format is a folder of files.")
    return output
