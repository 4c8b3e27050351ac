"""The messages that the troubleshooting page quotes are still in the source."""

import ast
import re

import pytest

from tests.docs.pages import PAGES
from tests.pool import ROOT

GAP = "\N{HORIZONTAL ELLIPSIS}"
QUOTES = PAGES["docs/troubleshooting.md"].code_spans_in_column("Message")


def strings_in(tree):
    """With a gap for each field of an f-string, and without docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else GAP for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


@pytest.fixture(scope="module")
def messages():
    """One a line."""
    trees = (ast.parse(path.read_text()) for path in [ROOT / "setup.py", *ROOT.glob("src/**/*.py")])
    return "\n".join(text.replace("\n", " ") for tree in trees for text in strings_in(tree) if " " in text)


def is_among(messages, quote):
    return re.search(".+".join(map(re.escape, quote.strip(GAP).split(GAP))), messages) is not None


def test_each_quoted_message_is_in_the_source(messages):
    assert len(QUOTES) > 50
    assert [quote for quote in QUOTES if not is_among(messages, quote)] == []


def test_a_reworded_message_would_show(messages):
    assert is_among(messages, f"{GAP} is not ready after {GAP} s")
    assert not is_among(messages, f"{GAP} is not ready within {GAP} s")
