import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, Page
from tests.pool import ROOT


def leads_somewhere(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = (page.path.parent / unquote(url.path)).resolve() if url.path else page.path
    if not target.is_relative_to(ROOT) or not target.exists():
        return False
    return not url.fragment or url.fragment in Page(target).anchors()


@pytest.mark.parametrize("name", PAGES)
def test_links_and_anchors_resolve(name):
    page = PAGES[name]
    assert [link for link in page.links() if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("link", ["docs/nowhere.md", "docs/auto.md#nowhere", "#nowhere", ".."])
def test_a_broken_link_would_show(link):
    assert not leads_somewhere(PAGES["README.md"], link)


def test_the_readmes_table_has_every_page():
    assert PAGES.keys() - set(PAGES["README.md"].links_in_tables()) == {"README.md"}


def test_pages_that_the_source_names_exist():
    named = {name for path in ROOT.glob("src/**/*.py") for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert named <= PAGES.keys()
