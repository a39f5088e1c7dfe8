"""Rules about the source that no linter has."""

import re

from tests.support import ROOT


def test_only_the_migrations_know_of_earlier_releases():
    folders = ("launcher", "models", "dataflows", "callbacks")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    mention = re.compile(r"(?i)\b0[._][12][._]0\b|_0_[12]_0|format [12]\b")
    assert {path.name for path in paths if mention.search(path.read_text())} == {"migrations.py"}


def test_no_test_imports_the_benchmarks():
    lines = [line for path in (ROOT / "tests").rglob("*.py") for line in path.open()]
    assert [line for line in lines if line.split()[1:2] and _imports(line, "benchmarks")] == []


def _imports(line, package):
    keyword, module = line.split()[:2]
    return keyword in ("from", "import") and module.split(".")[0] == package
