"""Write a module as one self-contained ONNX file, and check it in ONNX Runtime first."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from lit_tasks.console import say
from lit_tasks.errors import UserError, first_line
from lit_tasks.files import write_bytes

TOLERANCE = 1e-4
# torch's current exporter starts here; only the older, tracing one writes what old TensorRT parsers take.
FIRST_MODERN_OPSET = 18


def write_onnx(
    module: nn.Module,
    example: Tensor,
    path: Path,
    *,
    tensor_names: tuple[str, str],
    opsets: Sequence[int],
    metadata: dict[str, str],
) -> None:
    """Export at the first of `opsets` that can express the module.

    An example of one image fixes the batch size at one; a larger example leaves it free.
    """
    import onnx
    import onnxruntime

    say(f"Exporting {path.name} and checking it in ONNX Runtime.")
    failure: Exception | None = None
    for opset in opsets:
        try:
            model = onnx.load_from_string(_export(module, example, tensor_names, opset))
            if any(entry.version != opset for entry in model.opset_import if entry.domain == ""):
                raise ValueError("torch could not convert the graph to it")
            onnx.helper.set_model_props(model, metadata)
            data = model.SerializeToString()
            session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
            break
        except Exception as error:  # each exporter and the runtime have their own families of errors
            failure = error
    else:
        assert failure is not None
        raise UserError(
            f"This model cannot be written at ONNX opset {opsets[-1]}: {first_line(failure)[:300]}\n"
            "Try another --opset."
        ) from failure

    with torch.no_grad():
        expected = module(example)
    found = torch.from_numpy(session.run(None, {tensor_names[0]: example.numpy()})[0])
    difference = float(((found - expected).abs() / expected.abs().amax(0).clamp(min=1)).max())
    if not difference <= TOLERANCE:
        raise UserError(
            f"ONNX Runtime's outputs differ from torch's by {difference:.2g} at opset {opset}. Try another --opset."
        )
    write_bytes(path, data)
    say(f"At opset {opset}, ONNX Runtime agrees with torch to {difference:.1g}.")


def _export(module: nn.Module, example: Tensor, tensor_names: tuple[str, str], opset: int) -> bytes:
    options = {"input_names": [tensor_names[0]], "output_names": [tensor_names[1]], "opset_version": opset}
    free_batch = len(example) > 1
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as cleanup:
        cleanup.callback(exporter_log.setLevel, level)
        exporter_log.setLevel(logging.ERROR)
        if opset >= FIRST_MODERN_OPSET:
            shapes = ({0: "batch"},) if free_batch else None
            program = torch.onnx.export(module, (example,), dynamic_shapes=shapes, verbose=False, **options)  # type: ignore[arg-type]
            assert program is not None
            for node in program.model.graph.all_nodes():
                node.metadata_props.clear()  # stack traces, which name this computer's folders
            return bytes(program.model_proto.SerializeToString())
        buffer = io.BytesIO()
        cleanup.enter_context(_without_native_output())
        axes = {name: {0: "batch"} for name in tensor_names} if free_batch else None
        torch.onnx.export(module, (example,), buffer, dynamo=False, dynamic_axes=axes, **options)  # type: ignore[arg-type]
        return buffer.getvalue()


@contextlib.contextmanager
def _without_native_output() -> Iterator[None]:
    """When it fails, the tracing exporter prints its whole graph from C++, past sys.stdout."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
