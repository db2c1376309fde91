"""Every link in the docs has a target, and the index lists every page."""

import re

from tests.support.packages import CHECKOUT

DOCS = CHECKOUT / "docs"
INDEX = DOCS / "README.md"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*CHECKOUT.glob("*.md"), *DOCS.rglob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(CHECKOUT)}: {path}#{anchor}")
    assert not broken


def test_the_index_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((?!\.\./)(.*?)\)", INDEX.read_text(), re.MULTILINE)
    assert {DOCS / path for path in listed} == set(DOCS.rglob("*.md")) - {INDEX}


def test_every_source_file_that_the_architecture_names_exists():
    text = (DOCS / "internals/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert paths
    assert [path for path in paths if not ((CHECKOUT / "src/rota" / path).exists() or (CHECKOUT / path).exists())] == []
