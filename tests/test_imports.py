import ast
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY

SOURCES = sorted(
    path
    for package in ("lit_tasks", "datamodules", "callbacks", "schedule_model")
    for path in (REPOSITORY / package).rglob("*.py")
)
FORBIDDEN = {
    "lit_tasks": {"cli", "callbacks", "datamodules"},
    "datamodules": {"cli", "callbacks"},
    "callbacks": {"cli", "datamodules"},
    "schedule_model": {"cli", "callbacks", "datamodules", "lit_tasks", "lightning"},
}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imported(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    return set(result.stdout.splitlines()[-1].split())


def test_imports_point_one_way():
    assert len(SOURCES) > 30
    for path in SOURCES:
        assert not FORBIDDEN[path.relative_to(REPOSITORY).parts[0]] & set(imported(path)), path


@pytest.mark.parametrize(
    "arguments", [["--help"], ["recipes"], ["recipes", "classify"], ["fitt"], ["fit", "--config", "clasify"], ["fit"]]
)
def test_quick_answers_do_not_import_torch(arguments):
    assert not {"torch", "lightning", "numpy"} & modules_after(f"import cli; cli.main({arguments})")


def test_networks_losses_and_media_do_not_import_lightning():
    names = [
        "media.images",
        "vision.network",
        "vision.backbones",
        "vision.lora",
        "vision.linear_head",
        "vision.metrics",
    ]
    names += ["media.audio", "codec.networks.seanet", "codec.networks.discriminators", "codec.losses", "codec.files"]
    names += ["voice.networks.synthesizer", "voice.networks.vocoders", "voice.flow", "voice.synthesis", "voice.text"]
    assert "lightning" not in modules_after("\n".join(f"import lit_tasks.{name}" for name in names))


def test_private_names_of_the_trainer_are_used_in_one_file():
    for path in SOURCES:
        for node in nodes(path):
            private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
            if private and path.name != "private.py":
                assert not ast.unparse(node.value).endswith(("trainer", "strategy")), (path, node.lineno)
