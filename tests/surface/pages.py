"""Reads the reference pages, which are the one list of what is public."""

import collections
import re

from tests.pool import ROOT

BINDINGS = [f"halay.{name}" for name in ("torch", "tensorflow", "keras", "tensorflow.keras", "jax", "numpy")]


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def section(page, title):
    """The text under a heading, with its subsections."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"^(#+) {re.escape(title)}\n(.*?)(?=^(?!\1#)#+ |\Z)", text, re.MULTILINE | re.DOTALL)[2]


def rows(text, *headers):
    """The cells of each row of the tables in `text`, or of those whose first column has one of these headers."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if not headers or header[0] in headers:
            yield from body


def python_api():
    """For each module, its entries: `name`, `name(parameters)`, and the same after `Class.`."""
    listed = collections.defaultdict(set)
    text = (ROOT / "docs/api.md").read_text()
    for where, table in re.findall(r"^In (.*):\n\n((?:\|.*\n)+)", text, re.MULTILINE):
        for module in BINDINGS if where == "every binding" else spans(where):
            for row in rows(table):
                listed[module] |= set(_entries(row))
    return dict(listed)


def _entries(row):
    for entry in spans(row[0]):
        yield entry
        for other in spans(" ".join(row[1:])):
            if other.startswith("."):
                yield name_of(entry) + other
            elif other.endswith("(...)"):
                yield name_of(other) + entry.removeprefix(name_of(entry))


def name_of(entry):
    return entry.partition("(")[0]


def names_in(entries):
    return {name_of(entry) for entry in entries if "." not in name_of(entry)}


def horovod_modules():
    """For each, the module of Halay whose objects it has, and their names."""
    api = python_api()
    modules = {module: (None, set()) for module in api if module.startswith("horovod")}
    for module in api:
        if module.startswith("halay") and not module.startswith(("halay.jax", "halay.numpy")):
            modules[module.replace("halay", "horovod")] = module, names_in(api[module])
    for module, names, source in rows(section("api.md", "Horovod's import names"), "Module"):
        source = source.strip("`")
        modules[module.strip("`")] = source, names_in(api[source] if names == "All" else spans(names))
    return modules
