"""What the manual points to exists: pages, headings, options, files and targets."""

import inspect
import re
import tomllib
from pathlib import Path

import lightning
import pytest

from tests import interface
from tests.helpers import REPOSITORY
from tests.manual import pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
# Flags of the programs that we exchange files with, or that start ours.
FOREIGN = {"--input_blob", "--output_blob", "--pipeline-model-parallel-layout", "--no-python", "--logdir", "--signal"}
FOREIGN |= {"--index-url"}  # pip's
FOREIGN |= {"--lr_scheduler"}  # a stock LightningCLI's


def broken_links(text, place):
    for target in re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)"]+)', text):
        name, _, anchor = target.partition("#")
        path = place.parent / name if name else place
        if not path.exists() or (anchor and anchor not in pages.anchors(path)):
            yield target


@pytest.mark.parametrize("page", [*pages.PAGES, *REPOSITORY.glob("notebooks/*.ipynb")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert not list(broken_links(pages.prose(page), page))


def test_a_broken_link_is_noticed():
    text = "[a](docs/data.md#splits) [b](docs/data.md#split) [c](docs/date.md) [d](#limits) [e](#limit)"
    assert list(broken_links(text, pages.PAGES[0])) == ["docs/data.md#split", "docs/date.md", "#limit"]


def test_the_readme_leads_to_every_page():
    assert not [page for page in pages.PAGES[1:] if f"(docs/{page.name})" not in pages.text_of(pages.PAGES[0])]


@pytest.fixture(scope="module")
def flags():
    """tests/test_interface.py holds the listed names to the code."""
    known = {f"--trainer.{name}" for name in inspect.signature(lightning.Trainer).parameters}
    known |= {"--help", "--model.help", "--data.help", "--version"}
    for name, parts in interface.listed().items():
        if name.startswith("lightning "):
            known.update(part.split()[0] for part in parts)
        elif name.endswith("Strategy"):
            known.update(f"--trainer.strategy.{part}" for part in parts)
        elif match := re.fullmatch(r"(lit_tasks)\.[A-Z]\w+|datamodules\.\w+DataModule", name):
            known.update(f"--{'model' if match[1] else 'data'}.{part}" for part in parts)
    for script in REPOSITORY.glob("benchmarks/*.py"):
        known.update(re.findall(r'"(--\w+)"', pages.text_of(script)))
    return known


@each_page
def test_the_options_named_exist(page, flags):
    named = {flag for span in pages.spans(page) for flag in re.findall(r"(?<![\w-])--[\w.-]*\w(?![\w.])", span)}
    assert not named - flags - FOREIGN - {"--model.NAME"}


@each_page
def test_the_python_names_files_targets_and_extras_named_exist(page):
    shell = [block for language, block in pages.blocks(page) if language == "sh"]
    code, public = "\n".join(pages.spans(page) + shell), interface.listed()
    for name in re.findall(rf"\b(?:{'|'.join(interface.PACKAGES)})\.\w+\b(?!\.)", code):
        assert name in public or name.endswith(".py"), name
    for name in re.findall(rf"(?<![\w/])(?:tests|benchmarks|notebooks|{'|'.join(interface.PACKAGES)})/[\w./]*", code):
        assert (REPOSITORY / name).exists(), name
    for module in re.findall(r"python -m ((?:tests|benchmarks)\.[a-z_.]+)", code):
        assert (REPOSITORY / Path(*module.split("."))).with_suffix(".py").is_file(), module
    for target in re.findall(r"^make ([\w-]+)", code, re.MULTILINE):
        assert f"\n{target}:" in pages.text_of(REPOSITORY / "Makefile"), target
    extras = tomllib.loads(pages.text_of(REPOSITORY / "pyproject.toml"))["project"]["optional-dependencies"]
    for extra in re.findall(r"pip install .*?\[(\w+)\]", code):
        assert extra in extras, extra


@each_page
def test_no_command_is_in_a_block_that_is_not_run(page):
    others = [block for language, block in pages.blocks(page) if language not in ("sh", "python")]
    assert not [block for block in others if re.search(r"^lightning ", block, re.MULTILINE)]
