"""The docs are current, and their links resolve."""

import re
from pathlib import Path

import pytest

from tools import docs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Each relative link, as its file and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", docs.PAGES)
def test_each_generated_page_is_current(page):
    assert (ROOT / "docs" / page).read_text("utf-8") == docs.PAGES[page](), "Run `make docs`."


def test_each_relative_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)} links to {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_or_the_architecture_links_to_each_page():
    linked = {file for page in (ROOT / "README.md", ROOT / "docs/architecture.md") for file, _ in links(page)}
    assert [page for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_architectures_examples_are_the_projects_own_code():
    files = [path for pattern in ("*.py", "*.toml") for path in (ROOT / "emitter").rglob(pattern)]
    source = "".join(path.read_text("utf-8") for path in files)
    adding = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Adding to it")[2].partition("\n## ")[0]
    lines = [line.strip() for block in adding.split("```")[1::2] for line in block.splitlines()[1:]]
    assert len(lines) > 10 and [line for line in lines if line not in source and not line.startswith("...")] == []
