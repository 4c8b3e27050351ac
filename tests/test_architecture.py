"""docs/architecture.md names only what exists."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "halay"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def locate(path):
    return (ROOT if path.startswith(("native/", "src/")) else PACKAGE) / path


def definitions(nodes, prefix=""):
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from (prefix + ast.unparse(target) for target in node.targets)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name
            yield from definitions(node.body, f"{prefix}{node.name}.")


def defines(path, name):
    text = locate(path).read_text()
    if path.endswith(".py"):
        return name in definitions(ast.parse(text).body)
    return re.search(rf"^(\S.*[ *])?{re.escape(name)}[( ]", text, re.MULTILINE)


def test_every_path_exists():
    paths = [span for span in re.findall(r"`([\w./]+)`", PAGE) if re.search(r"^\w+/|\.(py|c|h)$", span)]
    assert len(paths) > 40
    assert [path for path in paths if not locate(path).exists()] == []


def test_every_step_of_an_allreduce_is_in_its_file():
    rows = re.findall(r"^\| `(\S+\.(?:py|c|h))` \|([^|]+)\|", PAGE, re.MULTILINE)
    steps = [(path, name) for path, names in rows for name in re.findall("`(.+?)`", names)]
    assert len(steps) > 30
    assert [step for step in steps if not defines(*step)] == []


def test_the_layers_are_the_folders():
    table = PAGE.partition("## Layers")[2].partition("\n## ")[0]
    listed = {name for cell in re.findall(r"^\|([^|]+)", table, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= listed
    assert listed <= {path.name.partition(".")[0] for path in PACKAGE.iterdir()}
