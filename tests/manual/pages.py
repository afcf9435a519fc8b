"""The manual's pages, and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
TUTORIAL = DOCS / "tutorial.md"
PAGES = sorted(DOCS.rglob("*.md"))

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.S | re.M)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def blocks(page):
    text = page.read_text()
    return [
        Block(
            found[2],
            re.sub(f"(?m)^{found[1]}", "", found[3]),
            text.count("\n", 0, found.start(3)),
        )
        for found in _FENCED.finditer(text)
    ]


def prose(page):
    return _FENCED.sub("", page.read_text())


def section(page, heading):
    """The text from this heading to the next one."""
    found = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", prose(page), re.S | re.M)
    assert found, f"{page.name} has no heading {heading!r}"
    return found[1]
