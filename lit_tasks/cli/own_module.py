"""What `predict` and `export` write for a LightningModule that does not say how."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lit_tasks.console import say
from lit_tasks.distributed import gather_on_first_rank
from lit_tasks.errors import UserError, check_choice, first_line
from lit_tasks.files import MARK, PathLike, check_outputs, csv_text, is_export, output_path, write_bytes, write_text
from lit_tasks.weights import read_tensors, write_export

_EXTENSIONS = {"state-dict": "pth", "safetensors": "safetensors", "onnx": "onnx"}


class PredictionWriter(BasePredictionWriter):
    """Writes what `predict_step` returns: a row for each sample in a CSV file, or else with `torch.save`."""

    def __init__(self, output: PathLike = "predictions.pt") -> None:
        super().__init__("epoch")
        self._named = output_path(output)
        in_folder = self._named.is_dir() or str(output).endswith(("/", "\\"))
        self._output = self._named / "predictions.pt" if in_folder else self._named

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        check_outputs(self._named, [self._output], (), lambda old: is_export(old) or old.startswith(b"sample,output_0"))

    def write_on_epoch_end(self, trainer: Any, module: Any, predictions: Any, batch_indices: Any) -> None:
        several = len(trainer.num_predict_batches) > 1
        # Lightning knows the samples of a batch only where a batch sampler has chosen them.
        own = [
            {"outputs": move_data_to_device(output, "cpu"), "samples": samples, "loader": loader}
            for loader, outputs in enumerate(predictions if several else [predictions])
            for output, samples in zip(outputs, _padded(batch_indices[loader : loader + 1], len(outputs)), strict=False)
        ]
        batches = [batch for rank in gather_on_first_rank(own) for batch in rank]
        if not trainer.is_global_zero:
            return
        rows = None if several else _rows(batches)
        if self._output.suffix.lower() != ".csv":
            write_export(self._output, {"batches": batches} if rows is None else {"predictions": rows})
        elif rows is None:
            raise UserError(
                "A CSV file needs one loader, and a tensor with a row for each sample. Give an --output ending in .pt."
            )
        else:
            table = rows.reshape(len(rows), -1).tolist()
            header = ["sample", *(f"output_{column}" for column in range(len(table[0])))]
            write_text(self._output, csv_text([header, *([place, *row] for place, row in enumerate(table))]))
        say(f"Wrote the predictions to {self._output}.")


def _padded(indices: Sequence[Any], count: int) -> list[Any]:
    """Our data modules' samplers give each index with a seed."""
    batches = [
        [int(each[0] if isinstance(each, tuple) else each) for each in batch] for own in indices for batch in own
    ]
    return [*batches, *[None] * count]


def _rows(batches: list[dict[str, Any]]) -> Tensor | None:
    """Return one tensor in the dataset's order, if the batches are rows of one shape and no sample is missing."""
    rows: dict[int, Tensor] = {}
    for batch in batches:
        outputs, samples = batch["outputs"], batch["samples"]
        if not (isinstance(outputs, Tensor) and samples and outputs.shape[:1] == (len(samples),)):
            return None
        rows.update(zip(samples, outputs, strict=True))
    if rows.keys() != set(range(len(rows))) or len({row.shape for row in rows.values()}) != 1:
        return None
    return torch.stack([rows[sample] for sample in range(len(rows))])


def export(module: Any, format: str, output: Path, checkpoint: Path, opset: int | None = None) -> list[Path]:
    """`module` may be None, since weights can be written without their class."""
    check_choice("format", format, tuple(_EXTENSIONS))
    output = output_path(output)
    target = output / f"model.{_EXTENSIONS[format]}" if output.is_dir() else output
    check_outputs(output, [target], [checkpoint])
    if format == "onnx":
        write_bytes(target, _onnx(module, opset))
        return [target]
    weights = (read_tensors(checkpoint)["state_dict"] if module is None else module.state_dict()).items()
    if format == "state-dict":
        write_export(target, dict(weights))
    elif other := [name for name, value in weights if not isinstance(value, Tensor)]:
        raise UserError(f"{other[0]} is not a tensor, so safetensors cannot hold it. Use --format state-dict.")
    else:
        tensors = {name: value.clone().contiguous() for name, value in weights}
        write_bytes(target, safetensors.torch.save(tensors, {"format": "pt", MARK: "{}"}))
    return [target]


def _onnx(module: Any, opset: int | None) -> bytes:
    example = getattr(module, "example_input_array", None)
    if example is None:
        raise UserError("ONNX needs the checkpoint in its run's folder, and a module with an `example_input_array`.")
    inputs = tuple(example) if isinstance(example, tuple | list) else (example,)
    try:
        program = torch.onnx.export(module, inputs, dynamo=True, opset_version=opset, verbose=False)
    except Exception as error:  # the user's network may fail in any way
        raise UserError(f"The module could not be exported to ONNX: {first_line(error)}") from error
    assert program is not None
    program.model.metadata_props[MARK] = "{}"
    return program.model_proto.SerializeToString()
