import re

import pytest

from tests.manual import diagrams
from tests.manual.pages import DOCS, PAGES, README, ROOT, prose, section


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda p: p.name)
def test_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w/]+\.md)\)", section(README, "Manual"))
    assert sorted(listed) == sorted(str(page.relative_to(ROOT)) for page in PAGES)


def test_the_diagrams_are_current():
    text = diagrams.PAGE.read_text()
    assert text == diagrams.redrawn(text), "run python -m tests.manual.diagrams"


def test_the_architecture_names_every_table(sql):
    text = section(DOCS / "explanations/architecture.md", "Tables")
    tables = [
        name for (name,) in sql("select tablename from pg_tables where schemaname = current_schema")
    ]
    assert len(tables) > 20
    assert [table for table in tables if f"`{table}`" not in text] == []
