"""The manual's pages, parsed as GitHub would."""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.pool import ROOT

_MARKDOWN = MarkdownIt("commonmark").enable("table")


class Block(NamedTuple):
    language: str
    text: str
    place: str


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT))
        self._tokens = _MARKDOWN.parse(path.read_text())

    def blocks(self, *languages):
        fences = (token for token in self._tokens if token.type == "fence")
        found = [Block(fence.info, fence.content, f"{self.name}:{fence.map[0] + 1}") for fence in fences]
        return [block for block in found if not languages or block.language in languages]

    def code_spans(self):
        return _code_spans(self._tokens)

    def code_spans_in_column(self, title):
        """Those in the first column of the tables that have this title there."""
        spans, is_wanted = [], False
        for row, cell, content in zip(self._tokens, self._tokens[1:], self._tokens[2:], strict=False):
            if row.type == "tr_open" and cell.type == "th_open":
                is_wanted = content.content == title
            elif row.type == "tr_open" and is_wanted:
                spans += _code_spans([content])
        return spans

    def links(self):
        return _links(self._tokens)

    def links_in_tables(self):
        return _links(content for cell, content in pairwise(self._tokens) if cell.type == "td_open")

    def anchors(self):
        anchors, repeats = set(), Counter()
        for opening, content in pairwise(self._tokens):
            if opening.type == "heading_open":
                title = "".join(part.content for part in content.children)
                anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                anchors.add(f"{anchor}-{repeats[anchor]}" if repeats[anchor] else anchor)
                repeats[anchor] += 1
        return anchors


def _parts(tokens):
    return [part for token in tokens for part in token.children or ()]


def _code_spans(tokens):
    return [part.content for part in _parts(tokens) if part.type == "code_inline"]


def _links(tokens):
    return [part.attrs[name] for part in _parts(tokens) for name in ("href", "src") if name in part.attrs]


_PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {page.name: page for page in map(Page, _PATHS)}
