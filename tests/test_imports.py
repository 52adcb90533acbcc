import ast
import graphlib
import re
import subprocess
import sys

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_tasks.training import private
from tests.helpers import REPOSITORY, trainer

SOURCES = sorted(
    path
    for package in ("lit_tasks", "datamodules", "callbacks", "schedule_model")
    for path in (REPOSITORY / package).rglob("*.py")
)
MODULES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES
}
# A workload's own code, by its path.
WORKLOADS = re.compile("vision|image|codec|voice|audio|lora|listening|media|tables")
WORKLOAD_WORDS = re.compile(r"""(?i:photo|classif|regress|jetson|codec(?!s)|voice|sovits|"lora")|Image|Audio|LoRA""")
PLANNER = ("schedule_model.command", "schedule_model.running")
# The export lines, and the verbs with their flags.
TABLES = {"lit_tasks", "datamodules", "callbacks", "lit_tasks.cli.verbs"}
SHARED = {
    name: path
    for name, path in MODULES.items()
    if not (WORKLOADS.search(name) or name in TABLES or name.startswith(PLANNER))
}
FORBIDDEN = {
    "lit_tasks": {"cli", "callbacks", "datamodules"},
    "datamodules": {"cli", "callbacks"},
    "callbacks": {"cli", "datamodules"},
    "schedule_model": {"cli", "callbacks", "datamodules", "lit_tasks", "lightning"},
}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports_of(path):
    """Yield the full name of all that a file imports, inside functions and for type checking too."""
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported(path):
    return {name.partition(".")[0] for name in imports_of(path)}


def modules_imported(path):
    return {name if name in MODULES else name.rpartition(".")[0] for name in imports_of(path)} & MODULES.keys()


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    return set(result.stdout.splitlines()[-1].split())


def test_imports_point_one_way():
    assert len(SOURCES) > 30
    for path in SOURCES:
        assert not FORBIDDEN[path.relative_to(REPOSITORY).parts[0]] & imported(path), path


def test_there_is_no_import_circle():
    graph = {name: modules_imported(path) for name, path in MODULES.items()}
    assert "lit_tasks.codec.layered" in graph["lit_tasks.codec.module"]  # imported inside a method
    graphlib.TopologicalSorter(graph).prepare()


def test_shared_code_names_no_workload():
    assert {"lit_tasks.task", "lit_tasks.cli.trainer", "datamodules.base", "callbacks.report.page"} <= SHARED.keys()
    named = []
    for name, path in SHARED.items():
        named += [(name, module) for module in modules_imported(path) if WORKLOADS.search(module)]
        lines = path.read_text(encoding="utf-8").splitlines()
        named += [(name, line.strip()) for line in lines if WORKLOAD_WORDS.search(line)]
    assert not named, "\n".join(map(str, named))


def test_only_callbacks_and_strategies_assign_to_the_trainer():
    owners = [
        MODULES["lit_tasks.task"],
        *(path for path in SOURCES if path.stem in ("module", "classifier", "regressor")),
    ]
    for path in {*owners, *(REPOSITORY / "datamodules").rglob("*.py")}:
        for node in nodes(path):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                assert not re.search(r"\b(trainer|strategy|environ)\b", ast.unparse(node.value)), (path, node.lineno)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["recipes"], ["recipes", "classify"], ["fitt"], ["fit", "--config", "clasify"], ["fit"]]
)
def test_quick_answers_do_not_import_torch(arguments):
    assert not {"torch", "lightning", "numpy"} & modules_after(f"import cli; cli.main({arguments})")


def test_a_stored_onnx_export_predicts_without_torch(tmp_path):
    files = "tests/stored/files"
    flags = [
        "--ckpt_path",
        f"{files}/exports/classify.onnx",
        "--input",
        f"{files}/levels.csv",
        "--output",
        str(tmp_path),
    ]
    assert not {"torch", "lightning"} & modules_after(f"import cli; assert cli.main({['predict', *flags]}) == 0")
    assert (tmp_path / "predictions.csv").read_text(encoding="utf-8").startswith("path,label,confidence,p(")


def test_networks_losses_and_media_do_not_import_lightning():
    names = [
        "media.images",
        "vision.network",
        "vision.backbones",
        "vision.lora",
        "vision.linear_head",
        "vision.metrics",
    ]
    names += ["media.audio", "codec.networks.seanet", "codec.networks.discriminators", "codec.losses", "codec.encoding"]
    names += ["voice.networks.synthesizer", "voice.networks.vocoders", "voice.flow", "voice.synthesis", "voice.text"]
    assert "lightning" not in modules_after("\n".join(f"import lit_tasks.{name}" for name in names))


def test_private_names_of_the_trainer_are_used_in_one_file():
    for path in SOURCES:
        for node in nodes(path):
            private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
            if private and path.name != "private.py":
                assert not ast.unparse(node.value).endswith(("trainer", "strategy")), (path, node.lineno)


def test_each_private_name_of_lightnings_exists():
    """Some are only assigned, which would raise nothing once Lightning had renamed them."""
    loop = trainer(strategy="ddp", callbacks=[ModelCheckpoint()])
    owners = [loop, loop.strategy, loop.fit_loop, loop.fit_loop.epoch_loop, *loop.callbacks]
    owners += [WeightAveraging(), ModelParallelStrategy()]
    attributes = {node.attr for node in nodes(MODULES["lit_tasks.training.private"]) if isinstance(node, ast.Attribute)}
    names = {name for name in attributes | private.validation_timing(loop).keys() if name.startswith("_")}
    assert len(names) > 15 and not names - {name for owner in owners for name in dir(owner)}
    assert hasattr(StochasticWeightAveraging(0.1), "_average_model")
    assert hasattr(StochasticWeightAveraging, "pl_module_contains_batch_norm")
    saved = loop.fit_loop.state_dict()
    assert private.loops_after(1)["fit_loop"].keys() | {"epoch_loop.val_loop.batch_progress"} <= saved.keys()
