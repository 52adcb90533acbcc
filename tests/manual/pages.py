"""The README and docs/, read as text, code and links."""

import re
import shlex

from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return _BLOCK.sub("", text_of(page))


def blocks(page):
    """Return each fenced block's language and content."""
    return _BLOCK.findall(text_of(page))


def commands(block):
    lines = re.split(r"\n|&&", block.replace("\\\n", " "))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
