"""The repository's own files keep to their layout."""

import ast
import importlib.util
import re

from tests.commands import ROOT


def imported_by(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


def test_what_tests_share_is_in_support_modules():
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in ROOT.glob("tests/**/*.py")
        for name in imported_by(path)
        if name.startswith("tests.") and ".test_" in name
    ]
    assert found == []


def test_every_folder_of_tests_is_a_package():
    """Otherwise workers could not import a test's functions by the name that pytest gave them."""
    folders = {path.parent for path in ROOT.glob("tests/**/test_*.py")}
    assert [each for each in folders if not (each / "__init__.py").exists()] == []


def test_the_index_lists_every_benchmark_and_every_command_named_exists():
    def commands(page):
        return set(re.findall(r"-m (experiments[\w.]*\w)", page.read_text()))

    index = ROOT / "experiments" / "README.md"
    folders = (each.parent for each in ROOT.glob("experiments/benchmarks/*/__init__.py"))
    assert {f"experiments.benchmarks.{each.name}" for each in folders} <= commands(index)
    for page in index, ROOT / "Makefile", *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for command in commands(page):
            path = ROOT.joinpath(*command.split("."))
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), command
