"""The notebooks, executed as they stand in a real kernel."""

import json

import pytest

from tests.helpers import REPOSITORY

NOTEBOOKS = REPOSITORY / "notebooks"
# What each must show, and how many of its cells show it at the least.
SHOWN = {
    "classify": {"data:image/svg": 1, "image/png": 1},
    "regress": {"data:image/jpeg": 1, "image/png": 1},
    "codec": {"data:image/jpeg": 1, "data:audio/": 2},
    "voice": {"data:image/jpeg": 1, "data:audio/": 3},
    "schedule": {"<svg": 2},
}


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def test_the_notebooks_are_stored_without_outputs():
    assert {path.stem for path in NOTEBOOKS.glob("*.ipynb")} == SHOWN.keys()
    for name in SHOWN:
        cells = code_cells(json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8")))
        assert cells and not any(cell["outputs"] or cell["execution_count"] for cell in cells), name


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_runs_and_shows_pictures_or_audio(name):
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300).execute()
    shown = [str([output.get("data") for output in cell.outputs]) for cell in code_cells(notebook)]
    for sign, cells in SHOWN[name].items():
        assert sum(sign in text for text in shown) >= cells, sign
